"""Keeps the results of cheap element-wise operations out of activation memory.

Autograd saves the inputs of a product or an activation, and the next operation then saves its result too.
In a gated MLP and an RMS norm such results are nearly half of all that is saved. Computing them again from
their saved inputs gives the same bits, for a small fraction of what activation checkpointing costs.
"""

# ruff: noqa: SLF001

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# By the name of the autograd node. Each of these saves all its inputs if all of them need gradients.
_FORMULAS: dict[str, Callable[[Any], Tensor]] = {
    "MulBackward0": lambda node: node._saved_self * node._saved_other,
    "SiluBackward0": lambda node: functional.silu(node._saved_self),
    "GeluBackward0": lambda node: functional.gelu(node._saved_self, approximate=node._saved_approximate),
}


def recompute_elementwise() -> AbstractContextManager[None]:
    """A context for a forward pass."""
    return torch.autograd.graph.saved_tensors_hooks(_save, lambda restore: restore())


def _save(tensor: Tensor) -> Callable[[], Tensor]:
    # A linear layer saves a flattened view of its input.
    source = tensor if tensor._base is None else tensor._base
    node = source.grad_fn
    if (
        node is not None
        and (formula := _FORMULAS.get(node.name())) is not None
        and all(parent is not None for parent, _ in node.next_functions)
        and tensor.requires_grad
        and tensor.dtype == source.dtype
        and source._version == 0
        and source.is_contiguous()
    ):
        # The node's saved inputs are still there when this is called: its own backward runs later.
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: formula(node).contiguous().as_strided(*view)
    # An operation's own output would otherwise form a cycle with its node.
    detached = tensor.detach()
    return lambda: detached
