"""A small training job, and a way to signal its workers at exact points of a step or a recovery."""

import functools
import json
import os
import signal
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch import nn

from shoal._base.fault_points import fault_hooks
from shoal._supervision.user_function import takes_config
from shoal.train import (
    DataParallelTrainer,
    ElasticLoop,
    FailureConfig,
    RunConfig,
    ScalingConfig,
    _messages,
    get_context,
    get_device,
    report,
)
from shoal.train._worker.context import current_call
from tests.support import events, first_time, read_lines, wait_for

SAMPLES, BATCH, EPOCHS = 50, 12, 3  # five steps an epoch, the last of two samples
STEPS = 15


class Net(nn.Module):
    """It has dropout, tied weights, and a branch that only some micro-batches take."""

    def __init__(self, dropout):
        super().__init__()
        self.first, self.tied, self.rare, self.last = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 1)
        self.tied.weight = self.first.weight
        self.dropout = nn.Dropout(dropout)

    def forward(self, inputs):
        hidden = self.tied(self.dropout(self.first(inputs).tanh())).tanh()
        if (chosen := inputs[:, :1] > 1.2).any():
            hidden = hidden + chosen * self.rare(hidden)
        return self.last(hidden).squeeze(1)


def build(dropout=0.2, device="cpu"):
    torch.manual_seed(0)
    model = Net(dropout).to(device)
    inputs = torch.randn(SAMPLES, 8)
    dataset = torch.utils.data.TensorDataset(inputs, inputs.sum(1).sin(), torch.rand(SAMPLES) + 0.5)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.1)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.7), dataset


def loss_fn(model, batch):
    inputs, targets, weights = batch
    return (weights * (model(inputs) - targets) ** 2).sum(), weights.sum()


@dataclass(frozen=True)
class Fault:
    """Once, at `point` of step `step`, the worker of rank `rank` sends itself `signal`. None matches any."""

    point: str
    step: int | None = None
    rank: int | None = None
    signal: int | None = signal.SIGKILL
    """None hangs the worker while its heart still beats."""
    after: int | None = None
    """Only once the fault of this index has struck."""
    generation: int | None = None
    """The loop's first group is generation 2."""
    delay: float = 0.0
    """Seconds for which the others run ahead, into a wait that no test can see them enter."""


class Saboteur:
    """Strikes at the `fault_point` of each fault's name, and wherever the job itself calls `reach`."""

    current = None

    def __init__(self, folder, faults):
        self.folder, self.faults, self.step = folder, faults, None
        for fault in faults:
            at_point(fault.point, functools.partial(self.reach, fault.point))
        Saboteur.current = self

    def reach(self, point, *details):
        for index, fault in enumerate(self.faults):
            if (
                fault.point == point
                and fault.step in (None, self.step)
                and fault.rank in (None, get_context().get_world_rank())
                and (fault.after is None or (self.folder / f"fault-{fault.after}").exists())
                and fault.generation in (None, current_call() and current_call().controller.generation)
                and first_time(self.folder / f"fault-{index}")
            ):
                time.sleep(fault.delay)
                if fault.signal is None:
                    hang_for_ever()
                else:
                    signal.pthread_kill(threading.get_ident(), fault.signal)


def at_point(name, hook):
    """Use this in a worker. A nested function that named `fault_hooks` itself would be pickled with a copy of it."""
    fault_hooks[name] = hook


def hang_for_ever():
    time.sleep(1000)


def train(config):
    folder = Path(config["folder"])
    saboteur = Saboteur(folder, config.get("faults", ()))
    note(folder, "entered")
    saboteur.reach("setup")
    model, optimizer, scheduler, dataset = build(config.get("dropout", 0.2), get_device())
    model.first.bias.register_hook(lambda _: saboteur.reach("backward"))
    optimizer.register_step_pre_hook(lambda *_: saboteur.reach("updating"))

    def watched_loss(model, batch):
        saboteur.step = loop.steps_done
        saboteur.reach("forward" if model.training else "evaluating")
        with torch.autocast(get_device().type, torch.bfloat16, enabled=config.get("bf16", False)):
            return loss_fn(model, batch)

    options = {"global_batch_size": BATCH, "micro_batch_size": 3, "epochs": EPOCHS, "checkpoint_every": 4}
    options |= {"max_grad_norm": 0.5, "eval_dataset": dataset, "eval_every": 7, **config.get("loop", {})}
    loop = ElasticLoop(model, optimizer, dataset, watched_loss, scheduler=scheduler, **options)
    note(folder, "looping")
    for step in loop:
        saboteur.step = step.index
        saboteur.reach("body")
        note(folder, "step", index=step.index, world=step.world_size, **_resources())
        report({"index": step.index, "loss": step.loss, "ids": step.sample_ids, "eval": step.eval_loss})
        if gate := config.get("gates", {}).get(step.index):
            wait_for((folder / gate).exists, f"the gate {gate}")
        saboteur.step = step.index + 1
    saboteur.reach("after")
    note(folder, "finished")
    if get_context().get_world_rank() == 0:
        torch.save({name: value.cpu() for name, value in model.state_dict().items()}, folder / "weights.pt")


def deaf_to_aborts(function):
    """The function, in workers that must learn of a loss from their collectives alone."""

    def disarm(message):
        if isinstance(message, _messages.Abort):
            message.generation = 0

    def deaf(config):
        at_point("receiving", disarm)
        function(config)

    return deaf


def pause_after(folder, fault):
    """Seconds from the fault of that index until the run next committed a step."""
    struck = (folder / f"fault-{fault}").stat().st_mtime
    return min(event["time"] - struck for event in events(folder / "run", "recovered") if event["time"] > struck)


def _resources():
    return {"threads": psutil.Process().num_threads(), "files": psutil.Process().num_fds()}


def note(folder, what, **fields):
    with Path(folder, "notes.jsonl").open("a") as file:
        file.write(json.dumps({"what": what, "pid": os.getpid(), **fields}) + "\n")


def notes(folder, what):
    return [line for line in read_lines(Path(folder, "notes.jsonl")) if line["what"] == what]


def trainer(folder, workers, *, function=train, kind=DataParallelTrainer, cluster=None, scaling=None, **config):
    folder.mkdir(exist_ok=True)
    run = {"storage_path": folder, "failure_config": FailureConfig(**config.pop("failure", {}))}
    run |= config.pop("run", {})
    config = {"folder": str(folder), **config}
    return kind(
        # Not as train_loop_config, since tests resume a run with other faults and options.
        functools.partial(function, config) if takes_config("function", function) else function,
        scaling_config=ScalingConfig(workers, **{"elastic_resize_monitor_interval_s": 0, **(scaling or {})}),
        run_config=RunConfig(name="run", **run),
        cluster=cluster,
    )


@dataclass
class Outcome:
    weights: dict
    history: list

    @classmethod
    def of(cls, folder):
        return cls(torch.load(folder / "weights.pt"), read_lines(folder / "run" / "metrics.jsonl"))

    def assert_matches(self, calm, *, exact):
        tolerance = 0 if exact else 1e-5
        torch.testing.assert_close(self.weights, calm.weights, rtol=0, atol=tolerance)
        assert [(row["index"], row["ids"]) for row in self.history] == [
            (row["index"], row["ids"]) for row in calm.history
        ]
        for ours, theirs in zip(self.history, calm.history, strict=True):
            assert abs(ours["loss"] - theirs["loss"]) <= tolerance
            assert abs((ours["eval"] or 0) - (theirs["eval"] or 0)) <= tolerance
