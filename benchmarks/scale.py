"""How costs grow with the number of workers.

It drives the real controller over its real sockets, and the queue's real ledger, with simulated workers. The
modules in `sides` have the details. Figures are processor time. Process groups are not simulated.
"""

import json
from functools import partial

from benchmarks.experiment import Comparison, Experiment, Figures, Setup, Side, Target
from benchmarks.processes import run_trial

_TITLES = {
    "own step": "The controller, a step (ms)",
    "step": "With ZeroMQ's thread, a step (ms)",
    "start": "With ZeroMQ's thread, the start (ms)",
    "recovery": "With ZeroMQ's thread, a kill and its replacement (ms)",
    "get": "The ledger, a row while consumers wait (µs)",
    "put": "The ledger, a row while producers wait (µs)",
    "end": "The ledger, a row at a partition's end (µs)",
}


def experiment(setup: Setup) -> Experiment:
    def measure(count: int) -> Figures:
        figures = {}
        for side in ("many_workers", "many_clients"):
            with run_trial([setup.shoal_python, "-m", f"benchmarks.sides.{side}", count]) as trial:
                figures |= json.loads((trial.directory / "figures.json").read_text())
        return figures

    sides = [Side(f"{count:,} workers", partial(measure, count)) for count in (64, 256, 1024)]
    names = [side.name for side in sides]
    comparisons = [
        Comparison(title, figure, names, targets={names[-1]: Target(50)} if figure.endswith("step") else None)
        for figure, title in _TITLES.items()
    ]
    return Experiment(sides, comparisons, repeats=3)
