"""Fine-tunes SmolLM2-135M-Instruct on two workers, and kills one of them on the way.

The task is to turn a sentence about an order into JSON. Expect none of the held-out answers to be right
before training, and nearly all of them after it.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

STEPS, BATCH_SIZE, KILL_AT_STEP, HELD_OUT = 20, 8, 6, 12
NAMES = ["Ana", "Ben", "Chen", "Dara", "Eli", "Fay", "Gus", "Hana", "Ivan", "Jo", "Kofi", "Lena", "Mia", "Noor"]
ITEMS = ["apples", "books", "chairs", "lamps", "maps", "pens", "plates", "shirts", "stamps", "tickets", "towels"]
COUNTS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8, "nine": 9}
SENTENCES = ["{name} wants {count} {item}.", "Send {count} {item} to {name}.", "I need {count} {item} for {name}."]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", type=Path, default=Path("runs/demo"), help="an earlier demo's run is replaced")
    arguments = parser.parse_args()
    data, out = arguments.folder / "orders.jsonl", arguments.folder / "orders-run"
    shutil.rmtree(out, ignore_errors=True)
    arguments.folder.mkdir(parents=True, exist_ok=True)

    rows = orders(HELD_OUT + STEPS * BATCH_SIZE)
    held_out = rows[:HELD_OUT]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows[HELD_OUT:]))

    show_answers("Before training", arguments.model, held_out)
    flags = f"--device cpu --workers 2 --steps {STEPS} --batch-size {BATCH_SIZE} --lora 16 --lr 1e-3"
    train_through_a_kill(
        ["sft", "--model", arguments.model, "--data", str(data), "--out", str(out), *flags.split()], out
    )
    show_answers("After training", str(out / "model"), held_out)


def orders(count: int) -> list[dict[str, str]]:
    chance = random.Random(0)
    return [
        {
            "prompt": chance.choice(SENTENCES).format(name=name, count=word, item=item),
            "completion": json.dumps({"name": name, "item": item, "count": COUNTS[word]}),
        }
        for name, item, word in chance.sample(list(itertools.product(NAMES, ITEMS, COUNTS)), count)
    ]


def train_through_a_kill(arguments: list[str], out: Path) -> None:
    print("\n$ shoal", *arguments, flush=True)
    with subprocess.Popen([sys.executable, "-m", "shoal", *arguments]) as run:
        while run.poll() is None and (status := read_status(out))["step"] < KILL_AT_STEP:
            time.sleep(0.1)
        if run.poll() is None:
            victim, killed_at = status["workers"][0], time.time()
            print(f"\n$ kill -9 {victim['pid']}    # rank 0, in the middle of step {status['step'] + 1}\n", flush=True)
            os.kill(victim["pid"], signal.SIGKILL)
    if run.returncode:
        sys.exit(run.returncode)
    events = map(json.loads, (out / "events.jsonl").read_text().splitlines())
    back = next(event for event in events if event["event"] == "regrouped" and event["time"] > killed_at)
    print(f"\nA new worker joined {back['time'] - killed_at:.1f} s after the kill. {back['message']}")


def read_status(out: Path) -> dict:
    path = out / "status.json"
    return json.loads(path.read_text()) if path.exists() else {"step": 0}


@torch.no_grad()
def show_answers(title: str, name: str, rows: list[dict[str, str]]) -> None:
    print(f"\n{title}:", flush=True)
    disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=24, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    answers = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    for row, answer in zip(rows[:3], answers, strict=False):
        print(f"  {row['prompt']}\n    -> {' '.join(answer.split())}")
    right = sum(answer == row["completion"] for row, answer in zip(rows, answers, strict=True))
    print(f"  {right} of {len(rows)} held-out answers are exactly right.")


if __name__ == "__main__":
    main()
