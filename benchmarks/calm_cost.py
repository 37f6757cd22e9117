"""What the handling of faults costs a calm run: this tree's `ElasticLoop` beside that of the first release.

That release kept no finished work, dealt evenly, compared no replicas and copied no shards. Each version has a trainer
of its own, with two workers of one thread. They take turns of a few steps, while the other's workers wait, which
cancels the machine's drift. A run's figure is the median over its pairs of turns of the ratio of their times.

The perceptron is that of `throughput`, with one micro-batch for each worker. The Llamas are those of `fsdp`, with two
rows of 128 tokens for each worker.
"""

import json
from functools import partial

from benchmarks.experiment import Comparison, Experiment, Figures, Setup, Side, Target
from benchmarks.processes import run_trial

WORKLOADS = {
    "A perceptron": ("perceptron", 1.02),
    "Llama, 135M": ("135M", 1.02),
    "Llama, 135M, FSDP": ("135M-fsdp", 1.05),
    "Llama, 3M, FSDP": ("3M-fsdp", 1.05),
}


def experiment(setup: Setup) -> Experiment:
    sides = [Side(name, partial(_measure, setup, workload)) for name, (workload, _) in WORKLOADS.items()]
    targets = {name: Target(bound) for name, (_, bound) in WORKLOADS.items()}
    comparisons = [
        Comparison("A step's time, over the release's", "ratio", list(WORKLOADS), targets=targets),
        Comparison("A step (s)", "step", list(WORKLOADS)),
    ]
    return Experiment(sides, comparisons, repeats=3)


def _measure(setup: Setup, workload: str) -> Figures:
    with run_trial([setup.shoal_python, "-m", "benchmarks.sides.two_versions", workload]) as trial:
        return dict(json.loads((trial.directory / "figures.json").read_text()))
