"""The results as Markdown."""

import os
import platform
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median

import psutil

from benchmarks.experiment import Comparison, Figures, Setup

HEADER = "| Measure | Side | Median | Range | Runs | Ratio | Target |\n|---|---|--:|--:|--:|--:|---|"


def rows(comparison: Comparison, results: Mapping[str, Sequence[Figures]]) -> Iterator[str]:
    values = {side: [run[comparison.figure] for run in results[side]] for side in comparison.sides}
    medians = {side: median(runs) for side, runs in values.items() if runs}
    # Without every candidate, the best of them is unknown.
    known = all(side in medians for side in comparison.baseline)
    best = min if comparison.lower_is_better else max
    baseline = best(comparison.baseline, key=medians.__getitem__, default=None) if known else None

    for index, (side, runs) in enumerate(values.items()):
        cells = [comparison.title if index == 0 else "", side]
        if not runs:
            yield _row([*cells, "failed", "", "0", "", ""])
            continue
        ratio = medians[side] / medians[baseline] if baseline else None
        judged = ratio if comparison.baseline else medians[side]
        target = (comparison.targets or {}).get(side)
        cells += [
            _number(medians[side]),
            f"{_number(min(runs))} to {_number(max(runs))}" if len(runs) > 1 else "",
            str(len(runs)),
            "baseline" if side == baseline else "" if ratio is None else _number(ratio),
        ]
        if target is None or judged is None:
            yield _row([*cells, ""])
        else:
            yield _row([*cells, f"{target}: {'met' if target.met_by(judged) else '**missed**'}"])


def describe_machine(setup: Setup, gpu: str) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"- Hardware: {model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{psutil.virtual_memory().total / 1e9:.0f} GB of memory, {gpu}.\n"
        f"- Shoal: {_versions(setup.shoal_python, 'shoal', 'torch', 'transformers', 'hivemind')}.\n"
        f"- Peers: {_versions(setup.peer_python, 'ray', 'torchft', 'trl', 'TransferQueue', 'torch', 'transformers')}."
    )


def _versions(python: Path, *packages: str) -> str:
    script = (
        "import sys; from importlib.metadata import distributions; "
        "found = ((name, next(iter(distributions(name=name)), None)) for name in sys.argv[1:]); "
        "print(*(f'{name} {one.version}' for name, one in found if one), sep=', ', end='')"
    )
    return subprocess.check_output([python, "-c", script, *packages], text=True)


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
