"""The plain function under Shoal."""

import argparse
from pathlib import Path

import shoal.train
from benchmarks.journal import Journal
from shoal.cluster import RayCluster
from shoal.train import FailureConfig, RunConfig, ScalingConfig, TorchTrainer


def train_fn(config: dict[str, Journal]) -> None:
    from benchmarks.sides.plain_function import train

    train(shoal.train, shoal.train.prepare_model, config["journal"])


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--address")
    address, here = parser.parse_args().address, Path.cwd()
    TorchTrainer(
        train_fn,
        train_loop_config={"journal": Journal(here)},
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=str(here / "runs"), failure_config=FailureConfig(max_failures=1)),
        cluster=RayCluster(address) if address else None,
    ).fit()


if __name__ == "__main__":
    main()
