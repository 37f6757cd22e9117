"""Cutting a step into micro-batches, and dealing them out."""

import heapq
from collections.abc import Sequence


def balance(costs: Sequence[int], bins: int) -> list[list[int]]:
    """Deal indices into bins of nearly equal cost, the dearest first. Bin 0 is never empty."""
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
