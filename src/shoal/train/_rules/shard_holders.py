"""Who has which part of a loop's state. Replicated state is the case of one piece."""

import heapq
from collections.abc import Sequence

from shoal.train._rules.worker_table import Worker


def sources(workers: Sequence[Worker]) -> dict[Worker, list[int]]:
    """The pieces that each must give to make one whole state. Earlier workers give first. Empty if they cannot."""
    for layout in dict.fromkeys(worker.shards.layout for worker in workers if worker.holds is not None):
        given: dict[Worker, list[int]] = {}
        covered: set[int] = set()
        for worker in holders_of(layout, workers):
            if fresh := sorted(set(worker.shards.held) - covered):
                given[worker] = fresh
                covered.update(fresh)
            if len(covered) == worker.shards.of:
                return given
    return {}


def holders_of(layout: int, workers: Sequence[Worker]) -> list[Worker]:
    return [worker for worker in workers if worker.holds is not None and worker.shards.layout == layout]


def parking(whole: dict[Worker, list[int]], seated: Sequence[Worker]) -> dict[Worker, list[int]]:
    """Which of the seated workers takes each piece that none of them has, so that their loads are even."""
    first = next(iter(whole)).shards
    holders = set(holders_of(first.layout, seated))
    loads = sorted((len(worker.shards.held) if worker in holders else 0, seat) for seat, worker in enumerate(seated))
    takes: dict[Worker, list[int]] = {}
    for shard in sorted(set(range(first.of)).difference(*(worker.shards.held for worker in holders))):
        load, seat = loads[0]
        takes.setdefault(seated[seat], []).append(shard)
        heapq.heapreplace(loads, (load + 1, seat))
    return takes
