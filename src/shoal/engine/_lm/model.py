"""Loads a causal language model for training, and exports it for plain transformers."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging as transformers_logging

from shoal.errors import ConfigError

Precision = Literal["float32", "bfloat16"]


def load_model(
    name: str,
    *,
    device: torch.device,
    dtype: Precision,
    lora_rank: int = 0,
    lora_alpha: float | None = None,
    activation_checkpointing: bool = False,
    seed: int = 0,
) -> nn.Module:
    """Loads a model by its Hugging Face name or folder, in training mode.

    Trainable weights are always float32: `dtype` decides only how a frozen LoRA base is stored.
    `lora_alpha` defaults to twice the rank. New weights depend on `seed` alone.
    """
    model = read_model(name, getattr(torch, dtype) if lora_rank else torch.float32)
    model = adapt_model(model, lora_rank, lora_alpha, activation_checkpointing, seed)
    loaded: nn.Module = model.to(device).train()
    return loaded


def read_model(name: str, dtype: torch.dtype) -> Any:
    with torch.random.fork_rng(devices=[]), no_progress_bars():
        model, loading = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=dtype,
            trust_remote_code=False,
            # Hub kernels are downloaded code too, and a worker that failed to get one would round otherwise.
            use_kernels=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are listed, and refused below by name
        )
    _check_complete(name, loading)
    return model


def adapt_model(model: Any, lora_rank: int, lora_alpha: float | None, activation_checkpointing: bool, seed: int) -> Any:
    if activation_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise ConfigError(f"{type(model).__name__} has no activation checkpointing. Turn it off.")
        model.activation_checkpointing_enable({"use_reentrant": False})
    if not lora_rank:
        return model
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return _add_lora(model, lora_rank, 2 * lora_rank if lora_alpha is None else lora_alpha)


def without_dropout(model: nn.Module) -> None:
    """Evaluation mode, but for the layers that checkpoint their activations only in training mode."""
    for module in model.eval().modules():
        if getattr(module, "gradient_checkpointing", False):
            module.training = True
            vars(module).update({k: 0.0 for k, v in vars(module).items() if "drop" in k and isinstance(v, float)})


def export_model(model: nn.Module, directory: Path, stop_ids: Sequence[int], *, base_name: str | None = None) -> None:
    """Writes a folder for `from_pretrained`, whose generation also stops at `stop_ids`.

    A LoRA adapter is saved in `adapter/` and then merged in float32, after which `model` can no longer be
    trained. It names its base as `base_name`, for a model that was loaded from a cache's folder. The tokenizer is
    the caller's to save.
    """
    exported: Any = model
    with no_progress_bars():
        if not isinstance(model, PreTrainedModel):
            save_adapter(exported, directory, base_name)
            # bfloat16 would round away most of the update, and a GPU may have no room for float32.
            exported = exported.cpu().float().merge_and_unload()
        generation, exported.generation_config = exported.generation_config, GenerationConfig()
        exported.save_pretrained(directory)
    exported.generation_config = generation
    save_generation_config(generation, directory, stop_ids)


def save_adapter(model: Any, directory: Path, base_name: str | None) -> None:
    if base_name is not None:
        model.active_peft_config.base_model_name_or_path = base_name
        model.config.name_or_path = unwrap(model).name_or_path = base_name
    # Left to decide for itself, peft would ask the Hub whether the vocabulary has changed.
    model.save_pretrained(directory / "adapter", save_embedding_layers=False)


def save_generation_config(generation: Any, directory: Path, stop_ids: Sequence[int]) -> None:
    """Transformers loads defaults that it refuses to save, such as a temperature without sampling.

    They are the model's own, so they are written as they came.
    """
    declared = generation.eos_token_id
    declared = [declared] if isinstance(declared, int) else declared or []
    generation.eos_token_id = list(dict.fromkeys([*declared, *map(int, stop_ids)])) or None
    generation.to_json_file(directory / "generation_config.json")


def unwrap(model: nn.Module) -> Any:
    """The transformers model, without peft's wrapper."""
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))


def _check_complete(name: str, loading: dict[str, Any]) -> None:
    """Transformers fills in what it could not load with random numbers."""
    if mismatched := loading["mismatched_keys"]:
        shapes = (f"{key} is {list(found)} and should be {list(wanted)}" for key, found, wanted in mismatched)
        raise ConfigError(
            f"The weights in {name} do not fit its config.json: {_some(shapes)}. Use the config they were saved with."
        )
    if missing := loading["missing_keys"]:
        unused = f" It has unused ones: {_some(loading['unexpected_keys'])}." if loading["unexpected_keys"] else ""
        raise ConfigError(
            f"The model in {name} lacks weights, which would start at random: {_some(missing)}.{unused} "
            "Save the whole causal language model with `save_pretrained`, without a wrapper such as torch.compile."
        )


def _some(items: Iterable[str], limit: int = 3) -> str:
    ordered = sorted(items)
    return ", ".join(ordered[:limit]) + (f" and {len(ordered) - limit} more" if len(ordered) > limit else "")


def _add_lora(model: Any, rank: int, alpha: float) -> Any:
    # Full fine-tuning need not pay for this import.
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules="all-linear",
        exclude_modules=list(_unadaptable(model)) or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
    )
    return get_peft_model(model, config, autocast_adapter_dtype=True)


def _unadaptable(model: nn.Module) -> Iterator[str]:
    """Names the linear layers that an adapter would break, or that would bypass it."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and type(module).__name__.endswith(("Router", "GroupedLinear")):
            yield name  # Its output is not the plain product.
        elif hasattr(module, "conv1d") and hasattr(module, "D"):
            # A state-space mixer hands these weights straight to its kernel.
            yield from (f"{name}.{child}" for child in ("dt_proj", "out_proj"))


@contextmanager
def no_progress_bars() -> Iterator[None]:
    enabled = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if enabled:
            transformers_logging.enable_progress_bar()
