"""Which rows make a batch. Without a sampler, they are the oldest that are ready."""

import heapq
import itertools
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from shoal.errors import ConfigError
from shoal.queue import _protocol as p
from shoal.queue._client.arguments import checked_count, checked_name, path_of
from shoal.queue._client.meta import BatchMeta, Key

Chooser = Callable[[BatchMeta, int], Iterable[int] | None]
"""Your own sampler. Given the oldest ready rows and the batch size, it returns indices into those rows, or
nothing to wait for a change. It runs in the client."""


@dataclass(frozen=True)
class WholeGroups:
    """Only whole groups of `size` rows, each kept together.

    Rows with the same value of `tag` are a group. Those without it are grouped in the order in which they were put.
    """

    size: int
    tag: str = "group"


@dataclass(frozen=True)
class MaxStaleness:
    """Only rows whose `tag` is at least `version - bound`. The task drops older ones, with their groups."""

    version: float
    bound: float = 0
    tag: str = "version"


@dataclass(frozen=True)
class TokenBalanced:
    """Orders the batch so that the parts of `meta.chunk(ranks)` have nearly equal lengths of `field`.

    Groups stay whole if their number is a multiple of `ranks`.
    """

    ranks: int
    field: Key


Sampler = WholeGroups | MaxStaleness | TokenBalanced | Chooser


class Sampling:
    """What one or several samplers ask for."""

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
        return meta[[unit * size + row for part in _deal(costs, ranks) for unit in part for row in range(size)]]

    def _add(self, sampler: Sampler) -> None:
        query = self.query
        if isinstance(sampler, WholeGroups):
            query.group_size, query.group_tag = checked_count("size", sampler.size), checked_name("tag", sampler.tag)
        elif isinstance(sampler, MaxStaleness):
            if not all(isinstance(value, numbers.Real) for value in (sampler.version, sampler.bound)):
                raise ConfigError(f"{sampler} needs numbers.")
            query.least_version = float(sampler.version - sampler.bound)
            query.version_tag = checked_name("tag", sampler.tag)
        elif isinstance(sampler, TokenBalanced):
            checked_count("ranks", sampler.ranks)
            if path_of(sampler.field) not in query.fields:
                raise ConfigError(f"TokenBalanced needs its field, {sampler.field!r}, in data_fields.")
            self._balance = sampler
        elif callable(sampler) and not isinstance(sampler, type):
            self.chooser = sampler
        else:
            raise ConfigError(f"A sampler is WholeGroups(...), MaxStaleness, TokenBalanced or a function: {sampler!r}.")


def _deal(costs: list[int], ranks: int) -> list[list[int]]:
    """Indices in parts of the sizes that `chunk` makes: the dearest first to the lightest, then swaps."""
    size, extra = divmod(len(costs), ranks)
    parts: list[list[int]] = [[] for _ in range(ranks)]
    open_parts = [(0, rank) for rank in range(min(ranks, len(costs)))]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, rank = heapq.heappop(open_parts)
        parts[rank].append(index)
        if len(parts[rank]) < size + (rank < extra):
            heapq.heappush(open_parts, (load + costs[index], rank))
    for _ in range(2 * ranks if size <= 32 else 0):  # with more, the dealing alone comes close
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
