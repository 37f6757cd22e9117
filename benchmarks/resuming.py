"""What it costs a resume to check that its base model is unchanged.

A new process hashes every byte of SmolLM2-135M's weights, as `shoal sft` does at each start. It does so once with the
files in the page cache, and once after asking the kernel to drop them, so that they come from the disk.
"""

import json
from functools import partial
from pathlib import Path

from benchmarks.experiment import Comparison, Experiment, Figures, Setup, Side, Target
from benchmarks.processes import run_trial
from benchmarks.sft import MODEL


def experiment(setup: Setup) -> Experiment:
    sides = [Side("SmolLM2-135M", partial(_measure, setup.shoal_python))]
    names = [side.name for side in sides]
    titles = {"disk": "Checking the weights, from the disk (s)", "cached": "From the page cache (s)"}
    targets = dict.fromkeys(names, Target(1))
    return Experiment(sides, [Comparison(title, key, names, targets=targets) for key, title in titles.items()], 5)


def _measure(python: Path) -> Figures:
    with run_trial([python, "-m", "benchmarks.sides.base_check", MODEL]) as trial:
        return json.loads((trial.directory / "figures.json").read_text())
