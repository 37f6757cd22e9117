"""TRL's `GRPOTrainer` on the first prompts of GSM8K, in order."""

import argparse
import json
from itertools import islice
from pathlib import Path

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from benchmarks.sides.trl_sft import RecordSteps
from benchmarks.sides.variety import variety


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True)
    for name in ("steps", "batch-size", "group-size", "max-new-tokens", "micro-batch-size"):
        parser.add_argument(f"--{name}", type=int, required=True)
    arguments = parser.parse_args()

    with arguments.data.open() as lines:
        rows = map(json.loads, islice(lines, arguments.steps * arguments.batch_size))
        prompts = [{"prompt": [{"role": "user", "content": row["question"]}]} for row in rows]
    config = GRPOConfig(
        output_dir="out",
        max_steps=arguments.steps,
        num_generations=arguments.group_size,
        max_completion_length=arguments.max_new_tokens,
        per_device_train_batch_size=arguments.micro_batch_size,
        gradient_accumulation_steps=arguments.batch_size * arguments.group_size // arguments.micro_batch_size,
        shuffle_dataset=False,
        beta=0.0,
        learning_rate=1e-6,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    dataset = Dataset.from_list(prompts)
    GRPOTrainer(arguments.model, variety, config, train_dataset=dataset, callbacks=[RecordSteps()]).train()


if __name__ == "__main__":
    main()
