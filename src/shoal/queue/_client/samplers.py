"""Samplers choose and order the rows of a batch. Without one, a batch is the oldest rows that are ready."""

import heapq
import itertools
import logging
import numbers
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from shoal.errors import ConfigError, EndOfPartition, QueueTimeoutError, UsageError
from shoal.queue import _protocol as p
from shoal.queue._checks import checked_name, checked_number, key_of, path_of
from shoal.queue._client.batch_meta import BatchMeta, Key, meta_of
from shoal.queue._client.controller_link import ControllerLink

_WINDOW_ROWS, _WINDOW_BATCHES = 256, 4
_log = logging.getLogger("shoal")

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


def take_batch(link: ControllerLink, take: p.Take, samplers: Sampler | Sequence[Sampler] | None) -> BatchMeta:
    """Lease a batch. The controller applies `WholeGroups` and `MaxStaleness`, and this process the other samplers."""
    query, chooser, balance = take.query, None, None
    for sampler in samplers if isinstance(samplers, Sequence) else [] if samplers is None else [samplers]:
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
            balance = sampler
        elif callable(sampler) and not isinstance(sampler, type):
            chooser = sampler
        else:
            raise ConfigError(f"A sampler is WholeGroups(...), MaxStaleness, TokenBalanced or a function: {sampler!r}.")
    if take.count % query.group_size:
        raise ConfigError(f"batch_size={take.count} must be a multiple of the group size, {query.group_size}.")
    try:
        batch = link.call(take, p.Batch, _describe_wait(take)) if chooser is None else _choose(link, take, chooser)
    except EndOfPartition as end:
        if p.SET_ASIDE in str(end):  # callers rarely read this exception's text
            _log.warning("%s", end)
        raise
    for warning in batch.warnings:
        _log.warning("Task %r in %r: %s", query.task, query.partition, warning)
    meta = meta_of(batch, [*map(key_of, query.fields)])
    return meta if balance is None else _balanced(meta, balance, query.group_size)


def _choose(link: ControllerLink, take: p.Take, chooser: Chooser) -> Any:
    """Let the user's sampler pick rows. If another client leases some of them first, let it pick again."""
    query, count, timeout = take.query, take.count, take.timeout
    deadline, seen = None if timeout is None else time.monotonic() + timeout, -1
    window = max(_WINDOW_BATCHES * count, _WINDOW_ROWS // query.group_size * query.group_size)
    while True:
        left = None if deadline is None else max(deadline - time.monotonic(), 0)
        found: p.Candidates = link.call(p.Peek(query, window, left, seen), p.Candidates, _describe_wait(take))
        ready = meta_of(found.batch, [*map(key_of, query.fields)])
        picked = chooser(ready, min(count, len(ready)) if found.final else count)
        ids = [] if picked is None else ready[list(picked)].row_ids
        if len(set(ids)) < len(ids):
            raise UsageError("The sampler chose a row twice.")
        if ids and (batch := link.call(p.TakeChosen(query, ids), p.Batch | None)):
            return batch
        if not ids and len(ready) == window and window < p.MAX_ROWS:
            window, seen = 2 * window, -1  # the sampler may want rows beyond those that it saw
        elif not ids and found.final:
            raise EndOfPartition(f"{query.partition!r} is sealed, and the sampler wants none of its last rows.")
        elif not ids and left == 0:  # in a busy partition, `Peek` itself never times out
            raise QueueTimeoutError(f"The sampler chose none of {len(ready):,} ready rows in {timeout:g} s.")
        else:
            seen = found.version


def _describe_wait(take: p.Take) -> str:
    fields = ", ".join("/".join(name) for name in take.query.fields)
    return f"{take.count} rows with {fields} for {take.query.task!r} in the queue's partition {take.query.partition!r}"


def _balanced(meta: BatchMeta, balance: TokenBalanced, group_size: int) -> BatchMeta:
    size = 1 if len(meta) % (group_size * balance.ranks) else group_size
    lengths = meta.lengths[key_of(path_of(balance.field))]
    costs = [sum(lengths[start : start + size]) for start in range(0, len(meta), size)]
    return meta[[unit * size + row for part in _divide(costs, balance.ranks) for unit in part for row in range(size)]]


def _divide(costs: list[int], ranks: int) -> list[list[int]]:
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
