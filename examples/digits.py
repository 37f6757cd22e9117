"""Teaches SmolLM2-135M-Instruct to obey "Output only the digit: room 7", by `shoal grpo`.

The model starts by answering in sentences, so expect none of the held-out answers to be exactly right before training,
and nearly all of them after it. It takes about two minutes on two cores. Further flags go to `shoal grpo`.
"""

import argparse
import itertools
import json
import random
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

HELD_OUT, TRAINED = 40, 80
SETTINGS = "--steps 12 --batch-size 4 --group-size 8 --max-new-tokens 5 --lr 2e-5 --schedule linear --eval-every 4"
# Right answers are rare at first. A little credit for any bare number leads the way to them.
REWARDS = ["--reward", "exact", "--reward", r"regex:^\d+$@0.2"]
PLACES = "room gate page floor seat table level track line box house door desk row lane"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", type=Path, default=Path("runs/digits"), help="an earlier run is replaced")
    parser.add_argument("--seed", type=int, default=0)
    arguments, more = parser.parse_known_args()
    train, held_out, out = (arguments.folder / name for name in ("train.jsonl", "held-out.jsonl", "digits-run"))
    shutil.rmtree(out, ignore_errors=True)
    arguments.folder.mkdir(parents=True, exist_ok=True)

    cases = list(itertools.product(PLACES.split(), range(10)))
    rows = [
        {"prompt": f"Output only the digit: {place} {digit}", "answer": str(digit)}
        for place, digit in random.Random(arguments.seed).sample(cases, HELD_OUT + TRAINED)
    ]
    for path, some in ((held_out, rows[:HELD_OUT]), (train, rows[HELD_OUT:])):
        path.write_text("".join(json.dumps(row) + "\n" for row in some))

    files = ["--model", arguments.model, "--data", str(train), "--eval-data", str(held_out), "--out", str(out)]
    command = ["shoal", "grpo", *files, *REWARDS, *SETTINGS.split(), "--seed", str(arguments.seed), *more]
    print("$", shlex.join(command), flush=True)
    if code := subprocess.run([sys.executable, "-m", *command]).returncode:
        sys.exit(code)

    steps, evaluations = read(out / "metrics.jsonl"), sorted(out.glob("samples/eval-*.jsonl"))
    show("Before training", steps[0]["initial_eval_reward/exact"], read(evaluations[0]))
    show("After training", steps[-1]["eval_reward/exact"], read(evaluations[-1]))


def read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def show(title: str, accuracy: float, samples: list[dict]) -> None:
    print(f"\n{title}, {accuracy:.0%} of the held-out answers are exactly right:")
    for sample in samples[:3]:
        print(f"  {sample['prompt']} -> {sample['completion']!r}")


if __name__ == "__main__":
    main()
