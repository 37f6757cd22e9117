"""DPO's speed and memory: SmolLM2-135M-Instruct on pairs made from GSM8K, in float32, 4 pairs a step.

A pair's chosen answer is its row's own, and its rejected one is the next row's. Each side is one worker with every
core, and trains every weight on the same pairs in the same order, for one epoch, with fused AdamW and clipping.

- Pairs/min: from the time of all the steps but the first, in which the optimizer's state appears, and from the
  reference's time for those steps' pairs. No side gains by computing the reference apart from its steps.
- Memory: as in the benchmark `sft`.

TRL has Shoal's allocator settings and no activation checkpointing. The best of its settings is the baseline.
"""

import json
import tempfile
from functools import partial
from itertools import islice, pairwise
from pathlib import Path

from benchmarks.experiment import Comparison, Experiment, Figures, Setup, Side, Target
from benchmarks.journal import Journal
from benchmarks.processes import run_trial
from benchmarks.sft import MODEL
from shoal.cluster._environment import MALLOC_TUNABLES

STEPS, BATCH_SIZE = 5, 4

SHOAL = "`shoal dpo`"
TRL_SETTINGS = {
    "TRL, a pair at a time": ["--micro-batch-size=1"],
    "TRL, a pair at a time, the reference computed first": ["--micro-batch-size=1", "--precompute"],
    "TRL, two pairs at a time": ["--micro-batch-size=2"],
}


def experiment(setup: Setup) -> Experiment:
    folder = tempfile.TemporaryDirectory()
    data = _write_pairs(setup.gsm8k / "train.jsonl", Path(folder.name, "pairs.jsonl"))
    common = [f"--model={MODEL}", f"--data={data}", f"--batch-size={BATCH_SIZE}"]
    shoal = [setup.shoal_python, "-m", "shoal", "dpo", *common, "--out=out", "--workers=1", "--no-shuffle"]
    shoal.append("--dtype=float32")
    trl = [setup.peer_python, "-m", "benchmarks.sides.trl_dpo", *common]
    sides = [
        Side(SHOAL, partial(_measure_shoal, shoal)),
        *(
            Side(name, partial(_measure_trl, trl + flags), once="--precompute" not in flags)
            for name, flags in TRL_SETTINGS.items()
        ),
    ]
    names = [side.name for side in sides]
    comparisons = [
        Comparison("DPO pairs/min", "rate", names, list(TRL_SETTINGS), {SHOAL: Target(1.5, at_least=True)}),
        Comparison("DPO peak memory (GB)", "memory", names),
    ]
    return Experiment(sides, comparisons, repeats=3, around=lambda: folder)


def _write_pairs(source: Path, target: Path) -> Path:
    with source.open() as lines, target.open("w") as file:
        for row, other in pairwise(map(json.loads, islice(lines, STEPS * BATCH_SIZE + 1))):
            pair = {
                "prompt": [{"role": "user", "content": row["question"]}],
                "chosen": [{"role": "assistant", "content": row["answer"]}],
                "rejected": [{"role": "assistant", "content": other["answer"]}],
            }
            file.write(json.dumps(pair) + "\n")
    return target


def _figures(steps_s: float, reference_s: float, peak_bytes: int) -> Figures:
    seconds = steps_s + reference_s * (STEPS - 1) / STEPS
    return {"rate": 60 * (STEPS - 1) * BATCH_SIZE / seconds, "memory": peak_bytes / 1e9}


def _measure_shoal(command: list[object]) -> Figures:
    with run_trial(command, watch_memory=True) as trial:
        first, *rest = map(json.loads, (trial.directory / "out/metrics.jsonl").read_text().splitlines())
    return _figures(sum(step["seconds"] for step in rest), first["reference_seconds"], trial.peak_bytes)


def _measure_trl(command: list[object]) -> Figures:
    with run_trial(command, {"GLIBC_TUNABLES": MALLOC_TUNABLES}, watch_memory=True) as trial:
        journal, reference_s = Journal(trial.directory), float((trial.directory / "reference_s").read_text())
        return _figures(journal.first_done(STEPS - 1) - journal.first_done(0), reference_s, trial.peak_bytes)
