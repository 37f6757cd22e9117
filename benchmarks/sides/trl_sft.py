"""TRL's `SFTTrainer` on the first rows of GSM8K, in order."""

import argparse
import json
from itertools import islice
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback, TrainerState
from trl import SFTConfig, SFTTrainer

from benchmarks.journal import Journal


class RecordSteps(TrainerCallback):
    def on_step_end(self, args: SFTConfig, state: TrainerState, control: Any, **_: Any) -> None:
        Journal(Path.cwd()).step_done(state.global_step - 1)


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
        output_dir="out",
        max_steps=arguments.steps,
        per_device_train_batch_size=arguments.micro_batch_size,
        gradient_accumulation_steps=arguments.batch_size // arguments.micro_batch_size,
        padding_free=arguments.padding_free,
        max_length=None,
        train_sampling_strategy="sequential",
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    SFTTrainer(arguments.model, config, train_dataset=Dataset.from_list(rows), callbacks=[RecordSteps()]).train()


if __name__ == "__main__":
    main()
