"""Loads a causal language model for training."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.utils import logging as transformers_logging

from shoal._lm._model.architecture import empty_model, model_class, text_parameters
from shoal._lm._model.lora import add_lora, linear_layers, plan_lora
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
    lora_dropout: float = 0.0,
    quantize: bool = False,
    activation_checkpointing: bool = False,
    seed: int = 0,
    scope: Scope = DEFAULT_SCOPE,
) -> nn.Module:
    """Loads a model by its Hugging Face name or folder, in training mode.

    Trainable weights are always float32: `dtype` decides only how a frozen LoRA base is stored.
    `lora_alpha` defaults to twice the rank. New weights depend on `seed` alone.
    """
    stored = getattr(torch, dtype) if lora_rank else torch.float32
    model = read_model(name, stored, scope, quantize_on=device if quantize else None)
    adapted: nn.Module = adapt_model(model, lora_rank, lora_alpha, activation_checkpointing, seed, scope, lora_dropout)
    return adapted.to(device).train()


def read_model(
    name: str, dtype: torch.dtype, scope: Scope = DEFAULT_SCOPE, *, quantize_on: torch.device | None = None
) -> Any:
    """The model in the class that it was saved from. All but its text part is frozen.

    With `quantize_on`, it is put on that device, and its linear layers are quantized to NF4 as they are read.
    """
    nf4 = {} if quantize_on is None else _nf4_arguments(name, dtype, scope) | {"device_map": {"": quantize_on}}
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
            **nf4,
        )
    for module in model.modules() if nf4 else ():
        # In evaluation mode, bitsandbytes would repack the weights for a CPU's kernel that has no backward pass.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    not_text = set() if is_first else set(model.parameters()) - text_parameters(model)
    for parameter in not_text:
        parameter.requires_grad_(False)
    if is_first and balancing_coefficient(model.config):
        model.config.output_router_logits = model.config.get_text_config().output_router_logits = False
    # A tower that the files lack is neither run nor exported.
    unused = {key for key, parameter in model.named_parameters() if parameter in not_text}
    _check_complete(name, loading | {"missing_keys": set(loading["missing_keys"]) - unused})
    return model


def adapt_model(
    model: Any,
    lora_rank: int,
    lora_alpha: float | None,
    activation_checkpointing: bool,
    seed: int,
    scope: Scope,
    lora_dropout: float = 0.0,
) -> Any:
    if activation_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise ConfigError(f"{type(model).__name__} has no activation checkpointing. Turn it off.")
        model.activation_checkpointing_enable({"use_reentrant": False})
    if not lora_rank:
        return model
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return add_lora(model, lora_rank, 2 * lora_rank if lora_alpha is None else lora_alpha, scope, lora_dropout)


def without_dropout(model: nn.Module) -> None:
    """Evaluation mode, but for the layers that checkpoint their activations only in training mode."""
    for module in model.eval().modules():
        if getattr(module, "gradient_checkpointing", False):
            module.training = True
            vars(module).update({k: 0.0 for k, v in vars(module).items() if "drop" in k and isinstance(v, float)})


def quantizable_layers(model: Any, scope: Scope) -> list[str]:
    """The embeddings, the head, routers, stacked experts and what is trained whole stay as they are."""
    whole = plan_lora(model, scope).whole
    return [name for name in linear_layers(model) if model.get_submodule(name).weight not in whole]


def _nf4_arguments(name: str, dtype: torch.dtype, scope: Scope) -> dict[str, Any]:
    from transformers import BitsAndBytesConfig

    model = empty_model(read_config(name))
    quantized = set(quantizable_layers(model, scope))
    others = [key for key, one in model.named_modules() if hasattr(one, "weight") and key not in quantized]
    settings = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[f"{re.escape(key)}$" for key in others],  # Each is matched as a pattern.
    )
    return {"quantization_config": settings}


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
