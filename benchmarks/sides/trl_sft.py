"""TRL's `SFTTrainer` on the first rows of GSM8K, in order."""

import argparse
import json
from itertools import islice
from pathlib import Path

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from benchmarks.sides.trl_common import SETTINGS, RecordSteps


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--micro-batch-size", type=int, required=True)
    parser.add_argument("--padding-free", action="store_true")
    arguments = parser.parse_args()

    with arguments.data.open() as lines:
        rows = [
            {
                "prompt": [{"role": "user", "content": row["question"]}],
                "completion": [{"role": "assistant", "content": row["answer"]}],
            }
            for row in map(json.loads, islice(lines, arguments.steps * arguments.batch_size))
        ]
    config = SFTConfig(
        **SETTINGS,
        max_steps=arguments.steps,
        per_device_train_batch_size=arguments.micro_batch_size,
        gradient_accumulation_steps=arguments.batch_size // arguments.micro_batch_size,
        padding_free=arguments.padding_free,
        max_length=None,
        train_sampling_strategy="sequential",
    )
    SFTTrainer(arguments.model, config, train_dataset=Dataset.from_list(rows), callbacks=[RecordSteps()]).train()


if __name__ == "__main__":
    main()
