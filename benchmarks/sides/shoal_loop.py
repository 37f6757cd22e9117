"""Shoal's `ElasticLoop`."""

import argparse
from pathlib import Path
from typing import Any

from benchmarks.journal import Journal
from shoal.cluster import RayCluster, SlurmCluster
from shoal.train import DataParallelTrainer, RunConfig, ScalingConfig


def train_fn(config: dict[str, Any]) -> None:
    from benchmarks.sides.workload import WORKLOADS, summed_loss
    from shoal.train import ElasticLoop, get_context, report

    workload = WORKLOADS[config["workload"]]
    journal, in_flight = config["journal"], 0

    def loss_fn(model: Any, batch: Any) -> Any:
        loss = summed_loss(model, batch)
        if in_flight == workload.kill_step and get_context().get_world_rank() == 0:
            journal.die_once(in_flight)
        return loss

    loop = ElasticLoop(
        *workload.build(),
        workload.dataset(),
        loss_fn,
        global_batch_size=workload.global_batch_size,
        micro_batch_size=workload.micro_batch_size,
        epochs=1,
        checkpoint_every=workload.checkpoint_every,
    )
    for step in loop:
        journal.step_done(step.index, workers=step.world_size)
        report({"loss": step.loss})
        in_flight = step.index + 1


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("workload", choices=["recovery", "throughput", "churn", "slurm"])
    parser.add_argument("--min-workers", type=int, default=2)
    parser.add_argument("--address")
    arguments, here = parser.parse_args(), Path.cwd()
    on_slurm = arguments.workload == "slurm"
    cluster = SlurmCluster() if on_slurm else RayCluster(arguments.address) if arguments.address else None
    DataParallelTrainer(
        train_fn,
        train_loop_config={"workload": arguments.workload, "journal": Journal(here)},
        scaling_config=ScalingConfig(num_workers=(arguments.min_workers, 3 if on_slurm else 2)),
        run_config=RunConfig(storage_path=str(here / "runs")),
        cluster=cluster,
    ).fit()


if __name__ == "__main__":
    main()
