"""`FSDPEngine` beside a bare FSDP2 loop.

Both shard a random Llama over two workers of one thread each, a layer at a time, and step it with fused AdamW and
clipping, in float32. Each worker has two rows of 128 tokens. All are targets, and no rows share a prefix, so the
engine's packing saves it nothing. The bare loop uses transformers' own loss. Both have Shoal's allocator settings.

They take turns of one step in the same two workers, on the same tokens, and their losses must agree. A run's figures
are from the median steps.
"""

import json
from functools import partial
from pathlib import Path

from benchmarks.experiment import Comparison, Experiment, Figures, Setup, Side, Target
from benchmarks.processes import run_trial


def experiment(setup: Setup) -> Experiment:
    sides = [Side(f"{shape} parameters", partial(_measure, setup.shoal_python, shape)) for shape in ("135M", "3M")]
    names = [side.name for side in sides]
    comparisons = [
        Comparison("`FSDPEngine`, tokens/s", "engine", names),
        Comparison("Bare FSDP2, tokens/s", "bare", names),
        Comparison("Their ratio", "ratio", names, targets=dict.fromkeys(names, Target(0.97, at_least=True))),
    ]
    return Experiment(sides, comparisons, repeats=3)


def _measure(python: Path, shape: str) -> Figures:
    with run_trial([python, "-m", "benchmarks.sides.fsdp_turns", shape, "--save"]) as trial:
        return json.loads((trial.directory / "figures.json").read_text())
