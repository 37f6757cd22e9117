"""Rows of tokens, laid end to end with no padding."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal._base import copy_to_device


class PrefixGroup(NamedTuple):
    """Rows that begin with the same tokens, which are stored once. It has their length, and that of each row's rest."""

    prefix: int
    tails: list[int]


class PackedRows(NamedTuple):
    """A pack: a micro-batch as one sequence. For each group of rows it has their prefix, then the rest of each row.

    Attributes:
        input_ids: The tokens of the sequence.
        position_ids: Each token's position within its own row.
        predictors: The indices, ascending, of the tokens whose successor is a target.
        labels: The target of each predictor.
        prefix_groups: The groups, in order. No prefix holds a predictor.
        counts: The number of targets in each row.
    """

    input_ids: Tensor
    position_ids: Tensor
    predictors: Tensor
    labels: Tensor
    prefix_groups: list[PrefixGroup]
    counts: list[int]

    def to(self, device: torch.device) -> "PackedRows":
        moved: list[Any] = [copy_to_device(one, device) if isinstance(one, Tensor) else one for one in self]
        return PackedRows(*moved)


def pack(examples: Sequence[tuple[np.ndarray, np.ndarray]], *, whole: bool = False) -> PackedRows:
    """Packs `(input_ids, targets)` pairs, where `targets[i]` says that token `i` is to be predicted.

    The tokens after a row's last predictor cannot affect its targets, so they are left out unless it is to be `whole`.
    """
    predictors = [np.flatnonzero(targets[1:]) for _, targets in examples]
    rows = [ids if whole else ids[: at.max(initial=0) + 1] for (ids, _), at in zip(examples, predictors, strict=True)]
    groups = _group_rows(rows, [int(at[0]) if len(at) else 0 for at in predictors])
    parts, positions, places, end = [], [], [], 0
    upcoming = zip(rows, predictors, strict=True)
    for prefix, tails in groups:
        for number, (row, at) in enumerate(itertools.islice(upcoming, len(tails))):
            start = prefix if number else 0
            parts.append(row[start:])
            positions.append(np.arange(start, len(row)))
            places.append(at + end - start)
            end += len(row) - start
    labels = [ids[at + 1] for (ids, _), at in zip(examples, predictors, strict=True)]
    return PackedRows(_join(parts), _join(positions), _join(places), _join(labels), groups, [*map(len, predictors)])


def unpack(batch: PackedRows) -> Iterator[PackedRows]:
    """Yields each row as a pack of its own."""
    rows = (torch.cat(parts) for parts in row_parts(batch.input_ids, batch.prefix_groups, 0))
    targets = batch.predictors.split(batch.counts), batch.labels.split(batch.counts)
    for ids, predictors, labels in zip(rows, *targets, strict=True):
        positions, group = torch.arange(len(ids), device=ids.device), PrefixGroup(0, [len(ids)])
        yield PackedRows(ids, positions, batch.position_ids[predictors], labels, [group], [len(labels)])


def row_parts(values: Tensor, groups: Sequence[PrefixGroup], dimension: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each row's prefix and tail, of a tensor with a pack's tokens along `dimension`."""
    parts = iter(values.split([size for prefix, tails in groups for size in (prefix, *tails)], dimension))
    for group in groups:
        head = next(parts)
        yield from ((head, next(parts)) for _ in group.tails)


def _group_rows(rows: list[np.ndarray], limits: list[int]) -> list[PrefixGroup]:
    """One group for all the rows, or one for each run of rows with the same prompt, whichever saves more."""

    def group(members: Sequence[int]) -> PrefixGroup:
        limit = min(limits[member] for member in members) if len(members) > 1 else 0  # a row alone shares nothing
        heads = np.stack([rows[member][:limit] for member in members])
        prefix = int(np.flatnonzero((heads != heads[0]).any(axis=0)).min(initial=limit))
        return PrefixGroup(prefix, [len(rows[member]) - prefix for member in members])

    runs = itertools.groupby(range(len(rows)), lambda row: rows[row][: limits[row]].tobytes())
    choices = [group(range(len(rows)))], [group(list(members)) for _, members in runs]
    return min(choices, key=lambda groups: sum(prefix + sum(tails) for prefix, tails in groups))


def _join(parts: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts, dtype=np.int64))
