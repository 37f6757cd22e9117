"""TRL's `GRPOTrainer` on the first prompts of GSM8K, in order."""

import argparse
from pathlib import Path

from trl import GRPOConfig, GRPOTrainer

from benchmarks.sides.trl_common import SETTINGS, RecordSteps, first_prompts
from benchmarks.sides.variety import variety


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True)
    for name in ("steps", "batch-size", "group-size", "max-new-tokens", "micro-batch-size"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--cache")
    arguments = parser.parse_args()

    prompts = first_prompts(arguments.data, arguments.steps * arguments.batch_size)
    config = GRPOConfig(
        **SETTINGS,
        max_steps=arguments.steps,
        num_generations=arguments.group_size,
        max_completion_length=arguments.max_new_tokens,
        per_device_train_batch_size=arguments.micro_batch_size,
        gradient_accumulation_steps=arguments.batch_size * arguments.group_size // arguments.micro_batch_size,
        shuffle_dataset=False,
        cache_implementation=arguments.cache,
        beta=0.0,
        learning_rate=1e-6,
    )
    GRPOTrainer(arguments.model, variety, config, train_dataset=prompts, callbacks=[RecordSteps()]).train()


if __name__ == "__main__":
    main()
