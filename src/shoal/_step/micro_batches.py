"""Cutting a step into micro-batches, and sharing them out evenly."""

import heapq
from collections.abc import Collection, Mapping, Sequence


def balance(
    costs: Sequence[int],
    paces: Sequence[float | None],
    indices: Collection[int] | None = None,
    late: Mapping[int, float] | None = None,
) -> list[list[int]]:
    """Deal indices into bins that will end at nearly the same time, the costliest first. By default it deals all.

    A bin takes its pace in time for each unit of cost, and gets nothing if that is None. Some bins may begin `late`.
    """
    dealt: list[list[int]] = [[] for _ in paces]
    ends: dict[float, list[tuple[float, int]]] = {}  # for each pace, a heap of its bins
    for place, pace in enumerate(paces):
        if pace is not None:
            heapq.heappush(ends.setdefault(pace, []), (late.get(place, 0) if late else 0, place))
    for index in sorted(range(len(costs)) if indices is None else indices, key=lambda index: -costs[index]):
        end, place, pace = min(
            (bins[0][0] + max(costs[index], 1) * pace, bins[0][1], pace) for pace, bins in ends.items()
        )
        dealt[place].append(index)
        heapq.heapreplace(ends[pace], (end, place))
    return [sorted(part) for part in dealt]


def split_by_tokens(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Indices in nearly equal micro-batches within the budget. A longer sample has one to itself.

    There are 1, 2, 4 or a multiple of 8, unless samples run out, so that usual worker counts divide them.
    """
    count = 1
    while count < len(lengths):
        if count * budget >= sum(min(length, budget) for length in lengths):
            parts = balance(lengths, [1] * count)
            if all(len(part) == 1 or sum(lengths[index] for index in part) <= budget for part in parts):
                return parts
        count += min(count, 8)
    return [[index] for index in range(len(lengths))]
