"""Causal attention over a pack of short rows on a CPU, as plain matrix products.

torch's kernel for a CPU is made for long rows. It takes keys 512 at a time, so in a shorter row it also computes the
half of the scores that is hidden, and its backward pass computes them all again. Here the queries are cut into blocks,
each block meets only the keys that it may see, and the probabilities are kept for the backward pass.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal._lm.packing import PrefixGroup

LONGEST_ROW = 512
"""What is kept grows with the square of a row's length. Up to here, it adds at most half to the activations."""
_BLOCK_TOKENS = 96


class Block(NamedTuple):
    """Some of a pack's queries, the spans of the keys that they may see, and what is added to their scores."""

    queries: slice
    keys: list[slice]
    mask: Tensor  # (queries, 1, keys)

    def select(self, states: Tensor) -> Tensor:
        """Its part of keys or values that are (heads, tokens, width)."""
        parts = [states[:, span] for span in self.keys]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def add_to(self, total: Tensor, gradient: Tensor) -> None:
        """The backward pass of `select`."""
        for span, part in zip(self.keys, gradient.split([one.stop - one.start for one in self.keys], 1), strict=True):
            total[:, span].add_(part)


def plan_blocks(groups: Sequence[PrefixGroup]) -> list[Block]:
    blocks, first = [], 0
    for prefix, tails in groups:
        sizes = torch.tensor([prefix, *tails])
        # For each of the group's tokens, where its tail begins. For those of the prefix it is 0.
        starts = (sizes.cumsum(0) - sizes).repeat_interleave(sizes)
        for begin, end in pairwise(_cuts([prefix + tails[0], *tails[1:]])):
            own = int(starts[begin])
            spans = [(0, end)] if own <= prefix else [(0, prefix), (own, end)]
            keys, queries = torch.cat([torch.arange(*span) for span in spans]), torch.arange(begin, end)[:, None]
            seen = (keys <= queries) & ((keys < prefix) | (keys >= starts[queries]))
            in_pack = [slice(first + start, first + stop) for start, stop in spans if start < stop]
            blocks.append(
                Block(slice(first + begin, first + end), in_pack, torch.where(seen, 0.0, -torch.inf)[:, None])
            )
        first += len(starts)
    return blocks


def _cuts(lengths: list[int]) -> Iterator[int]:
    """The ends of blocks, from 0 on. Short rows share a block, and a long one is cut into equal parts."""
    yield 0
    begin = end = 0
    for length in lengths:
        if begin < end and end + length - begin > _BLOCK_TOKENS:
            yield (begin := end)
        if length > _BLOCK_TOKENS:
            count = -(-length // _BLOCK_TOKENS)
            yield from (end + length * number // count for number in range(1, count + 1))
            begin = end + length
        end += length
    if begin < end:
        yield end


def attend_in_blocks(query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], scale: float | None) -> Tensor:
    """Takes (1, heads, tokens, width), and returns (1, tokens, heads, width)."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return cast(Tensor, _Attention.apply(query, key, value, blocks, scale))


class _Attention(torch.autograd.Function):
    """The heads that share their keys are computed together, as (heads of keys, tokens, sharing heads, width)."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], scale: float) -> Tensor:
        key, value = key[0], value[0]
        shared = query[0].unflatten(0, (len(key), -1)).transpose(1, 2)
        scaled = torch.mul(shared, scale, out=query.new_empty(shared.shape))
        output = query.new_empty(1, query.shape[2], query.shape[1], value.shape[2])
        outputs, kept = _by_keys(output, len(key)), []
        for block in blocks:
            queries = scaled[:, block.queries]
            scores = torch.bmm(queries.flatten(1, 2), block.select(key).mT)
            scores.view(*queries.shape[:3], -1).add_(block.mask)
            kept.append(torch.softmax(scores, 2, out=scores))
            outputs[:, block.queries] = torch.bmm(scores, block.select(value)).view(*queries.shape[:3], -1)
        ctx.save_for_backward(scaled, key, value, *kept)
        ctx.blocks, ctx.scale = blocks, scale
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        scaled, key, value, *kept = ctx.saved_tensors
        query_grad = scaled.new_empty(*upstream.shape[:3], key.shape[2])
        upstream, query_grads = _by_keys(upstream, len(key)).contiguous(), _by_keys(query_grad, len(key))
        key_grad, value_grad = torch.zeros_like(key), torch.zeros_like(value)
        for block, probabilities in zip(ctx.blocks, kept, strict=True):
            queries, output_grad = scaled[:, block.queries], upstream[:, block.queries].flatten(1, 2)
            block.add_to(value_grad, torch.bmm(probabilities.mT, output_grad))
            grad = torch.bmm(output_grad, block.select(value).mT)
            grad = torch._softmax_backward_data(grad, probabilities, 2, grad.dtype)  # noqa: SLF001
            block.add_to(key_grad, torch.bmm(grad.mT, queries.flatten(1, 2)))
            unscaled = torch.bmm(grad, block.select(key)).view(queries.shape)
            torch.mul(unscaled, ctx.scale, out=query_grads[:, block.queries])
        return query_grad.transpose(1, 2), key_grad[None], value_grad[None], None, None


def _by_keys(states: Tensor, key_heads: int) -> Tensor:
    """A view of (1, tokens, heads, width) in the order in which it is computed."""
    return torch.unflatten(states[0], 1, (key_heads, -1)).transpose(0, 1)
