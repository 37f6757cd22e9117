"""GRPO with vLLM as the sampler: SmolLM2-135M-Instruct on GSM8K's prompts, in float32.

A step samples 8 completions of up to 32 tokens for each of 2 prompts, at temperature 1, and makes one update with fused
AdamW and no KL penalty. Each side is one worker with every core, which takes turns with the same vLLM. LoRA has rank 16
on every linear layer. The reward differs within every group, so Shoal skips none. The first step is a warm-up.

- Steps/min: from the measured steps' whole time, with sampling, rewards, the update and sending the weights.
- Sending weights: the share of that time from when the trainer hands its weights over until vLLM can sample with them.

TRL runs vLLM in its own process, since its server mode sends weights only over NCCL. It has the settings that are best
for it in the benchmark `grpo`, and makes no extra pass to correct for the sampler's rounding. vLLM's packages are put
on its path, and it is given three arguments for vLLM that it has no settings for: float32, eager mode and the block
size. The sides with LoRA run once.
"""

import json
import os
import shutil
from functools import partial
from pathlib import Path

from benchmarks.experiment import Comparison, Experiment, Figures, Setup, Side, Target
from benchmarks.journal import Journal
from benchmarks.processes import ROOT, TrialError, run_trial
from benchmarks.sft import MODEL
from shoal.cluster._environment import MALLOC_TUNABLES

STEPS, WARM_UP_STEPS, RANK = 3, 1, 16

SHOAL, SHOAL_LORA = "`shoal grpo --sampler vllm`", "the same with LoRA"
TRL, TRL_LORA = "TRL, colocated", "TRL, colocated, with LoRA"

_TRL_VARIABLES = {
    "GLIBC_TUNABLES": MALLOC_TUNABLES,
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
}


def find_program(given: Path | None) -> Path | None:
    found = shutil.which(given or os.environ.get("SHOAL_TEST_VLLM") or "vllm")
    return Path(found).resolve() if found else None


def experiment(setup: Setup) -> Experiment:
    assert setup.vllm is not None
    common = [f"--model={MODEL}", f"--data={setup.gsm8k / 'train.jsonl'}", f"--steps={STEPS}"]
    common += ["--batch-size=2", "--group-size=8", "--max-new-tokens=32"]
    shoal = [setup.shoal_python, "-m", "shoal", "grpo", *common, "--out=out", "--workers=1", "--no-shuffle"]
    shoal.append("--dtype=float32")
    shoal += [f"--reward={ROOT / 'benchmarks/sides/variety.py'}:variety", f"--vllm-command={setup.vllm}"]
    trl = [setup.peer_python, "-m", "benchmarks.sides.vllm_trl", *common]
    # TRL imports vLLM from the environment that Shoal's server runs in.
    path = os.pathsep.join(map(str, [ROOT, *setup.vllm.parent.parent.glob("lib/python*/site-packages")]))
    sides = [
        Side(SHOAL, partial(_measure_shoal, shoal)),
        Side(TRL, partial(_measure_trl, trl, path)),
        Side(SHOAL_LORA, partial(_measure_shoal, [*shoal, f"--lora={RANK}"]), once=True),
        Side(TRL_LORA, partial(_measure_trl, [*trl, f"--lora={RANK}"], path), once=True),
    ]
    targets = dict.fromkeys([SHOAL, SHOAL_LORA], Target(10))
    comparisons = [
        Comparison("GRPO steps/min with vLLM", "rate", [SHOAL, TRL], [TRL]),
        Comparison("The same with LoRA", "rate", [SHOAL_LORA, TRL_LORA], [TRL_LORA]),
        Comparison("Sending weights (% of a step)", "share", [side.name for side in sides], (), targets),
    ]
    return Experiment(sides, comparisons, repeats=3)


def _measure_shoal(command: list[object]) -> Figures:
    with run_trial(command) as trial:
        records = [*map(json.loads, (trial.directory / "out/metrics.jsonl").read_text().splitlines())]
    if any(record["idle_groups"] for record in records):
        raise TrialError("a group had equal rewards, so Shoal did less work than TRL")
    if (gap := max(record["logprob_gap_max"] for record in records)) > 1e-3:
        raise TrialError(f"vLLM's log-probabilities were {gap:.2g} from the trainer's")
    return _figures(*(sum(one[key] for one in records[WARM_UP_STEPS:]) for key in ("seconds", "weights_seconds")))


def _measure_trl(command: list[object], path: str) -> Figures:
    with run_trial(command, _TRL_VARIABLES | {"PYTHONPATH": path}) as trial:
        journal = Journal(trial.directory)
        seconds = journal.first_done(STEPS - 1) - journal.first_done(WARM_UP_STEPS - 1)
        sending = json.loads((trial.directory / "sending.json").read_text())
    if len(sending) != STEPS:
        raise TrialError(f"TRL sent its weights {len(sending)} times in {STEPS} steps")
    return _figures(seconds, sum(sending[WARM_UP_STEPS:]))


def _figures(seconds: float, sending: float) -> Figures:
    steps = STEPS - WARM_UP_STEPS
    return {"rate": 60 * steps / seconds, "share": 100 * sending / seconds, "sending_seconds": sending / steps}
