"""How costs grow: with the number of workers, and with the data file.

`scale` drives the real controller over its real sockets, and the queue's real ledger, with simulated workers. The
modules in `sides` have the details. Figures are processor time. Process groups are not simulated.

`data` runs one step of `shoal sft`, with LoRA on distilgpt2, on GSM8K and on ten copies of it. Then it resumes for a
second step, with the tokens that the first run stored. Memory is the peak of the whole process tree.
"""

import json
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.experiment import Comparison, Experiment, Figures, Setup, Side, Target
from benchmarks.processes import run_trial
from benchmarks.swarm import MODEL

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


def data(setup: Setup) -> Experiment:
    def measure(copies: int) -> Figures:
        figures = {}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "rows.jsonl").write_bytes((setup.gsm8k / "train.jsonl").read_bytes() * copies)
            words = [f"--model={MODEL}", f"--data={folder}/rows.jsonl", f"--out={folder}/out", "--lora=4"]
            for steps, name in enumerate(("start", "resume"), 1):
                launched = time.time()
                with run_trial(
                    [setup.shoal_python, "-m", "shoal", "sft", *words, f"--steps={steps}"], watch_memory=True
                ) as trial:
                    events = map(json.loads, Path(folder, "out/events.jsonl").read_text().splitlines())
                    figures[name] = max(one["time"] for one in events if one["event"] == "regrouped") - launched
                    figures[f"{name} memory"] = trial.peak_bytes / 1e9
        return figures

    sides = [Side("GSM8K", partial(measure, 1)), Side("Ten times GSM8K", partial(measure, 10))]
    titles = {"start": "Launch to training (s)", "resume": "The same, on a resume (s)", "start memory": "Memory (GB)"}
    names = [side.name for side in sides]
    return Experiment(sides, [Comparison(title, key, names, names[:1]) for key, title in titles.items()], repeats=3)
