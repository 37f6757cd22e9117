"""A loop with BatchNorm, augmentation, further sums, an average of the weights and a counter."""

import random
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from shoal.train import ElasticLoop, get_context, report
from tests.support import wait_for
from tests.train import toy

SAMPLES, BATCH, MICRO_BATCH, STEPS = 36, 12, 3, 9


class Counter:
    def __init__(self):
        self.samples = 0

    def state_dict(self):
        return {"samples": self.samples}

    def load_state_dict(self, state):
        self.samples = state["samples"]


class Samples:
    """With `noise`, an item draws from all three random streams."""

    def __init__(self, noise):
        self.inputs, self.noise = torch.randn(SAMPLES, 4, generator=torch.Generator().manual_seed(0)), noise

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        inputs = self.inputs[index]
        return inputs + self.noise * (torch.rand(4) + random.random() + np.random.rand()), int(inputs[0] > 0), index


def build(noise=0.1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(noise), nn.Tanh(), nn.Linear(8, 2))
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7), use_buffers=True)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), Samples(noise), average


def loss_fn(model, batch):
    inputs, labels, ids = batch
    logits = model(inputs)
    sums = {"correct": (logits.argmax(1) == labels).sum(), "ids": int(ids.sum())}
    if 7 in ids:  # Most workers never see this name.
        sums["sevens"] = 1
    return nn.functional.cross_entropy(logits, labels, reduction="sum"), len(labels), sums


def local_loop(loss_fn=loss_fn, *, noise=0.1, **options):
    model, optimizer, dataset, _ = build(noise)
    options = {"global_batch_size": BATCH, "micro_batch_size": MICRO_BATCH, "steps": STEPS, **options}
    return model, ElasticLoop(model, optimizer, options.pop("dataset", dataset), loss_fn, **options)


def train(config):
    """`config["body"]` gets the loop, the step and the folder before the body has updated the state."""
    folder = Path(config["folder"])
    saboteur = toy.Saboteur(folder, config.get("faults", ()))
    model, optimizer, dataset, average = build(config.get("noise", 0.1))
    counter = Counter()

    def watched_loss(model, batch):
        saboteur.step = loop.steps_done
        saboteur.reach("forward" if model.training else "evaluating")
        return loss_fn(model, batch)

    options = {"global_batch_size": BATCH, "micro_batch_size": MICRO_BATCH, "steps": STEPS, "checkpoint_every": 4}
    options |= {"state": {"average": average, "counter": counter}, "eval_dataset": dataset, "eval_every": 3}
    loop = ElasticLoop(model, optimizer, dataset, watched_loss, **options | config.get("loop", {}))
    toy.note(folder, "looping")
    for step in loop:
        saboteur.step = step.index
        config.get("body", lambda *_: None)(loop, step, folder)
        saboteur.reach("body")
        average.update_parameters(model)
        counter.samples += len(step.sample_ids)
        buffers = [buffer.tolist() for buffer in model.buffers()]
        toy.note(folder, "step", index=step.index, world=step.world_size, buffers=buffers, metrics=step.metrics)
        figures = {"metrics": step.metrics, "eval": step.eval_metrics, "initial": step.initial_eval_metrics}
        report({"index": step.index, "ids": step.sample_ids, "loss": step.loss, **figures})
        if gate := config.get("gates", {}).get(step.index):
            wait_for((folder / gate).exists, f"the gate {gate}")
        if step.index == config.get("break_at") and get_context().get_world_rank() in config["breakers"]:
            break
    saboteur.reach("after")
    toy.note(folder, "after", steps=loop.steps_done, samples=counter.samples)
    final = {"model": model.state_dict(), "average": average.state_dict(), "samples": counter.samples}
    torch.save(final, folder / f"final-{get_context().get_world_rank()}.pt")


def trainer(folder, workers, **config):
    return toy.trainer(folder, workers, function=train, **config)


def final(folder, rank=0):
    return torch.load(folder / f"final-{rank}.pt")


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
