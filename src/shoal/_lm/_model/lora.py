"""Where LoRA's adapters go. docs/models.md says the same in a table."""

import collections
import re
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from shoal._lm._model.architecture import text_decoder
from shoal._lm.trained_weights import FIRST_SCOPE, Scope
from shoal.errors import ConfigError


def add_lora(model: Any, rank: int, alpha: float, scope: Scope) -> Any:
    """Adapts the weights that are not frozen yet, and then freezes them."""
    # Full fine-tuning need not pay for this import.
    from peft import LoraConfig, get_peft_model

    targets: dict[str, Any]
    if scope.rules == FIRST_SCOPE.rules:
        routers = (name for name, one in model.named_modules() if _is_linear(one, "Router"))
        targets = {"target_modules": "all-linear", "exclude_modules": [*routers, *_unadaptable(model)] or None}
    else:
        targets = {
            "target_modules": list(_linear_layers(model)),
            "target_parameters": list(_fused_experts(model)) or None,
            "trainable_token_indices": _token_layers(model, list(scope.tokens)),
        }
    transposed = any(isinstance(module, Conv1D) for module in model.modules())
    config = LoraConfig(r=rank, lora_alpha=alpha, fan_in_fan_out=transposed, task_type="CAUSAL_LM", **targets)
    adapted = get_peft_model(model, config, autocast_adapter_dtype=True)
    if scope.tokens and type(model.get_output_embeddings()) is nn.Linear:  # peft has missed a tie
        raise _no_token_rows(model)
    if scope.rules != FIRST_SCOPE.rules and (targets["target_parameters"] or text_decoder(model) is not model):
        # peft has shortened the names. On loading, it would take a bare "up_proj" for the experts', at twice the rank.
        # And a bare name would also fit a family's text-only class, which then gets none of the adapter's weights.
        adapted.active_peft_config.target_modules = set(targets["target_modules"])
    return adapted


def _linear_layers(model: Any) -> Iterator[str]:
    skipped = tuple(f"{name}." for name in (*_routers(model), *_unadaptable(model)))
    # Several adapters on one weight could not be merged into it.
    uses = collections.Counter(one for module in model.modules() for one in module.parameters(recurse=False))
    head = model.get_output_embeddings()
    for name, module in model.named_modules():
        if (
            isinstance(module, nn.Linear | Conv1D)
            and module is not head
            and module.weight.requires_grad
            and uses[module.weight] == 1
            and not f"{name}.".startswith(skipped)
        ):
            yield name


def _fused_experts(model: nn.Module) -> Iterator[str]:
    """Most families stack the matrices of a layer's experts in a few parameters, and have no linear layers for them."""
    for prefix, module in model.named_modules():
        if "Expert" in type(module).__name__:
            for name, parameter in module.named_parameters(prefix, recurse=False):
                if parameter.requires_grad and parameter.ndim == 3 and "bias" not in name:
                    yield name


def _routers(model: nn.Module) -> Iterator[str]:
    for prefix, block in model.named_modules():
        children = dict(block.named_children())
        has_experts = any("expert" in name for name in children)
        for name, child in children.items():
            is_named_so = re.search(r"router|gating$", f"{name} {type(child).__name__}".lower())
            if is_named_so or (has_experts and name.endswith("gate")):
                yield f"{prefix}.{name}"


def _unadaptable(model: nn.Module) -> Iterator[str]:
    """Names the linear layers that an adapter would break, or that would bypass it."""
    for name, module in model.named_modules():
        if _is_linear(module, "GroupedLinear"):
            yield name  # Its output is not the plain product.
        elif hasattr(module, "conv1d") and hasattr(module, "D"):
            # A state-space mixer hands these weights straight to its kernel.
            yield from (f"{name}.{child}" for child in ("dt_proj", "out_proj"))


def _is_linear(module: nn.Module, kind: str) -> bool:
    return isinstance(module, nn.Linear) and type(module).__name__.endswith(kind)


def _token_layers(model: Any, tokens: list[int]) -> dict[str, list[int]] | None:
    """The tokens' rows are trained in the head and in the embeddings. Where those are tied, peft keeps them so."""
    if not tokens:
        return None
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if max(tokens) >= len(head.weight):
        raise ConfigError(f"lora_tokens has the id {max(tokens)}, and the model's are 0 to {len(head.weight) - 1}.")
    if embeddings.weight is head.weight:
        layers = [embeddings]
    elif type(embeddings) is nn.Embedding and not getattr(model.config, "tie_word_embeddings", False):
        layers = [embeddings, head]
    else:
        layers = [head]  # peft would skip what these embeddings compute, or tie them as the config wrongly says.
    modules = dict(model.named_modules())
    names = tuple(name for name, module in modules.items() if module in layers)
    if sum(name.endswith(names) for name in modules) > len(names):  # peft would take others for them too
        raise _no_token_rows(model)
    return dict.fromkeys(names, tokens)


def _no_token_rows(model: Any) -> ConfigError:
    return ConfigError(
        f"LoRA must train the embeddings of some tokens, which peft cannot do in a {model.config.model_type} model. "
        "Train every weight instead."
    )
