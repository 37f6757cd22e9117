"""Teaches SmolLM2-135M-Instruct to answer a sum with only its number, by `shoal grpo`.

The model starts by answering in sentences, so expect none of the held-out answers to be exactly right before training,
and over half of them after it. It takes about three minutes on two cores.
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

HELD_OUT_PAIRS = 15
SETTINGS = "--steps 24 --batch-size 8 --group-size 8 --max-new-tokens 5 --lr 2e-5 --schedule linear --eval-every 8"


def near(completions: list[str], answer: list[str]) -> list[float]:
    """Right answers are rare at first. Some credit for a bare number, more for a nearer one, leads the way to them."""
    return [
        max(1 - abs(int(text) - int(right)) / 8, 0) if text.strip().isdecimal() else 0
        for text, right in zip(completions, answer, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", type=Path, default=Path("runs/arithmetic"), help="an earlier run is replaced")
    parser.add_argument("--seed", type=int, default=0)
    arguments, more = parser.parse_known_args()
    train, held_out, out = (arguments.folder / name for name in ("sums.jsonl", "held-out-sums.jsonl", "sums-run"))
    shutil.rmtree(out, ignore_errors=True)
    arguments.folder.mkdir(parents=True, exist_ok=True)

    pairs = list(itertools.combinations_with_replacement(range(10), 2))
    random.Random(arguments.seed).shuffle(pairs)
    write_sums(held_out, pairs[:HELD_OUT_PAIRS])
    write_sums(train, pairs[HELD_OUT_PAIRS:])

    files = ["--model", arguments.model, "--data", str(train), "--eval-data", str(held_out), "--out", str(out)]
    rewards = ["--reward", "exact", "--reward", f"{__file__}:near@0.5"]
    command = ["shoal", "grpo", *files, *rewards, *SETTINGS.split(), "--seed", str(arguments.seed), *more]
    print("$", shlex.join(command), flush=True)
    if code := subprocess.run([sys.executable, "-m", *command]).returncode:
        sys.exit(code)

    steps, evaluations = read(out / "metrics.jsonl"), sorted(out.glob("samples/eval-*.jsonl"))
    show("Before training", steps[0]["initial_eval_reward/exact"], read(evaluations[0]))
    show("After training", steps[-1]["eval_reward/exact"], read(evaluations[-1]))


def write_sums(path: Path, pairs: list[tuple[int, int]]) -> None:
    """Both orders of a pair go in one file, so that a held-out sum is not trained the other way round."""
    both = dict.fromkeys([*pairs, *(pair[::-1] for pair in pairs)])
    rows = ({"prompt": f"What is {a} + {b}? Reply with the number only.", "answer": str(a + b)} for a, b in both)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def show(title: str, accuracy: float, samples: list[dict]) -> None:
    print(f"\n{title}, {accuracy:.0%} of the held-out answers are exactly right:")
    for sample in samples[:3]:
        print(f"  {sample['prompt']} -> {sample['completion']!r}")


if __name__ == "__main__":
    main()
