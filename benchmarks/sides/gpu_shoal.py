"""`shoal sft` or `shoal grpo` on one GPU, with a journal of its steps. It leaves before the last save and the export.

After the measured steps, `sft` saves a checkpoint. Its worker is then killed, and the replacement takes a step.
"""

import argparse
import dataclasses
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.journal import Journal
from benchmarks.processes import ROOT
from shoal.recipes import run_recipe
from shoal.recipes._api import RECIPES
from shoal.train import Result

_ENDLESS = 10_000


def train_with_journal(folder: Path, steps: int, train: Callable[..., None], job: Any, *more: Any) -> None:
    from shoal.recipes import Learner  # which imports torch

    journal, report = Journal(folder), Learner.report

    def noting(learner: Learner, step: Any, **own: Any) -> None:
        journal.step_done(step.index, workers=1)
        if step.index < steps:
            journal.note_gpu_memory()
            if own.get("idle_groups"):
                raise RuntimeError("A group had equal rewards, so Shoal did less work than TRL.")
        elif job.recipe == "sft" and Result.from_path(folder / "out").checkpoint is not None:
            journal.die_once(step.index)
        report(learner, step, **own)

    with mock.patch.object(Learner, "report", noting):
        train(job, *more)


def main() -> None:
    parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS)
    parser.add_argument("recipe", choices=["sft", "grpo"])
    for name in ("model", "data"):
        parser.add_argument(f"--{name}", required=True)
    for name in ("steps", "batch-size", "group-size", "max-new-tokens"):
        parser.add_argument(f"--{name}", type=int)
    settings = vars(parser.parse_args())
    recipe, steps, journal = RECIPES[settings.pop("recipe")], settings.pop("steps"), Journal(Path.cwd())
    settings |= {"out": "out", "device": "cuda", "dtype": "bfloat16", "workers": 1, "shuffle": False, "steps": _ENDLESS}
    if recipe.name == "sft":
        settings["checkpoint_every"] = steps + 1
    else:
        settings["reward"] = [f"{ROOT / 'benchmarks/sides/variety.py'}:variety"]

    def is_done() -> bool:
        if recipe.name == "sft":
            return len({entry.pid for entry in journal.steps()}) > 1
        return any(entry.step >= steps for entry in journal.steps())

    noted = dataclasses.replace(recipe, train=functools.partial(train_with_journal, Path.cwd(), steps, recipe.train))
    run = threading.Thread(target=run_recipe, args=[noted], kwargs=settings, daemon=True)
    run.start()
    while not is_done():
        if not run.is_alive():
            sys.exit("The run has ended before it was measured.")
        time.sleep(0.1)
    os._exit(0)  # The benchmark ends the run's processes.


if __name__ == "__main__":
    main()
