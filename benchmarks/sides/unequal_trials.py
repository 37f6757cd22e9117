"""A sweep over the length of training, whose trials have the given least and most workers."""

import json
import sys
import time
from pathlib import Path

from shoal import train, tune
from shoal.cluster import LocalCluster

WIDTH, BATCH = 512, 1024


def worker(config: dict[str, int]) -> None:
    import torch

    torch.manual_seed(0)
    inputs = torch.randn(BATCH, WIDTH)
    layers = [torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh()]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(WIDTH, WIDTH))

    def loss_fn(model: torch.nn.Module, batch: torch.Tensor) -> tuple[torch.Tensor, int]:
        return (model(batch) - batch).square().mean(1).sum(), len(batch)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sizes = {"global_batch_size": BATCH, "micro_batch_size": BATCH // 2, "steps": config["steps"]}
    for step in train.ElasticLoop(model, optimizer, inputs, loss_fn, checkpoint_every=None, **sizes):
        train.report({"loss": step.loss})


def trial(config: dict[str, int]) -> None:
    train.DataParallelTrainer(
        worker,
        train_loop_config=config,
        scaling_config=train.ScalingConfig(config["workers"]),
        run_config=train.RunConfig(callbacks=[tune.TuneReportCallback()]),
    ).fit()


if __name__ == "__main__":
    space = {"steps": tune.grid_search([40, 80, 160, 320, 640]), "workers": tuple(map(int, sys.argv[1:]))}
    grid = tune.Tuner(trial, param_space=space, cluster=LocalCluster([{"cpus": 2}])).fit()
    figures = {"ended": time.monotonic(), "loss": sum(result.metrics["loss"] for result in grid)}
    Path("figures.json").write_text(json.dumps(figures))
