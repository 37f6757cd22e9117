"""A small sharded run under `ElasticLoop`, which can be sabotaged as `tests.train.toy` is."""

import math
from pathlib import Path
from threading import current_thread, main_thread

import psutil
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shoal.train import ElasticLoop, get_context, report
from tests.engine import reference, support
from tests.support import first_time, read_lines, wait_for
from tests.train import toy

STEPS = 9


def dataset():
    batch = reference.make_batch(0, rows=20)
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def train(config):
    folder = Path(config["folder"])
    saboteur = toy.Saboteur(folder, config.get("faults", ()))
    toy.note(folder, "entered")
    engine = support.new_engine(config["model"], config["allocation"], **config.get("engine", {}))
    if "start_from" in config:
        engine.load(config["start_from"])

    nan_steps = set()
    frozen = config.get("reference") and support.build(config["model"], config["allocation"], optimizer=None)

    def loss_fn(logprobs, rows):
        saboteur.step = loop.steps_done
        saboteur.reach("forward" if torch.is_grad_enabled() else "evaluating")
        if logprobs[0].requires_grad:
            logprobs[0].register_hook(lambda _: saboteur.reach("backward"))
        loss, weight = reference.cross_entropy(logprobs, rows)
        return loss * math.nan if loop.steps_done in nan_steps else loss, weight

    options = {"global_batch_size": 6, "micro_batch_size": 2, "steps": STEPS, "checkpoint_every": 4}
    options |= {"eval_dataset": dataset()[:4], **config.get("loop", {})}
    loop = ElasticLoop(engine, dataset(), loss_fn, **options)
    register_optimizer_step_pre_hook(
        lambda *_: saboteur.reach("updating" if current_thread() is main_thread() else "updating a copy")
    )
    toy.note(folder, "looping")
    for step in loop:
        saboteur.step = step.index
        process = psutil.Process()
        toy.note(folder, "step", index=step.index, world=step.world_size, files=process.num_fds())
        report({"index": step.index, "loss": step.loss, "ids": step.sample_ids, "eval": step.eval_loss})
        saboteur.reach("body")
        harm = config.get("harm", {}).get((step.index, get_context().get_world_rank()))
        if harm and first_time(folder / f"harm-{step.index}"):
            harm(engine, nan_steps)
        if gate := config.get("gates", {}).get(step.index):
            wait_for((folder / gate).exists, f"the gate {gate}")
        if config.get("scoring"):
            toy.note(folder, "scored", score=float((frozen or engine).forward_batch({"input_ids": [[1, 2]]})[0]))
        if step.index == config.get("break_at"):
            break
        saboteur.step = step.index + 1
    saboteur.reach("after")
    weights = support.weights(engine)
    if get_context().get_world_rank() == 0:
        torch.save(weights, folder / "weights.pt")


def trainer(folder, workers, model, allocation, **config):
    return toy.trainer(folder, workers, function=train, model=model, allocation=allocation, **config)


def worlds(folder):
    """The number of workers at each step that was computed, replays included."""
    seen = {}
    for note in read_lines(folder / "notes.jsonl"):
        if note["what"] == "step":
            seen.setdefault(note["index"], []).append(note["world"])
    return seen
