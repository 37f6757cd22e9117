"""Fine-tuning speed and memory: SmolLM2-135M-Instruct on GSM8K, in float32, 8 rows a step.

Each side is one worker with every core, and trains the answers of the file's first rows, in order, with fused
AdamW and gradient clipping. The first two steps are a warm-up: the optimizer's state appears after the first,
and the second is the last in which memory grows.

- Tokens/s: all the tokens of the measured steps' rows under the chat template, prompts included, over those
  steps' time. The count is made here, once, for both sides. Neither gains by padding or loses by skipping work.
- Share of the matrix limit: the run's own `matrix_share`, whose limit its worker measures after the first step.
- Memory: the peak proportional set size of the whole process tree, from launch to exit, in units of 10^9
  bytes. For Shoal that includes its driver, its last checkpoint and its export. TRL saves nothing.

TRL runs without activation checkpointing, in its fastest ways to split a step, and with the allocator settings that
Shoal gives its workers. The best of those is the baseline. It is also shown once with the system's own allocator.
"""

import json
import subprocess
import sys
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks.experiment import Comparison, Experiment, Figures, Setup, Side, Target
from benchmarks.journal import Journal
from benchmarks.processes import run_trial
from shoal.cluster._environment import MALLOC_TUNABLES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, WARM_UP_STEPS, BATCH_SIZE = 6, 2, 8

SHOAL = "`shoal sft`"
SHOAL_SAVING = "`shoal sft`, checkpointing as it trains"
TRL_SETTINGS = {
    "TRL, 1 row at a time": ["--micro-batch-size=1"],
    "TRL, 2 rows, padding-free": ["--micro-batch-size=2", "--padding-free"],
}
TRL_UNTUNED = "TRL, 1 row at a time, the system's allocator"


def experiment(setup: Setup) -> Experiment:
    data = setup.gsm8k / "train.jsonl"
    tokens = _measured_tokens(data)
    common = [f"--model={MODEL}", f"--data={data}", f"--steps={STEPS}", f"--batch-size={BATCH_SIZE}"]
    shoal = [setup.shoal_python, "-m", "shoal", "sft", *common, "--out=out", "--workers=1", "--no-shuffle"]
    trl = [setup.peer_python, "-m", "benchmarks.sides.trl_sft", *common]
    tuned = {"GLIBC_TUNABLES": MALLOC_TUNABLES}

    sides = [
        Side(SHOAL, partial(_measure_shoal, shoal, tokens)),
        *(Side(name, partial(_measure_trl, trl + flags, tuned, tokens)) for name, flags in TRL_SETTINGS.items()),
        Side(TRL_UNTUNED, partial(_measure_trl, [*trl, "--micro-batch-size=1"], {}, tokens), once=True),
        Side(SHOAL_SAVING, partial(_measure_shoal, [*shoal, "--checkpoint-every=2"], tokens), once=True),
    ]
    names = [side.name for side in sides]
    comparisons = [
        Comparison("SFT tokens/s", "rate", names, list(TRL_SETTINGS), {SHOAL: Target(1.4, at_least=True)}),
        Comparison(
            "SFT over TRL as it installs", "rate", [SHOAL, TRL_UNTUNED], [TRL_UNTUNED], {SHOAL: Target(1.7, True)}
        ),
        Comparison("SFT's share of the matrix limit", "share", [SHOAL], targets={SHOAL: Target(0.72, at_least=True)}),
        Comparison("SFT peak memory (GB)", "memory", names, (), {SHOAL: Target(5), SHOAL_SAVING: Target(5)}),
    ]
    return Experiment(sides, comparisons, repeats=3)


def download_model(name: str) -> None:
    script = (
        "import sys; from transformers import AutoModelForCausalLM, AutoTokenizer; "
        "AutoTokenizer.from_pretrained(sys.argv[1]); AutoModelForCausalLM.from_pretrained(sys.argv[1])"
    )
    download = subprocess.run([sys.executable, "-c", script, name], capture_output=True, text=True)
    if download.returncode:
        sys.exit(f"Cannot download {name}:\n{download.stderr[-1000:]}")


def _measured_tokens(data: Path) -> int:
    # In a process of its own, or this one would share torch's pages with the sides and lower their PSS.
    script = (
        "import json, sys; from transformers import AutoTokenizer; "
        "tokenizer = AutoTokenizer.from_pretrained(sys.argv[1], local_files_only=True); "
        "print(sum(map(len, tokenizer.apply_chat_template(json.load(sys.stdin), return_dict=False))))"
    )
    with data.open() as lines:
        chats = [
            [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
            for row in map(json.loads, islice(lines, WARM_UP_STEPS * BATCH_SIZE, STEPS * BATCH_SIZE))
        ]
    return int(subprocess.check_output([sys.executable, "-c", script, MODEL], input=json.dumps(chats).encode()))


def _measure_shoal(command: list[object], tokens: int) -> Figures:
    with run_trial(command, watch_memory=True) as trial:
        lines = (trial.directory / "out/metrics.jsonl").read_text().splitlines()
    records = [*map(json.loads, lines)][WARM_UP_STEPS:]
    seconds = sum(record["seconds"] for record in records)
    share = sum(record["matrix_share"] * record["seconds"] for record in records) / seconds
    return {"rate": tokens / seconds, "share": share, "memory": trial.peak_bytes / 1e9}


def _measure_trl(command: list[object], environment: dict[str, str], tokens: int) -> Figures:
    with run_trial(command, environment, watch_memory=True) as trial:
        journal = Journal(trial.directory)
        seconds = journal.first_done(STEPS - 1) - journal.first_done(WARM_UP_STEPS - 1)
    return {"rate": tokens / seconds, "memory": trial.peak_bytes / 1e9}
