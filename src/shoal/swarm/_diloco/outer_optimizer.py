"""The arithmetic of a round, on flat float32 arrays: rounding a change to 8 bits, and DiLoCo's outer step.

It is all NumPy, one IEEE operation at a time and in a fixed order, so that different machines get the same bits.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Packed = NDArray[np.uint8]
"""A change in weights, block by block: a float32 scale, and an int8 for each weight. Any run of blocks is one too."""

BLOCK = 256
_PACKED_BLOCK = np.dtype([("scale", np.float32, (1,)), ("codes", np.int8, (BLOCK,))])
_SPAN = 512  # blocks at a time, so that every pass but the first is in the cache


def padded(size: int) -> int:
    return size + -size % BLOCK


def packed_size(size: int) -> int:
    return size // BLOCK * _PACKED_BLOCK.itemsize


def part(size: int, index: int, count: int) -> slice:
    """The bytes of a packed change of `size` weights that make one of `count` parts. A part is whole blocks."""
    start, stop = (packed_size(size * edge // count) for edge in (index, index + 1))
    return slice(start, stop)


def pack(change: Floats) -> Packed:
    """Round to 8 bits. What rounding lost is left in `change`, to be sent with the next."""
    packed = np.empty(packed_size(len(change)), np.uint8)
    (scales, codes), blocks = _fields(packed), change.reshape(-1, BLOCK)
    with np.errstate(invalid="ignore", over="ignore"):  # `is_finite` finds such values later, in the scales
        for span in _spans(blocks):
            scales[span] = np.abs(blocks[span]).max(1, keepdims=True) / np.float32(127)
            codes[span] = np.rint(blocks[span] / np.maximum(scales[span], np.finfo(np.float32).tiny))
            blocks[span] -= codes[span] * scales[span]
    return packed


def is_finite(packed: Packed) -> bool:
    return bool(np.isfinite(_fields(packed)[0]).all())


def packed_mean(changes: Sequence[tuple[int, Packed]], carried: Floats | None) -> tuple[Packed, Floats]:
    """The mean by tokens plus what is `carried` from the last one, in 8 bits, and what that rounding lost."""
    mean = np.empty((len(changes[0][1]) // _PACKED_BLOCK.itemsize, BLOCK), np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        for span in _spans(mean):
            mean[span] = _mean(changes, span)
        lost = mean.reshape(-1)
        if carried is not None:
            lost += carried
    return pack(lost), lost


def outer_step(state: Floats, changes: Sequence[tuple[int, Packed]], lr: float, momentum: float) -> Floats:
    """SGD with Nesterov momentum, on the mean of what the peers took off the weights. Each counts by its tokens.

    A state's two rows are the weights and their momentum.
    """
    if not changes:
        return state
    result = np.empty_like(state)
    (weights, velocity), (new_weights, new_velocity) = state.reshape(2, -1, BLOCK), result.reshape(2, -1, BLOCK)
    for span in _spans(weights):
        mean = _mean(changes, span)
        new_velocity[span] = velocity[span] * np.float32(momentum) + mean
        new_weights[span] = weights[span] - (mean + new_velocity[span] * np.float32(momentum)) * np.float32(lr)
    return result


def digest(values: Floats | Packed, step: int) -> str:
    return xxhash.xxh3_128_hexdigest(values.data, seed=step)


def _mean(changes: Sequence[tuple[int, Packed]], span: slice) -> Floats:
    total = sum(tokens for tokens, _ in changes)
    shares = [(np.float32(tokens / total), *_fields(packed)) for tokens, packed in changes]
    return np.asarray(sum(codes[span] * (scales[span] * share) for share, scales, codes in shares))


def _fields(packed: Packed) -> tuple[Floats, NDArray[np.int8]]:
    blocks = packed.view(_PACKED_BLOCK)
    return blocks["scale"], blocks["codes"]


def _spans(blocks: Floats) -> Iterator[slice]:
    return (slice(start, start + _SPAN) for start in range(0, len(blocks), _SPAN))
