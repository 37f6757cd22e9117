"""Fine-tuning speed and memory: SmolLM2-135M-Instruct on GSM8K, in float32, 8 rows a step.

Each side is one worker with every core, and trains the answers of the file's first rows, in order, with fused
AdamW and gradient clipping. The first two steps are a warm-up: the optimizer's state appears after the first,
and the second is the last in which memory grows.

- Tokens/s: all the tokens of the measured steps' rows under the chat template, prompts included, over those
  steps' time. The count is made here, once, for both sides. Neither gains by padding or loses by skipping work.
- Share of the matrix limit: the run's own `matrix_share`, whose limit its worker measures after the first step.
- Memory: the peak proportional set size of the whole process tree, from launch to exit, in units of 10^9
  bytes. For Shoal that includes its driver, its last checkpoint and its export. TRL saves nothing.

Shoal runs with its defaults, and with the flags that its manual gives for speed. TRL runs without activation
checkpointing, in its fastest ways to split a step, with the allocator settings that Shoal gives its workers and with
the system's own. The best of each is a baseline.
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
SHOAL_TUNED = "`shoal sft --micro-batch-tokens 1280 --compile`"
TRL_SETTINGS = {
    "TRL, 1 row at a time": ["--micro-batch-size=1"],
    "TRL, 2 rows, padding-free": ["--micro-batch-size=2", "--padding-free"],
}


def experiment(setup: Setup) -> Experiment:
    data = setup.gsm8k / "train.jsonl"
    tokens = _measured_tokens(data)
    common = [f"--model={MODEL}", f"--data={data}", f"--steps={STEPS}", f"--batch-size={BATCH_SIZE}"]
    shoal = [setup.shoal_python, "-m", "shoal", "sft", *common, "--out=out", "--workers=1", "--no-shuffle"]
    shoal.append("--dtype=float32")
    trl = [setup.peer_python, "-m", "benchmarks.sides.trl_sft", *common]
    allocators = {"Shoal's allocator": {"GLIBC_TUNABLES": MALLOC_TUNABLES}, "as it installs": {}}

    ours = [
        Side(SHOAL, partial(_measure_shoal, shoal, tokens)),
        Side(SHOAL_TUNED, partial(_measure_shoal, [*shoal, "--micro-batch-tokens=1280", "--compile"], tokens)),
    ]
    sides, names, comparisons = [*ours], [SHOAL, SHOAL_TUNED], []
    for (allocator, environment), bound in zip(allocators.items(), (1.4, 1.7), strict=True):
        theirs = [
            Side(f"{name}, {allocator}", partial(_measure_trl, trl + flags, environment, tokens))
            for name, flags in TRL_SETTINGS.items()
        ]
        sides += theirs
        peers, targets = [side.name for side in theirs], dict.fromkeys(names, Target(bound, at_least=True))
        comparisons.append(Comparison(f"SFT tokens/s, over TRL ({allocator})", "rate", names + peers, peers, targets))
    everyone = [side.name for side in sides]
    comparisons += [
        Comparison("SFT's share of the matrix limit", "share", names, (), dict.fromkeys(names, Target(0.72, True))),
        Comparison("SFT peak memory (GB)", "memory", everyone, everyone[2:], {SHOAL: Target(1)}, lower_is_better=True),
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
