"""Loads a causal language model for training."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.utils import logging as transformers_logging

from shoal._lm._model.architecture import model_class, text_parameters
from shoal._lm._model.lora import add_lora
from shoal._lm.source import balancing_coefficient, read_config
from shoal._lm.trained_weights import DEFAULT_SCOPE, FIRST_SCOPE, Scope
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
    scope: Scope = DEFAULT_SCOPE,
) -> nn.Module:
    """Loads a model by its Hugging Face name or folder, in training mode.

    Trainable weights are always float32: `dtype` decides only how a frozen LoRA base is stored.
    `lora_alpha` defaults to twice the rank. New weights depend on `seed` alone.
    """
    model = read_model(name, getattr(torch, dtype) if lora_rank else torch.float32, scope)
    adapted: nn.Module = adapt_model(model, lora_rank, lora_alpha, activation_checkpointing, seed, scope)
    return adapted.to(device).train()


def read_model(name: str, dtype: torch.dtype, scope: Scope = DEFAULT_SCOPE) -> Any:
    """The model in the class that it was saved from. All but its text part is frozen."""
    is_first = scope.rules == FIRST_SCOPE.rules
    kind = AutoModelForCausalLM if is_first else model_class(read_config(name))
    with torch.random.fork_rng(devices=[]), no_progress_bars():
        model, loading = kind.from_pretrained(
            name,
            dtype=dtype,
            trust_remote_code=False,
            # Hub kernels are downloaded code too, and a worker that failed to get one would round otherwise.
            use_kernels=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are listed, and refused below by name
        )
    if not is_first:
        for parameter in set(model.parameters()) - text_parameters(model):
            parameter.requires_grad_(False)
    elif balancing_coefficient(model.config):
        model.config.output_router_logits = model.config.get_text_config().output_router_logits = False
    # A tower that the files lack is neither run nor exported.
    unused = {key for key, parameter in model.named_parameters() if not parameter.requires_grad}
    _check_complete(name, loading | {"missing_keys": set(loading["missing_keys"]) - unused})
    return model


def adapt_model(
    model: Any, lora_rank: int, lora_alpha: float | None, activation_checkpointing: bool, seed: int, scope: Scope
) -> Any:
    if activation_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise ConfigError(f"{type(model).__name__} has no activation checkpointing. Turn it off.")
        model.activation_checkpointing_enable({"use_reentrant": False})
    if not lora_rank:
        return model
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return add_lora(model, lora_rank, 2 * lora_rank if lora_alpha is None else lora_alpha, scope)


def without_dropout(model: nn.Module) -> None:
    """Evaluation mode, but for the layers that checkpoint their activations only in training mode."""
    for module in model.eval().modules():
        if getattr(module, "gradient_checkpointing", False):
            module.training = True
            vars(module).update({k: 0.0 for k, v in vars(module).items() if "drop" in k and isinstance(v, float)})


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


@contextmanager
def no_progress_bars() -> Iterator[None]:
    enabled = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if enabled:
            transformers_logging.enable_progress_bar()
