"""`FSDPEngine` beside a bare FSDP2 loop, and what the copies of its shards cost and save.

Both shard a random Llama over two workers of one thread each, a layer at a time, and step it with fused AdamW and
clipping, in float32. Each worker has two rows of 128 tokens. All are targets, and no rows share a prefix, so the
engine's packing saves it nothing. The bare loop uses transformers' own loss. Both have Shoal's allocator settings.

They take turns of one step in the same two workers, on the same tokens, and their losses must agree. A run's figures
are from the median steps.

A second engine takes turns with them, and keeps copies of its shards as it would in an `ElasticLoop`. Its step ends
only when the copies are up to date. In a run of its own, one worker of `fsdp:d3` is killed five steps after a
checkpoint.
"""

import json
from functools import partial
from pathlib import Path

from benchmarks.experiment import Comparison, Experiment, Figures, Setup, Side, Target
from benchmarks.processes import run_trial


def experiment(setup: Setup) -> Experiment:
    python = setup.shoal_python
    sides = [
        Side(f"{shape} parameters", partial(_measure, python, "turns", shape, "--save")) for shape in ("135M", "3M")
    ]
    kills = [
        Side(name, partial(_measure, python, "kill", word), once=True)
        for name, word in (("with copies", "copies"), ("without copies", "no-copies"))
    ]
    names = [side.name for side in sides]
    comparisons = [
        Comparison("`FSDPEngine`, tokens/s", "engine", names),
        Comparison("Bare FSDP2, tokens/s", "bare", names),
        Comparison("Their ratio", "ratio", names, targets=dict.fromkeys(names, Target(0.97, at_least=True))),
        Comparison(
            "A step's time with copies of the shards, over that without",
            "copies_cost",
            names,
            targets=dict.fromkeys(names, Target(1.05)),
        ),
        Comparison("The same in processor time", "copies_processor_cost", names),
        Comparison(
            "Steps replayed after a kill under `fsdp:d3`",
            "replayed",
            [side.name for side in kills],
            targets={"with copies": Target(0)},
        ),
    ]
    return Experiment([*sides, *kills], comparisons, repeats=3)


def _measure(python: Path, program: str, *arguments: str) -> Figures:
    with run_trial([python, "-m", f"benchmarks.sides.fsdp_{program}", *arguments]) as trial:
        return json.loads((trial.directory / "figures.json").read_text())
