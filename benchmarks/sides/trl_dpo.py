"""TRL's `DPOTrainer` on a file of pairs, in order."""

import argparse
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from trl import DPOConfig, DPOTrainer

from benchmarks.sides.trl_common import SETTINGS, RecordSteps


class TimedTrainer(DPOTrainer):
    reference_s = 0.0

    def _precompute_ref_logps(self, *arguments: Any, **options: Any) -> Any:
        started = time.perf_counter()
        dataset = super()._precompute_ref_logps(*arguments, **options)
        self.reference_s += time.perf_counter() - started
        return dataset


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--micro-batch-size", type=int, required=True)
    parser.add_argument("--precompute", action="store_true")
    arguments = parser.parse_args()

    config = DPOConfig(
        **SETTINGS,
        num_train_epochs=1,
        per_device_train_batch_size=arguments.micro_batch_size,
        gradient_accumulation_steps=arguments.batch_size // arguments.micro_batch_size,
        precompute_ref_log_probs=arguments.precompute,
        max_length=None,
        train_sampling_strategy="sequential",
    )
    pairs = Dataset.from_json(arguments.data, cache_dir="cache")
    trainer = TimedTrainer(arguments.model, args=config, train_dataset=pairs, callbacks=[RecordSteps()])
    trainer.train()
    assert (trainer.reference_s > 0) == arguments.precompute
    Path("reference_s").write_text(str(trainer.reference_s))


if __name__ == "__main__":
    main()
