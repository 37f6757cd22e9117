"""GRPO's speed and memory: SmolLM2-135M-Instruct on GSM8K's prompts, in float32.

A step samples 8 completions of up to 32 tokens for each of 2 prompts, at temperature 1, and makes one update with fused
AdamW and no KL penalty. Each side is one worker with every core, and takes the file's first prompts, in order. The
reward differs within every group, so Shoal skips none. The first step is a warm-up.

- Steps/min: from the measured steps' whole time, with sampling, rewards and the update.
- Share of the matrix limit: the mean of the run's own `matrix_share`, which leaves sampling out.
- Memory: the peak proportional set size of the whole process tree, from launch to exit, in units of 10^9 bytes. For
  Shoal that includes its driver, queue and reward workers, its last checkpoint and its export. TRL saves nothing.

TRL runs without activation checkpointing, with the allocator settings that Shoal gives its workers, in micro-batches of
two sizes. The better is the baseline; one row at a time is a tenth slower. It is also shown with the system's own
allocator.
"""

import json
import statistics
from functools import partial

from benchmarks.experiment import Comparison, Experiment, Figures, Setup, Side, Target
from benchmarks.journal import Journal
from benchmarks.processes import ROOT, TrialError, run_trial
from benchmarks.sft import MODEL
from shoal.cluster._environment import MALLOC_TUNABLES

STEPS, WARM_UP_STEPS = 4, 1

SHOAL = "`shoal grpo`"
SHOAL_COMPILED = "`shoal grpo --compile`"
TRL_ROWS = {"TRL, 2 rows at a time": 2, "TRL, 4 rows at a time": 4}
TRL_UNTUNED = "TRL, 2 rows at a time, the system's allocator"


def experiment(setup: Setup) -> Experiment:
    common = [f"--model={MODEL}", f"--data={setup.gsm8k / 'train.jsonl'}", f"--steps={STEPS}"]
    common += ["--batch-size=2", "--group-size=8", "--max-new-tokens=32"]
    reward = f"--reward={ROOT / 'benchmarks/sides/variety.py'}:variety"
    shoal = [setup.shoal_python, "-m", "shoal", "grpo", *common, reward, "--out=out", "--workers=1", "--no-shuffle"]
    shoal.append("--dtype=float32")

    def trl(rows: int, **environment: str) -> Figures:
        command = [setup.peer_python, "-m", "benchmarks.sides.trl_grpo", *common, f"--micro-batch-size={rows}"]
        with run_trial(command, environment, watch_memory=True) as trial:
            journal = Journal(trial.directory)
            seconds = journal.first_done(STEPS - 1) - journal.first_done(WARM_UP_STEPS - 1)
        return _figures(seconds, trial.peak_bytes)

    sides = [
        Side(SHOAL, partial(_measure_shoal, shoal)),
        Side(SHOAL_COMPILED, partial(_measure_shoal, [*shoal, "--compile"])),
        *(Side(name, partial(trl, rows, GLIBC_TUNABLES=MALLOC_TUNABLES)) for name, rows in TRL_ROWS.items()),
        Side(TRL_UNTUNED, partial(trl, 2)),
    ]
    names = [side.name for side in sides]
    comparisons = [
        Comparison("GRPO steps/min", "rate", names, list(TRL_ROWS), {SHOAL: Target(4, at_least=True)}),
        Comparison("The same, over TRL as it installs", "rate", [*names[:2], TRL_UNTUNED], [TRL_UNTUNED]),
        Comparison("Training's share of the matrix limit", "share", names[:2]),
        Comparison("GRPO peak memory (GB)", "memory", names, (), {SHOAL: Target(5)}),
    ]
    return Experiment(sides, comparisons, repeats=3)


def _measure_shoal(command: list[object]) -> Figures:
    with run_trial(command, watch_memory=True) as trial:
        records = [*map(json.loads, (trial.directory / "out/metrics.jsonl").read_text().splitlines())]
    if any(record["idle_groups"] for record in records):
        raise TrialError("a group had equal rewards, so Shoal did less work than TRL")
    seconds = sum(record["seconds"] for record in records[WARM_UP_STEPS:])
    share = statistics.mean(record["matrix_share"] for record in records[WARM_UP_STEPS:])
    return {**_figures(seconds, trial.peak_bytes), "share": share}


def _figures(seconds: float, peak_bytes: int) -> Figures:
    return {"rate": 60 * (STEPS - WARM_UP_STEPS) / seconds, "memory": peak_bytes / 1e9}
