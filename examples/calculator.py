"""Teaches SmolLM2-135M-Instruct to use a calculator, by `shoal grpo` with an environment.

The model cannot do these sums by itself. It has to write `calc(573 * 286)`, read the result, and answer in a second
turn. After about three minutes on two cores, most held-out answers are right. Further flags go to `shoal grpo`.
"""

import argparse
import json
import operator
import random
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

CALL = re.compile(r"calc\((\d{1,9}) ?([-+*]) ?(\d{1,9})\)")
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


class Calculator:
    """Each episode gets an instance of its own."""

    def reset(self, answer: str, **row: object) -> None:
        self.answer, self.has_called = answer, False

    def step(self, text: str) -> tuple[str, float, bool]:
        """Returns the reply, a reward, and whether the episode is over."""
        if (call := CALL.search(text)) and not self.has_called:
            self.has_called = True
            result = str(OPERATORS[call[2]](int(call[1]), int(call[3])))
            # Right answers are rare at first. A little credit for the right call leads the way to them.
            return f"Result: {result}", 0.3 if result == self.answer else 0.0, False
        return "", float(re.findall(r"\d+", text.replace(",", ""))[-1:] == [self.answer]), True


HELD_OUT, TRAINED = 32, 200
SETTINGS = "--steps 10 --batch-size 4 --group-size 8 --max-turns 2 --max-new-tokens 14 --lr 2e-5 --schedule linear"
WORKED_EXAMPLE = [
    ("system", "Use the calculator."),
    ("user", "What is 12 plus 34?"),
    ("assistant", "calc(12 + 34)"),
    ("user", "Result: 46"),
    ("assistant", "It is 46."),
]
QUESTIONS = {
    "+": "Ann has {} {things} and finds {} more. How many has she now?",
    "-": "Tom had {} {things} and lost {}. How many are left?",
    "*": "There are {} boxes of {} {things}. How many {things} are there?",
}
THINGS = ["pens", "coins", "nails", "stamps", "beads", "cards"]


def make_row(chance: random.Random) -> dict:
    sign, first, second = chance.choice(list(QUESTIONS)), chance.randint(500, 999), chance.randint(101, 499)
    messages = [*WORKED_EXAMPLE, ("user", QUESTIONS[sign].format(first, second, things=chance.choice(THINGS)))]
    prompt = [{"role": role, "content": content} for role, content in messages]
    return {"prompt": prompt, "answer": str(OPERATORS[sign](first, second))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", type=Path, default=Path("runs/calculator"), help="an earlier run is replaced")
    parser.add_argument("--seed", type=int, default=0)
    arguments, more = parser.parse_known_args()
    train, held_out, out = (arguments.folder / name for name in ("train.jsonl", "held-out.jsonl", "calculator-run"))
    shutil.rmtree(out, ignore_errors=True)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    chance = random.Random(arguments.seed)
    for path, count in ((held_out, HELD_OUT), (train, TRAINED)):
        path.write_text("".join(json.dumps(make_row(chance)) + "\n" for _ in range(count)))

    files = ["--model", arguments.model, "--data", str(train), "--eval-data", str(held_out), "--out", str(out)]
    command = ["shoal", "grpo", *files, "--env", f"{__file__}:Calculator", *SETTINGS.split()]
    command += ["--seed", str(arguments.seed), *more]
    print("$", shlex.join(command), flush=True)
    if code := subprocess.run([sys.executable, "-m", *command]).returncode:
        sys.exit(code)
    first, *_, last = sorted(out.glob("samples/eval-*.jsonl"))
    show("Before training", first)
    show("After training", last)


def show(title: str, path: Path) -> None:
    samples = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    print(f"\n{title}:")
    for sample in samples[:3]:
        turns = [sample["prompt"][-1], *sample["transcript"]]
        print("  " + " -> ".join(repr(turn["content"]) for turn in turns))


if __name__ == "__main__":
    main()
