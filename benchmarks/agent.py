"""Whether SmolLM2-135M-Instruct learns a task that needs two turns: `examples/calculator.py`, on three seeds.

An episode is right if its last turn has the answer. The model cannot compute that, so it must have written the right
call and read its result. The held-out prompts are answered greedily, before and after training.
"""

import json
import statistics
import time
from functools import partial
from pathlib import Path

from benchmarks.experiment import Comparison, Experiment, Figures, Setup, Side, Target
from benchmarks.processes import ROOT, run_trial

SEEDS = (0, 1, 2)


def experiment(setup: Setup) -> Experiment:
    sides = [Side(f"Seed {seed}", partial(_measure, setup.shoal_python, seed)) for seed in SEEDS]
    names = [side.name for side in sides]
    comparisons = [
        Comparison("Held-out episodes right, before", "before", names),
        Comparison("After", "after", names, targets=dict.fromkeys(names, Target(0.8, at_least=True))),
        Comparison("From launch to exit (s)", "seconds", names),
    ]
    return Experiment(sides, comparisons, repeats=1)


def _measure(python: Path, seed: int) -> Figures:
    with run_trial(
        [python, ROOT / "examples/calculator.py", "--folder=.", f"--seed={seed}", "--saved-prompts=999"]
    ) as trial:
        before, after = map(_share_right, sorted(trial.directory.glob("calculator-run/samples/eval-*.jsonl")))
        return {"before": before, "after": after, "seconds": time.monotonic() - trial.started}


def _share_right(path: Path) -> float:
    episodes = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return statistics.fmean(one["reward"] >= 1 and len(one["transcript"]) == 3 for one in episodes)
