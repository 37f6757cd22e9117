"""The arithmetic of a round, on flat float32 arrays: rounding a change to 8 bits, and DiLoCo's outer step.

It is all NumPy, one IEEE operation at a time and in a fixed order, so that different machines get the same bits.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Packed = NDArray[np.uint8]
"""A change in weights: a float32 scale for each block, and then an int8 for each weight."""

BLOCK = 256
_SPAN = 512  # blocks at a time, so that every pass but the first is in the cache


def padded(size: int) -> int:
    return size + -size % BLOCK


def packed_size(size: int) -> int:
    return size // BLOCK * 4 + size


def pack(change: Floats) -> Packed:
    """Round to 8 bits. What rounding lost is left in `change`, to be sent with the next."""
    packed = np.empty(packed_size(len(change)), np.uint8)
    (scales, codes), blocks = _parts(packed), change.reshape(-1, BLOCK)
    with np.errstate(invalid="ignore", over="ignore"):  # `is_finite` finds such values later, in the scales
        for span in _spans(blocks):
            scales[span] = np.abs(blocks[span]).max(1, keepdims=True) / np.float32(127)
            codes[span] = np.rint(blocks[span] / np.maximum(scales[span], np.finfo(np.float32).tiny))
            blocks[span] -= codes[span] * scales[span]
    return packed


def is_finite(packed: Packed) -> bool:
    return bool(np.isfinite(_parts(packed)[0]).all())


def outer_step(state: Floats, changes: Sequence[tuple[int, Packed]], lr: float, momentum: float) -> Floats:
    """SGD with Nesterov momentum, on the mean of what the peers took off the weights. Each counts by its tokens.

    A state's two rows are the weights and their momentum.
    """
    if not changes:
        return state
    total, result = sum(tokens for tokens, _ in changes), np.empty_like(state)
    (weights, velocity), (new_weights, new_velocity) = state.reshape(2, -1, BLOCK), result.reshape(2, -1, BLOCK)
    shares = [(np.float32(tokens / total), *_parts(packed)) for tokens, packed in changes]
    for span in _spans(weights):
        mean = sum(codes[span] * (scales[span] * share) for share, scales, codes in shares)
        new_velocity[span] = velocity[span] * np.float32(momentum) + mean
        new_weights[span] = weights[span] - (mean + new_velocity[span] * np.float32(momentum)) * np.float32(lr)
    return result


def digest(values: Floats | Packed, step: int) -> str:
    return xxhash.xxh3_128_hexdigest(values.data, seed=step)


def _parts(packed: Packed) -> tuple[Floats, NDArray[np.int8]]:
    start = len(packed) // packed_size(BLOCK) * 4
    return packed[:start].view(np.float32).reshape(-1, 1), packed[start:].view(np.int8).reshape(-1, BLOCK)


def _spans(blocks: Floats) -> Iterator[slice]:
    return (slice(start, start + _SPAN) for start in range(0, len(blocks), _SPAN))
