"""Rows of tokens, laid end to end with no padding."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class PackedRows(NamedTuple):
    """A micro-batch as one sequence: the prefix that all rows share, then the rest of each row.

    Attributes:
        input_ids: The tokens of the sequence.
        position_ids: Each token's position within its own row.
        predictors: The indices, ascending, of the tokens whose successor is a target.
        labels: The target of each predictor.
        prefix: The length of the shared prefix. It holds no predictor.
        lengths: The length of each row after the prefix.
        counts: The number of targets in each row.
    """

    input_ids: Tensor
    position_ids: Tensor
    predictors: Tensor
    labels: Tensor
    prefix: int
    lengths: list[int]
    counts: list[int]

    def to(self, device: torch.device) -> "PackedRows":
        moved: list[Any] = [one.to(device, non_blocking=True) if isinstance(one, Tensor) else one for one in self]
        return PackedRows(*moved)


def pack(examples: Sequence[tuple[np.ndarray, np.ndarray]]) -> PackedRows:
    """Packs `(input_ids, targets)` pairs, where `targets[i]` says that token `i` is to be predicted."""
    predictors = [np.flatnonzero(targets[1:]) for _, targets in examples]
    # Tokens after the last predictor cannot affect the loss.
    rows = [ids[: at.max(initial=0) + 1] for (ids, _), at in zip(examples, predictors, strict=True)]
    prefix = _shared_prefix(rows, limit=min(at[0] if len(at) else 0 for at in predictors))
    lengths = [len(row) - prefix for row in rows]
    offsets = np.cumsum([0, *lengths[:-1]])
    return PackedRows(
        input_ids=_join([rows[0][:prefix], *(row[prefix:] for row in rows)]),
        position_ids=_join([np.arange(prefix), *(np.arange(prefix, len(row)) for row in rows)]),
        predictors=_join([at + offset for at, offset in zip(predictors, offsets, strict=True)]),
        labels=_join([ids[at + 1] for (ids, _), at in zip(examples, predictors, strict=True)]),
        prefix=prefix,
        lengths=lengths,
        counts=[len(at) for at in predictors],
    )


def unpack(batch: PackedRows) -> Iterator[PackedRows]:
    """Yields each row as a pack of its own."""
    head, *tails = batch.input_ids.split([batch.prefix, *batch.lengths])
    offset = 0
    for tail, predictors, labels in zip(
        tails, batch.predictors.split(batch.counts), batch.labels.split(batch.counts), strict=True
    ):
        ids = torch.cat([head, tail])
        positions = torch.arange(len(ids), device=ids.device)
        yield PackedRows(ids, positions, predictors - offset, labels, 0, [len(ids)], [len(labels)])
        offset += len(tail)


def _shared_prefix(rows: Sequence[np.ndarray], limit: int) -> int:
    if len(rows) == 1:
        return 0
    heads = np.stack([row[:limit] for row in rows])
    return int(np.flatnonzero((heads != heads[0]).any(axis=0)).min(initial=limit))


def _join(parts: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts, dtype=np.int64))
