"""Steers torch's attention to a kernel that suits the card and the dtype.

Left alone, torch makes two bad choices on a GPU. On an H100 it prefers cuDNN, which builds a plan for each new shape,
and nearly every row and every sampled token has a new one. And where flash attention does not apply, it falls to its
math kernel for grouped queries, and for bfloat16 on a card that lacks it. That kernel keeps every score of every
head for the backward pass, so its memory grows with the square of a row's length.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from shoal._base import has_bfloat16


def has_flash_kernel(query: Tensor, value: Tensor) -> bool:
    width = query.shape[-1]
    return (
        query.is_cuda
        and (query.dtype == torch.bfloat16 or torch.is_autocast_enabled("cuda"))
        and torch.backends.cuda.is_flash_attention_available()
        and has_bfloat16(query.device)
        # Wider heads have no backward kernel on some cards.
        and width == value.shape[-1] <= 192
        and width % 8 == 0
        and not torch.are_deterministic_algorithms_enabled()
    )


def compute_dtype(tensor: Tensor) -> torch.dtype:
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def sdpa_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, *args: Any, **options: Any
) -> Any:
    """Transformers' `sdpa_attention_forward`, on the flash kernel or else the memory-efficient one."""
    with _without_cudnn():
        # The scores of a single query are small, and a copy of the keys for each new token would not be.
        if query.shape[2] == 1:
            return sdpa_attention_forward(module, query, key, value, attention_mask, *args, **options)
        is_efficient = _needs_efficient_kernel(query, value)
        if is_efficient and (groups := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
            module = SimpleNamespace(is_causal=getattr(module, "is_causal", True))  # a layer with no groups
        emulates_bfloat16 = not has_bfloat16(query.device) if is_efficient else query.is_cpu and not _has_amx()
        if compute_dtype(query) != torch.bfloat16 or not emulates_bfloat16:
            return sdpa_attention_forward(module, query, key, value, attention_mask, *args, **options)
        with torch.autocast(query.device.type, enabled=False):
            inputs = map(_widened, (query, key, value, attention_mask, *args))
            output, _ = sdpa_attention_forward(module, *inputs, **{k: _widened(v) for k, v in options.items()})
        return output.bfloat16(), None


def _needs_efficient_kernel(query: Tensor, value: Tensor) -> bool:
    """A CPU's flash kernel takes every dtype, and grouped queries."""
    return query.is_cuda and not has_flash_kernel(query, value)


def _has_amx() -> bool:
    """Without it, a CPU's attention in bfloat16 is left to MKL, which can take five times as long as in float32."""
    return bool(torch.cpu._is_amx_tile_supported())  # noqa: SLF001


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value


@contextmanager
def _without_cudnn() -> Iterator[None]:
    # Around each call and not around the forward pass, since activation checkpointing calls again in the backward one.
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)
