"""Plain `DistributedDataParallel`."""

from pathlib import Path

import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes
from torch.nn.parallel import DistributedDataParallel

from benchmarks.journal import Journal
from benchmarks.sides.workload import THROUGHPUT, WORKERS, summed_loss


def train(rank: int) -> None:
    journal = Journal(Path.cwd())
    dist.init_process_group("gloo", (Path.cwd() / "store").as_uri(), rank=rank, world_size=WORKERS)
    model, optimizer = THROUGHPUT.build()
    parallel = DistributedDataParallel(model, gradient_as_bucket_view=True)
    for step, batch in enumerate(THROUGHPUT.batches(rank)):
        loss, weight = summed_loss(parallel, batch)
        (loss / weight).backward()
        optimizer.step()
        optimizer.zero_grad()
        journal.step_done(step)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    start_processes(train, nprocs=WORKERS, start_method="fork")
