"""Preparing data: `shoal sft` on 10 and on 100 copies of GSM8K's 7,473 rows, for SmolLM2-135M-Instruct.

The time runs from launch until the run is about to start its first worker, so it includes the imports. Memory is the
peak proportional set size of the whole process tree until then. One side is held to one core by `taskset`. Each side is
then started again, and finds its tokens in the run's cache.
"""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.experiment import Comparison, Experiment, Figures, Setup, Side, Target
from benchmarks.processes import run_trial
from benchmarks.sft import MODEL

SMALL, LARGE, ONE_CORE = "74,730 rows", "747,300 rows", "747,300 rows on one core"


def experiment(setup: Setup) -> Experiment:
    sides = [
        Side(SMALL, partial(_measure, setup, 10, 2)),
        Side(LARGE, partial(_measure, setup, 100, 2)),
        Side(ONE_CORE, partial(_measure, setup, 100, 1)),
    ]
    names = [side.name for side in sides]
    comparisons = [
        Comparison("Rows/s", "rate", names, [ONE_CORE], {LARGE: Target(1.7, at_least=True)}),
        Comparison("Memory (GB)", "memory", names, [SMALL], {LARGE: Target(1.1)}),
        Comparison("Launch to training (s)", "seconds", names),
        Comparison("The same, from the cache (s)", "again", names),
    ]
    return Experiment(sides, comparisons, repeats=3)


def _measure(setup: Setup, copies: int, cores: int) -> Figures:
    rows, figures = (setup.gsm8k / "train.jsonl").read_bytes(), {}
    pinned = ["taskset", "--cpu-list", ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))]
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "rows.jsonl").open("wb") as file:
            file.writelines([rows] * copies)
        command = [*pinned, setup.shoal_python, "-m", "benchmarks.sides.until_training", MODEL, folder]
        for name in ("seconds", "again"):
            with run_trial(command, watch_memory=True) as trial:
                figures[name] = time.monotonic() - trial.started
                figures.setdefault("memory", trial.peak_bytes / 1e9)
    return figures | {"rate": copies * rows.count(b"\n") / figures["seconds"]}
