"""Attention that keeps packed rows apart, as a backend for transformers' attention interface.

Plain causal attention has kernels that take the whole pack. Otherwise each row goes through the model's own attention
function with the model's own mask, so windows, chunks, soft-capping and sinks need no code here. A call that passes no
`row_layout` behaves as it did before.
"""

import sys
from collections.abc import Callable
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, eager_mask, sdpa_mask

from shoal._base import copy_to_device
from shoal._lm._forward.attention_kernels import compute_dtype, has_flash_kernel, sdpa_attention
from shoal._lm._forward.cpu_attention import LONGEST_ROW, Block, attend_in_blocks, plan_blocks
from shoal._lm.packing import PrefixGroup, row_parts

_SEQUENCE = 2  # The token dimension of queries, keys and values. In attention's output it is 1.

Kernel = Callable[..., tuple[Tensor, Tensor | None]]
States = tuple[Tensor, Tensor, Tensor]
"""Queries, keys and values, each (1, heads, tokens, width)."""


class AttentionCall(NamedTuple):
    """What one layer asks of attention. `kernel` is the model's own function for it."""

    kernel: Kernel
    module: nn.Module
    states: States
    mask: "LazyMask"
    options: dict[str, Any]


Attend = Callable[[AttentionCall], Tensor]
"""Takes the place of each layer's attention. It knows which tokens of the sequence belong together."""


class RowLayout:
    """Where the rows of one pack lie."""

    def __init__(self, groups: list[PrefixGroup], device: torch.device) -> None:
        self._groups, self._device = groups, device
        self.row_lengths = [prefix + tail for prefix, tails in groups for tail in tails]
        # A group's first row owns its prefix.
        self._own_lengths = [tail + prefix * (not n) for prefix, tails in groups for n, tail in enumerate(tails)]

    @cached_property
    def boundaries(self) -> Tensor:
        return copy_to_device(torch.tensor([0, *accumulate(self.row_lengths)], dtype=torch.int32), self._device)

    @cached_property
    def _indices(self) -> tuple[Tensor, Tensor] | None:
        """Where the pack has each token of the whole rows, and the reverse. None if the rows share no tokens."""
        if self.row_lengths == self._own_lengths:
            return None
        rows = row_parts(torch.arange(sum(self._own_lengths)), self._groups, 0)
        in_pack = torch.cat([part for row in rows for part in row])
        ends = zip(accumulate(self.row_lengths), self._own_lengths, strict=True)
        in_rows = torch.cat([torch.arange(end - own, end) for end, own in ends])
        return copy_to_device(in_pack, self._device), copy_to_device(in_rows, self._device)

    @cached_property
    def _blocks(self) -> list[Block]:
        return plan_blocks(self._groups)

    def attend(self, call: AttentionCall) -> Tensor:
        kernel, module, (query, key, value), mask, options = call
        longest = max(self.row_lengths)
        if (
            kernel is sdpa_attention
            and mask.is_plain_causal(longest)
            and not options.get("dropout")
            and options.get("position_bias") is None
        ):
            # One row's call takes grouped queries, and so copies no keys.
            if len(self.row_lengths) > 1 and has_flash_kernel(query, value):
                narrow = (one.to(compute_dtype(query)) for one in call.states)
                return flash_attention(*narrow, layout=self, scale=options.get("scaling"))
            if query.is_cpu and compute_dtype(query) == torch.float32 and longest <= LONGEST_ROW:
                return attend_in_blocks(query, key, value, self._blocks, options.get("scaling"))
        rows = zip(self._queries(query), self.split(key), self.split(value), strict=True)
        return self.join([kernel(module, q, k, v, mask.for_row(q, k), **options)[0] for q, k, v in rows])

    def attend_causally(self, module: nn.Module, states: States, dropout: float, scale: float) -> Tensor:
        """Plain causal attention within each row, for a model that is not one of transformers'."""
        if not dropout and has_flash_kernel(states[0], states[2]):
            return flash_attention(*states, layout=self, scale=scale)
        rows = zip(*map(self.split, states), strict=True)
        return self.join([sdpa_attention(module, q, k, v, None, dropout=dropout, scaling=scale)[0] for q, k, v in rows])

    def _queries(self, query: Tensor) -> list[Tensor]:
        """Each row's queries. A row that is mostly a prefix, which an earlier row computes, gets only its own tokens.

        Leaving the prefix out needs a mask, and with one a kernel cannot skip the half of the scores that is hidden.
        """
        rows = zip(row_parts(query, self._groups, _SEQUENCE), self._own_lengths, self.row_lengths, strict=True)
        return [
            tail if 2 * own <= length or not head.numel() else torch.cat([head, tail], _SEQUENCE)
            for (head, tail), own, length in rows
        ]

    # Both directions split and concatenate, because the gradient of a gather is not deterministic on CUDA.

    def split(self, states: Tensor) -> list[Tensor]:
        """Cuts queries, keys or values into whole rows, each with its prefix."""
        rows = row_parts(states, self._groups, _SEQUENCE)
        return [torch.cat([head, tail], _SEQUENCE) if head.numel() else tail for head, tail in rows]

    def join(self, rows: list[Tensor]) -> Tensor:
        """Packs the attention outputs of whole rows, or of their ends."""
        starts = (row.shape[1] - own for row, own in zip(rows, self._own_lengths, strict=True))
        parts = [row[:, start:] if start else row for row, start in zip(rows, starts, strict=True)]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    # The flash kernel is not deterministic either, so its two directions gather. That takes no launch for each row.

    def expand(self, states: Tensor) -> Tensor:
        """Lays the whole rows end to end, as (tokens, heads, width)."""
        tokens = states.squeeze(0).transpose(0, 1)
        return tokens.contiguous() if self._indices is None else tokens.index_select(0, self._indices[0])

    def contract(self, output: Tensor) -> Tensor:
        """Packs the attention output of the expanded rows."""
        return (output if self._indices is None else output.index_select(0, self._indices[1]))[None]


class LazyMask:
    """A mask that is built for one row at a time, since one for the pack would be quadratic in it."""

    def __init__(self, build: Callable[..., Tensor | None], **arguments: Any) -> None:
        self._build = partial(build, **arguments)
        self._rows: dict[tuple[int, int], Tensor | None] = {}
        self.rule: Callable[..., Tensor] = arguments["mask_function"]
        """Given indices of the batch, the head, queries and keys, it says which queries see which keys."""
        self._local_size = None if arguments.get("use_vmap") else arguments.get("local_size")

    @cached_property
    def whole(self) -> Tensor | None:
        return self._build()

    def for_row(self, query: Tensor, key: Tensor) -> Tensor | None:
        """For the keys of a whole row, and the queries of its last tokens."""
        queries, length = query.shape[_SEQUENCE], key.shape[_SEQUENCE]
        if (queries, length) not in self._rows:
            self._rows[queries, length] = self._build(
                q_length=queries, q_offset=length - queries, kv_length=length, attention_mask=None
            )
        return self._rows[queries, length]

    def is_plain_causal(self, length: int) -> bool:
        return self.rule is causal_mask_function or (self._local_size is not None and length <= self._local_size)


def enable_row_attention(model: Any) -> bool:
    """Makes `model` honour a `row_layout` argument, if its attention can be replaced."""
    native = _implementation(model)
    if native in _KERNELS and model.is_backend_compatible():
        model.set_attn_implementation(f"shoal_{native}")
    elif native == "sdpa" and torch.cuda.is_available():
        # Such a model may call torch's attention itself, so cuDNN's plans can be avoided only for the whole process.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return has_row_attention(model)


def has_row_attention(model: Any) -> bool:
    return _implementation(model).startswith("shoal_")


def disable_row_attention(model: Any) -> None:
    model.set_attn_implementation(_implementation(model).removeprefix("shoal_"))


def _implementation(model: Any) -> str:
    return str(model.config._attn_implementation)  # noqa: SLF001


def _attend(
    kernel: Kernel,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    row_layout: Attend | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    if row_layout is None:
        mask = attention_mask.whole if isinstance(attention_mask, LazyMask) else attention_mask
        return kernel(module, query, key, value, mask, **options)
    return row_layout(AttentionCall(kernel, module, (query, key, value), attention_mask, options)), None


def flash_attention(*states: Tensor, layout: RowLayout, scale: float | None) -> Tensor:
    """All rows in one kernel launch, given 16-bit queries, keys and values."""
    q, k, v = map(layout.expand, states)
    if (groups := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    bounds, longest = layout.boundaries, max(layout.row_lengths)
    output = varlen_attn(q, k, v, bounds, bounds, longest, longest, scale=scale, window_size=(-1, 0))
    assert isinstance(output, Tensor)
    return layout.contract(output)


def _eager_attention(module: nn.Module, *args: Any, **options: Any) -> Any:
    # Each architecture defines its own, beside its attention class.
    return sys.modules[type(module).__module__].eager_attention_forward(module, *args, **options)


_KERNELS = {"sdpa": (sdpa_attention, sdpa_mask), "eager": (_eager_attention, eager_mask)}

# For models that run a row at a time. It keeps transformers' own name, since some models act on that name.
AttentionInterface.register("sdpa", sdpa_attention)

for _name, (_kernel, _mask) in _KERNELS.items():
    AttentionInterface.register(f"shoal_{_name}", partial(_attend, _kernel))
    AttentionMaskInterface.register(f"shoal_{_name}", partial(LazyMask, _mask))
