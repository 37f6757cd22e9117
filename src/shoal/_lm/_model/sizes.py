"""Counts a model's weights from its config alone, so that none has to be downloaded."""

import collections
from pathlib import Path
from typing import Any, NamedTuple

from shoal._lm._model.architecture import empty_model, text_parameters
from shoal._lm._model.loading import quantizable_layers
from shoal._lm._model.lora import plan_lora
from shoal._lm._model.stored_form import layer_of
from shoal._lm.source import read_config
from shoal._lm.trained_weights import Scope


class ModelSize(NamedTuple):
    """The first seven are numbers of weights."""

    total: int
    text: int  # Those that full fine-tuning trains.
    quantizable: int
    adapters: int  # LoRA's, at rank 1.
    whole: int  # Those that LoRA trains themselves.
    gathered: int  # Those that a sharded worker holds whole at one time: the largest layer, and all outside the layers.
    active: int  # Those in the matrices of its text layers that one token is multiplied by.
    trains_head: bool  # Whether the head is among `whole`.
    layers: int
    width: int
    mlp_width: int  # Of all the experts that one token passes through.
    query_width: int  # Of all the heads of attention together.
    vocabulary: int


def measure_model(folder: Path, scope: Scope, lora_dropout: float = 0.0) -> ModelSize:
    """Raises `ConfigError` if LoRA could not train what the scope names."""
    model = empty_model(config := read_config(folder))
    model.tie_weights()
    plan, text = plan_lora(model, scope, lora_dropout), config.get_text_config()
    adapted = [*(model.get_submodule(name).weight for name in plan.layers), *map(model.get_parameter, plan.experts)]
    by_layer = collections.Counter[str]()
    for name, parameter in model.named_parameters():
        by_layer["" if layer_of(name) == name else layer_of(name)] += parameter.numel()
    outside, head = by_layer.pop("", 0), model.get_output_embeddings().weight
    of_text = text_parameters(model)
    width = _number(text, "hidden_size") or head.shape[1]
    routed = _number(text, "num_experts_per_tok") * _number(text, "moe_intermediate_size", "intermediate_size")
    return ModelSize(
        total=sum(one.numel() for one in model.parameters()),
        text=sum(one.numel() for one in of_text),
        quantizable=sum(model.get_submodule(name).weight.numel() for name in quantizable_layers(model, scope)),
        adapters=sum(one.shape[:-2].numel() * sum(one.shape[-2:]) for one in adapted),
        whole=sum(one.numel() for one in plan.whole),
        gathered=outside + max(by_layer.values(), default=0),
        active=sum(
            one[0].numel() * (_number(text, "num_experts_per_tok") or len(one)) if one.ndim == 3 else one.numel()
            for name, one in model.named_parameters()
            if one.ndim > 1 and one in of_text and layer_of(name) != name
        ),
        trains_head=head in plan.whole,
        layers=_number(text, "num_hidden_layers") or len(by_layer),
        width=width,
        mlp_width=routed or _number(text, "intermediate_size") or 4 * width,
        query_width=_number(text, "num_attention_heads") * _number(text, "head_dim") or width,
        vocabulary=len(head),
    )


def _number(config: Any, *names: str) -> int:
    """The first of these settings that the config has as one number, or 0."""
    return next((value for name in names if isinstance(value := getattr(config, name, None), int) and value), 0)
