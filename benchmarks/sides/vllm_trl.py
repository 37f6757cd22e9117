"""TRL's `GRPOTrainer` with a colocated vLLM, on the first prompts of GSM8K, in order."""

import argparse
import functools
import json
import time
from pathlib import Path

from trl import GRPOConfig, GRPOTrainer
from trl.generation import vllm_generation

from benchmarks.sides.trl_common import SETTINGS, RecordSteps, first_prompts
from benchmarks.sides.variety import variety

_ROWS_AT_A_TIME, _CONTEXT = 2, 512


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--lora", type=int)
    for name in ("steps", "batch-size", "group-size", "max-new-tokens"):
        parser.add_argument(f"--{name}", type=int, required=True)
    arguments = parser.parse_args()

    prompts = first_prompts(arguments.data, arguments.steps * arguments.batch_size)
    config = GRPOConfig(
        **SETTINGS,
        max_steps=arguments.steps,
        num_generations=arguments.group_size,
        max_completion_length=arguments.max_new_tokens,
        per_device_train_batch_size=_ROWS_AT_A_TIME,
        gradient_accumulation_steps=arguments.batch_size * arguments.group_size // _ROWS_AT_A_TIME,
        shuffle_dataset=False,
        beta=0.0,
        learning_rate=1e-5 if arguments.lora else 1e-6,
        use_vllm=True,
        vllm_mode="colocate",
        vllm_max_model_length=_CONTEXT,
        vllm_importance_sampling_correction=False,
    )
    # TRL has no settings for these. They are what Shoal gives its server on a CPU.
    vllm_generation.LLM = functools.partial(vllm_generation.LLM, dtype="float32", enforce_eager=True, block_size=32)
    trainer = GRPOTrainer(
        arguments.model,
        variety,
        config,
        train_dataset=prompts,
        callbacks=[RecordSteps()],
        peft_config=_lora(arguments.lora) if arguments.lora else None,
    )
    send, seconds = trainer.vllm_generation.sync_weights, []

    def timed_send() -> None:
        started = time.perf_counter()
        send()
        seconds.append(time.perf_counter() - started)

    trainer.vllm_generation.sync_weights = timed_send
    trainer.train()
    Path("sending.json").write_text(json.dumps(seconds))


def _lora(rank: int) -> object:
    from peft import LoraConfig

    return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")


if __name__ == "__main__":
    main()
