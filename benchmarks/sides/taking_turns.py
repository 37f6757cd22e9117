"""`ElasticLoop` and DDP in the same two workers, each with a model of its own, a few steps at a time."""

import dataclasses
import statistics
import time
from pathlib import Path

from shoal.train import RunConfig, ScalingConfig, TorchTrainer

TURNS, WARM_UP_TURNS, STEPS_A_TURN = 32, 2, 4


def train_fn() -> None:
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel

    from benchmarks.sides.workload import THROUGHPUT, summed_loss
    from shoal.train import ElasticLoop, report

    workload = dataclasses.replace(THROUGHPUT, steps=TURNS * STEPS_A_TURN + 1)
    sizes = {"global_batch_size": workload.global_batch_size, "micro_batch_size": workload.micro_batch_size}
    loop = iter(ElasticLoop(*workload.build(), workload.dataset(), summed_loss, checkpoint_every=None, **sizes))
    next(loop)  # which makes the process group that DDP then shares
    model, optimizer = workload.build()
    parallel = DistributedDataParallel(model, gradient_as_bucket_view=True)
    batches = iter(workload.batches(dist.get_rank()))

    def shoal_step() -> None:
        report({"loss": next(loop).loss})

    def ddp_step() -> None:
        loss, weight = summed_loss(parallel, next(batches))
        (loss / weight).backward()
        optimizer.step()
        optimizer.zero_grad()

    seconds: dict[object, list[float]] = {shoal_step: [], ddp_step: []}
    for turn in range(TURNS):
        for step in (shoal_step, ddp_step)[:: -1 if turn % 2 else 1]:
            dist.barrier()
            started = time.perf_counter()
            for _ in range(STEPS_A_TURN):
                step()
            dist.barrier()
            seconds[step].append(time.perf_counter() - started)
    ours, theirs = (statistics.median(times[WARM_UP_TURNS:]) for times in seconds.values())
    report({"ratio": theirs / ours})
    dist.barrier()


if __name__ == "__main__":
    trainer = TorchTrainer(train_fn, scaling_config=ScalingConfig(2), run_config=RunConfig(storage_path="runs"))
    Path("ratio").write_text(str(trainer.fit().metrics["ratio"]))
