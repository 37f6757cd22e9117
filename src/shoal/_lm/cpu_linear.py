"""Faster linear layers for decoding on a CPU, where a few rows meet a large matrix."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# Outside these, the usual order is as fast.
_ROWS, _MIN_WEIGHTS = range(8, 49), 1 << 16


def streaming_weights(model: nn.Module) -> ExitStack:
    """A context for code that takes no gradients. Only the rounding of float32 sums changes.

    A BLAS rearranges the right side of a product at every call, and for a few rows that costs more than the product
    does. With the weights on the left, they are read once, in the order in which they are stored.
    """
    replaced: list[tuple[Any, str, Any]] = [
        (layer, "forward", partial(_forward, layer)) for layer in model.modules() if _would_gain(layer)
    ]
    # Where LoRA trains some tokens' embeddings, peft would copy the whole matrix at every call to put them in.
    layers: list[Any] = [layer for layer in model.modules() if hasattr(layer, "trainable_tokens_delta")]
    owners = {layer: layer.tied_adapter or layer for layer in layers}
    merged = {owner: owner.get_merged_weights(owner.active_adapters) for owner in set(owners.values())}
    replaced += [(layer, "get_merged_weights", lambda _, weight=merged[owners[layer]]: weight) for layer in layers]
    undo = ExitStack()
    for layer, name, method in replaced:
        vars(layer)[name] = method
        undo.callback(vars(layer).pop, name)
    return undo


def _would_gain(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Linear
        and "forward" not in vars(layer)
        and layer.weight.is_cpu
        and layer.weight.dtype == torch.float32
        and layer.weight.numel() >= _MIN_WEIGHTS
        and not torch.is_autocast_enabled("cpu")
    )


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    weight, bias, rows = layer.weight, layer.bias, inputs.reshape(-1, inputs.shape[-1])
    if len(rows) not in _ROWS:
        return nn.functional.linear(inputs, weight, bias)
    product = torch.mm(weight, rows.T).T.contiguous()
    return (product if bias is None else product.add_(bias)).view(*inputs.shape[:-1], -1)
