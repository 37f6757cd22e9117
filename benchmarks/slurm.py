"""Launch time on Slurm, and the pause after a node is lost, beside `srun torchrun`.

A job of three nodes, on a real Slurm on this machine, trains the small model of `sides.workload` with one worker on
each node. Both sides may go on with two. After step 136, every process on the third node gets SIGKILL, and Slurm is
told that the node is down.

- Launch: from the start of the batch script to the end of the first step.
- Pause: from the SIGKILL to the end of the next step that two workers complete. torchrun then still has to redo the
  steps since its checkpoint, which is not included.

Tuned, torchrun looks at its workers and its peers ten times a second, waits 1 s for the last node, and is given the
fixed size of three for the launch. It needs root, and Debian's packages slurmctld, slurmd, slurm-client and munge.
"""

import json
from functools import partial
from pathlib import Path

from benchmarks.experiment import Comparison, Experiment, Figures, Setup, Side, Target
from benchmarks.processes import run_trial

SHOAL = "Shoal `ElasticLoop`"
TUNED = "`srun torchrun`, tuned"
STATIC = "`srun torchrun`, a fixed size"
DEFAULTS = "`srun torchrun`, elastic defaults"


def obstacle() -> str | None:
    from tests.cluster import slurm  # only now, since it needs pytest

    return slurm.obstacle()


def experiment(setup: Setup) -> Experiment:
    side = partial(partial, measure, setup.shoal_python)
    sides = [
        Side(SHOAL, side("shoal")),
        Side(TUNED, side("tuned")),
        Side(STATIC, side("static")),
        Side(DEFAULTS, side("defaults"), once=True),
    ]
    comparisons = [
        Comparison(
            "Launch to first step on Slurm (s)",
            "launch",
            [SHOAL, TUNED, STATIC, DEFAULTS],
            baseline=[TUNED, STATIC],
            targets={SHOAL: Target(1)},
            lower_is_better=True,
        ),
        Comparison(
            "Pause after a node is lost (s)",
            "pause",
            [SHOAL, TUNED, DEFAULTS],
            baseline=[TUNED],
            targets={SHOAL: Target(1 / 10)},
            lower_is_better=True,
        ),
    ]
    return Experiment(sides, comparisons, repeats=3)


def measure(python: Path, side: str) -> Figures:
    with run_trial([python, "-m", "benchmarks.sides.slurm_job", side]) as trial:
        figures: Figures = json.loads((trial.directory / "figures.json").read_text())
    return figures
