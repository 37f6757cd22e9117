"""Four trials in turn, each a two-worker trainer, under Shoal or under Ray Tune and Ray Train."""

import argparse
import importlib
import json
import os
import time
from pathlib import Path

from benchmarks.isolation import require_isolation


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("library", choices=["shoal", "ray"])
    parser.add_argument("--address")
    parser.add_argument("--health-check-interval-s")
    arguments, storage = parser.parse_args(), str(Path.cwd() / "runs")
    library, interval = arguments.library, arguments.health_check_interval_s
    require_isolation()
    if interval:
        os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = interval
    if arguments.address:
        import ray

        ray.init(arguments.address)

    def worker(config: dict[str, float]) -> None:
        import torch

        for step in range(3):
            importlib.import_module(f"{library}.train").report({"loss": (torch.ones(1) * config["lr"] * step).item()})

    def trial(config: dict[str, float]) -> None:
        if interval:  # Ray Train reads it in the process that calls fit()
            os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = interval
        train = importlib.import_module(f"{library}.train")
        if library == "ray":
            from ray.train.torch import TorchTrainer
            from ray.tune.integration.ray_train import TuneReportCallback
        else:
            from shoal.train import TorchTrainer
            from shoal.tune import TuneReportCallback
        name = f"train-{importlib.import_module(f'{library}.tune').get_context().get_trial_id()}"
        TorchTrainer(
            worker,
            train_loop_config=config,
            scaling_config=train.ScalingConfig(num_workers=2),
            run_config=train.RunConfig(name=name, storage_path=storage, callbacks=[TuneReportCallback()]),
        ).fit()

    tune = importlib.import_module(f"{library}.tune")
    grid = tune.Tuner(
        tune.with_resources(trial, {"driver": 0.01}) if arguments.address else trial,
        param_space={"lr": tune.grid_search([1.0, 2.0, 3.0, 4.0])},
        tune_config=tune.TuneConfig(max_concurrent_trials=1),
        run_config=tune.RunConfig(name="sweep", storage_path=storage),
    ).fit()
    ended = time.monotonic()
    assert not grid.errors and [len(result.metrics_dataframe) for result in grid] == [3] * 4
    Path("figures.json").write_text(json.dumps({"ended": ended}))


if __name__ == "__main__":
    main()
