"""The plain function under Ray Train."""

import argparse
import os
from pathlib import Path
from typing import Any

from benchmarks.isolation import require_isolation
from benchmarks.journal import Journal


def train_fn(config: dict[str, Any]) -> None:
    import ray.train.torch

    from benchmarks.sides.plain_function import train

    train(ray.train, ray.train.torch.prepare_model, config["journal"], config["workload"])


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--health-check-interval-s")
    parser.add_argument("--address")
    parser.add_argument("--workload", default="recovery")
    arguments = parser.parse_args()
    if interval := arguments.health_check_interval_s:
        os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = interval
    require_isolation()

    import ray
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    here = Path.cwd()
    if arguments.address:
        ray.init(arguments.address)
    else:
        ray.init(address="local", num_cpus=2, include_dashboard=False, _temp_dir=str(here / "ray"))
    TorchTrainer(
        train_fn,
        train_loop_config={"journal": Journal(here), "workload": arguments.workload},
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=str(here / "runs"), failure_config=FailureConfig(max_failures=-1)),
    ).fit()


if __name__ == "__main__":
    main()
