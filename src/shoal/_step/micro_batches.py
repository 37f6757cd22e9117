"""Cutting a step into micro-batches, and deciding which worker computes each."""

import heapq
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple


class Claim(NamedTuple):
    micro_batch: int
    is_last: bool
    """Whether the rank will get no other, so that it may send its gradients during this backward pass."""


class MicroBatchLedger:
    """Which of a step's micro-batches are still to be computed, and by which data-parallel rank. It does no I/O.

    Each rank has a fixed part of nearly equal cost. So every worker can keep a ledger of its own, with no messages.
    """

    def __init__(self, costs: Sequence[int], ranks: int) -> None:
        self._unclaimed = [deque(indices) for indices in balance(costs, ranks)]

    def claim(self, rank: int) -> Claim | None:
        """The rank's next micro-batch, or None once it has no more."""
        unclaimed = self._unclaimed[rank]
        return Claim(unclaimed.popleft(), is_last=not unclaimed) if unclaimed else None


def balance(costs: Sequence[int], bins: int) -> list[list[int]]:
    """Deal indices into bins of nearly equal cost, the costliest first. Bin 0 is never empty."""
    dealt: list[list[int]] = [[] for _ in range(bins)]
    loads = [(0, place) for place in range(bins)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, place = loads[0]
        dealt[place].append(index)
        heapq.heapreplace(loads, (load + max(costs[index], 1), place))
    return [sorted(indices) for indices in dealt]


def split_by_tokens(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Indices in nearly equal micro-batches within the budget. A longer sample has one to itself.

    There are 1, 2, 4 or a multiple of 8, unless samples run out, so that usual worker counts divide them.
    """
    count = 1
    while count < len(lengths):
        if count * budget >= sum(min(length, budget) for length in lengths):
            parts = balance(lengths, count)
            if all(len(part) == 1 or sum(lengths[index] for index in part) <= budget for part in parts):
                return parts
        count += min(count, 8)
    return [[index] for index in range(len(lengths))]
