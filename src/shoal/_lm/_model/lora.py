"""Where LoRA's adapters go. docs/models.md says the same in a table."""

import collections
import re
import sys
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple
from unittest import mock

from torch import nn
from transformers.pytorch_utils import Conv1D

from shoal._base import join_first
from shoal._lm._model.architecture import text_decoder, text_parameters
from shoal._lm.trained_weights import FIRST_SCOPE, Scope
from shoal.errors import ConfigError


class LoraPlan(NamedTuple):
    """What LoRA trains in one model."""

    layers: list[str]  # The linear layers that get an adapter.
    experts: list[str]  # The parameters of stacked experts that get one.
    whole: set[nn.Parameter]  # The parameters that are trained themselves.


def plan_lora(model: Any, scope: Scope, dropout: float = 0.0) -> LoraPlan:
    """Raises if a name in the scope fits nothing. The model may be on the meta device."""
    text = text_parameters(model)
    modules = {name: one for name, one in model.named_modules() if name and not text.isdisjoint(one.parameters())}
    named = _matching(scope.modules, modules, "--train-module", "")
    whole = {parameter for name in named for parameter in modules[name].parameters()} & text
    layers = [name for name in linear_layers(model) if model.get_submodule(name).weight not in whole]
    experts = [name for name in _fused_experts(model) if model.get_parameter(name) in text - whole]
    if scope.targets:
        hint = " To train any other module, such as the embeddings or the head, give --train-module."
        chosen = _matching(scope.targets, [*layers, *experts], "--lora-target", hint)
        layers, experts = ([name for name in names if name in chosen] for names in (layers, experts))
    if not (layers or experts):
        raise ConfigError("--train-module leaves no layer for an adapter. Name fewer modules, or leave --lora out.")
    if dropout and experts:
        raise ConfigError(
            "peft has no dropout for the adapters of stacked experts. Leave --lora-dropout out, or name other layers "
            "with --lora-target."
        )
    return LoraPlan(layers, experts, whole)


def add_lora(model: Any, rank: int, alpha: float, scope: Scope, dropout: float) -> Any:
    """Adapts the text part, and freezes all of the model but the modules that the scope names."""
    # Full fine-tuning need not pay for this import.
    from peft import LoraConfig, get_peft_model

    targets: dict[str, Any]
    whole: set[nn.Parameter] = set()
    if scope.rules == FIRST_SCOPE.rules:
        routers = (name for name, one in model.named_modules() if _is_linear(one, "Router"))
        targets = {"target_modules": "all-linear", "exclude_modules": [*routers, *_unadaptable(model)] or None}
    else:
        layers, experts, whole = plan_lora(model, scope, dropout)
        targets = {
            "target_modules": layers,
            "target_parameters": experts or None,
            "trainable_token_indices": _token_layers(model, list(scope.tokens), whole),
        }
    trains_rows = bool(scope.tokens) and model.get_output_embeddings().weight not in whole
    transposed = any(isinstance(module, Conv1D) for module in model.modules())
    config = LoraConfig(
        r=rank, lora_alpha=alpha, lora_dropout=dropout, fan_in_fan_out=transposed, task_type="CAUSAL_LM", **targets
    )
    # peft would import bitsandbytes wherever it is installed, which costs each worker seconds. A quantized model has
    # imported it already.
    is_imported = bool(sys.modules.get("bitsandbytes"))
    checks: dict[str, Any] = dict.fromkeys(["is_bnb_available", "is_bnb_4bit_available"], lambda: is_imported)
    with mock.patch.multiple("peft.tuners.lora.model", create=True, **checks):
        adapted = get_peft_model(model, config, autocast_adapter_dtype=True)
    for parameter in whole:
        parameter.data = parameter.data.float()
        parameter.requires_grad_(True)
    if trains_rows and type(model.get_output_embeddings()) is nn.Linear:  # peft has missed a tie
        raise _no_token_rows(model)
    if scope.rules != FIRST_SCOPE.rules and (targets["target_parameters"] or text_decoder(model) is not model):
        # peft has shortened the names. On loading, it would take a bare "up_proj" for the experts', at twice the rank.
        # And a bare name would also fit a family's text-only class, which then gets none of the adapter's weights.
        adapted.active_peft_config.target_modules = set(targets["target_modules"])
    return adapted


def is_adapter(name: str) -> bool:
    """Whether the parameter of this name is one that peft has added."""
    return ".lora_" in name or ".trainable_tokens_" in name


def _matching(wanted: Collection[str], names: Collection[str], flag: str, hint: str) -> set[str]:
    """As in peft, a name stands for every module whose path ends with it."""
    found = set[str]()
    for one in wanted:
        if not (matches := {name for name in names if f".{name}".endswith(f".{one}")}):
            choices = sorted({last for name in names if not (last := name.rpartition(".")[2]).isdigit()})
            raise ConfigError(f"{flag} {one} matches nothing in this model. Use {join_first(40, choices)}.{hint}")
        found |= matches
    return found


def linear_layers(model: Any) -> Iterator[str]:
    """Those that can take an adapter, and so can be quantized too."""
    text = text_parameters(model)
    skipped = tuple(f"{name}." for name in (*_routers(model), *_unadaptable(model)))
    # Several adapters on one weight could not be merged into it.
    uses = collections.Counter(one for module in model.modules() for one in module.parameters(recurse=False))
    head = model.get_output_embeddings()
    for name, module in model.named_modules():
        if (
            isinstance(module, nn.Linear | Conv1D)
            and module is not head
            and module.weight in text
            and uses[module.weight] == 1
            and not f"{name}.".startswith(skipped)
        ):
            yield name


def _fused_experts(model: nn.Module) -> Iterator[str]:
    """Most families stack the matrices of a layer's experts in a few parameters, and have no linear layers for them."""
    for prefix, module in model.named_modules():
        if "Expert" in type(module).__name__:
            for name, parameter in module.named_parameters(prefix, recurse=False):
                if parameter.ndim == 3 and "bias" not in name:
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


def _token_layers(model: Any, tokens: list[int], whole: set[nn.Parameter]) -> dict[str, list[int]] | None:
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
    if not (names := tuple(name for name, one in modules.items() if one in layers and one.weight not in whole)):
        return None
    if sum(name.endswith(names) for name in modules) > len(names):  # peft would take others for them too
        raise _no_token_rows(model)
    return dict.fromkeys(names, tokens)


def _no_token_rows(model: Any) -> ConfigError:
    return ConfigError(
        f"LoRA must train the embeddings of some tokens, which peft cannot do in a {model.config.model_type} model. "
        "Train every weight instead."
    )
