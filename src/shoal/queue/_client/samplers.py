"""Samplers choose and order the rows of a batch. Without one, a batch is the oldest rows that are ready."""

import heapq
import itertools
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from shoal.errors import ConfigError
from shoal.queue import _protocol as p
from shoal.queue._arguments import checked_name, checked_number, path_of
from shoal.queue._client.batch_meta import BatchMeta, Key

Chooser = Callable[[BatchMeta, int], Iterable[int] | None]
"""A user's own sampler, which runs in the client. It gets the oldest ready rows and the batch size, and returns indices
into those rows, or None to wait for a change."""


@dataclass(frozen=True)
class WholeGroups:
    """A sampler that gives only complete groups of rows, and keeps each group's rows together.

    Attributes:
        size: How many rows make a group.
        tag: Rows with the same value of this tag are a group. Rows without it are grouped in the order of their puts.
    """

    size: int
    tag: str = "group"


@dataclass(frozen=True)
class MaxStaleness:
    """A sampler that gives only recent rows. The task drops older ones for good, together with their groups.

    Attributes:
        version: The current version, such as the number of the training step.
        bound: How far a row's version may be behind that.
        tag: The tag that holds each row's version.
    """

    version: float
    bound: float = 0
    tag: str = "version"


@dataclass(frozen=True)
class TokenBalanced:
    """A sampler that orders the batch so that the parts of `meta.chunk(ranks)` have nearly equal numbers of tokens.

    Attributes:
        ranks: The number of parts. Groups stay whole if their number is a multiple of this.
        field: The field whose lengths are balanced. It must be one of `get_meta`'s `data_fields`.
    """

    ranks: int
    field: Key


Sampler = WholeGroups | MaxStaleness | TokenBalanced | Chooser


class Sampling:
    """Combines samplers. It writes into the query what the controller must do, and keeps what the client must."""

    def __init__(self, query: p.Query, batch_size: int, samplers: Sampler | Sequence[Sampler] | None) -> None:
        self.query = query
        self.chooser: Chooser | None = None
        self._balance: TokenBalanced | None = None
        for sampler in samplers if isinstance(samplers, Sequence) else [] if samplers is None else [samplers]:
            self._add(sampler)
        if batch_size % query.group_size:
            raise ConfigError(f"batch_size={batch_size} must be a multiple of the group size, {query.group_size}.")

    def arrange(self, meta: BatchMeta) -> BatchMeta:
        if self._balance is None:
            return meta
        ranks, size = self._balance.ranks, self.query.group_size
        size = 1 if len(meta) % (size * ranks) else size
        lengths = next(value for key, value in meta.lengths.items() if path_of(key) == path_of(self._balance.field))
        costs = [sum(lengths[start : start + size]) for start in range(0, len(meta), size)]
        return meta[[unit * size + row for part in _balance(costs, ranks) for unit in part for row in range(size)]]

    def _add(self, sampler: Sampler) -> None:
        query = self.query
        if isinstance(sampler, WholeGroups):
            query.group_size = checked_number("size", sampler.size, p.Count)
            query.group_tag = checked_name("tag", sampler.tag)
        elif isinstance(sampler, MaxStaleness):
            if not all(isinstance(value, numbers.Real) for value in (sampler.version, sampler.bound)):
                raise ConfigError(f"{sampler} needs numbers.")
            query.least_version = float(sampler.version - sampler.bound)
            query.version_tag = checked_name("tag", sampler.tag)
        elif isinstance(sampler, TokenBalanced):
            checked_number("ranks", sampler.ranks, p.Count)
            if path_of(sampler.field) not in query.fields:
                raise ConfigError(f"TokenBalanced needs its field, {sampler.field!r}, in data_fields.")
            self._balance = sampler
        elif callable(sampler) and not isinstance(sampler, type):
            self.chooser = sampler
        else:
            raise ConfigError(f"A sampler is WholeGroups(...), MaxStaleness, TokenBalanced or a function: {sampler!r}.")


def _balance(costs: list[int], ranks: int) -> list[list[int]]:
    """Divide the indices into parts of the sizes that `chunk` makes, and with nearly equal costs.

    The costliest item left goes to the lightest part. Then the heaviest and lightest parts swap items while that helps.
    """
    size, extra = divmod(len(costs), ranks)
    parts: list[list[int]] = [[] for _ in range(ranks)]
    open_parts = [(0, rank) for rank in range(min(ranks, len(costs)))]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, rank = heapq.heappop(open_parts)
        parts[rank].append(index)
        if len(parts[rank]) < size + (rank < extra):
            heapq.heappush(open_parts, (load + costs[index], rank))
    for _ in range(2 * ranks if size <= 32 else 0):  # larger parts come out close enough without swaps
        loads = [sum(costs[index] for index in part) for part in parts]
        light, heavy = parts[loads.index(min(loads))], parts[loads.index(max(loads))]
        gap = max(loads) - min(loads)
        swaps = itertools.product(range(len(heavy)), range(len(light)))
        left, a, b = min(
            ((abs(gap - 2 * (costs[heavy[a]] - costs[light[b]])), a, b) for a, b in swaps), default=(gap, 0, 0)
        )
        if left >= gap:
            break
        heavy[a], light[b] = light[b], heavy[a]
    return [sorted(part) for part in parts]
