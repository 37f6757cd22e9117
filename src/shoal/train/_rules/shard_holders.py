"""Which workers hold which shards of a loop's state. Replicated state is the case of one shard."""

import heapq
from collections.abc import Sequence

from shoal.train._rules.worker_table import Worker

ShardsByWorker = dict[Worker, list[int]]


def shard_sources(workers: Sequence[Worker]) -> ShardsByWorker:
    """The shards to take from each worker to make one whole state. Empty if these workers do not hold one."""
    for layout in dict.fromkeys(worker.shards.layout for worker in workers if worker.holds is not None):
        sources: ShardsByWorker = {}
        covered: set[int] = set()
        for worker in holders_of(layout, workers):
            if fresh := sorted(set(worker.shards.held) - covered):
                sources[worker] = fresh
                covered.update(fresh)
            if len(covered) == worker.shards.of:
                return sources
    return {}


def holders_of(layout: int, workers: Sequence[Worker]) -> list[Worker]:
    return [worker for worker in workers if worker.holds is not None and worker.shards.layout == layout]


def assign_hand_overs(sources: ShardsByWorker, staying: Sequence[Worker]) -> ShardsByWorker:
    """Share out the shards that no staying worker holds, each to the one that holds the fewest so far."""
    first = next(iter(sources)).shards
    holders = set(holders_of(first.layout, staying))
    loads = sorted((len(worker.shards.held) if worker in holders else 0, index) for index, worker in enumerate(staying))
    assigned: ShardsByWorker = {}
    for shard in sorted(set(range(first.of)).difference(*(worker.shards.held for worker in holders))):
        load, index = loads[0]
        assigned.setdefault(staying[index], []).append(shard)
        heapq.heapreplace(loads, (load + 1, index))
    return assigned
