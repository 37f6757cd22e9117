"""Whether distillation brings SmolLM2-135M-Instruct nearer to SmolLM2-360M-Instruct, on GSM8K's prompts.

A step samples 4 completions of up to 32 tokens for each of 4 training prompts. The held-out KL is measured apart from
Shoal, with transformers: each student completes the first test prompts, and at each of its tokens the reverse KL is
summed over the whole vocabulary.
"""

import json
from functools import partial

from benchmarks.experiment import Comparison, Experiment, Figures, Setup, Side, Target
from benchmarks.processes import run_trial
from benchmarks.sft import MODEL

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
SETTINGS = "--steps=30 --batch-size=4 --group-size=4 --max-new-tokens=32 --lr=3e-5 --schedule=linear"
NAME = "`shoal distill`"


def experiment(setup: Setup) -> Experiment:
    comparisons = [
        Comparison("Held-out KL to the teacher, before (nats a token)", "before", [NAME]),
        Comparison("After", "after", [NAME]),
        Comparison("After, over before", "ratio", [NAME], targets={NAME: Target(1)}),
        Comparison("Steps/min", "rate", [NAME]),
    ]
    return Experiment([Side(NAME, partial(_measure, setup))], comparisons, repeats=1)


def _measure(setup: Setup) -> Figures:
    python, models = setup.shoal_python, [f"--model={MODEL}", f"--teacher={TEACHER}"]
    command = [python, "-m", "shoal", "distill", *models, f"--data={setup.gsm8k / 'train.jsonl'}", "--out=out"]
    with run_trial([*command, *SETTINGS.split()]) as trained:
        seconds = [
            json.loads(line)["seconds"] for line in (trained.directory / "out/metrics.jsonl").read_text().splitlines()
        ]
        students = [MODEL, trained.directory / "out/model"]
        with run_trial(
            [python, "-m", "benchmarks.sides.reverse_kl", setup.gsm8k / "test.jsonl", TEACHER, *students]
        ) as trial:
            before, after = json.loads((trial.directory / "figures.json").read_text())
    return {"before": before, "after": after, "ratio": after / before, "rate": 60 * len(seconds) / sum(seconds)}
