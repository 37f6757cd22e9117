"""Which workers hold which shards of a loop's state. Replicated state is the case of one shard."""

import heapq
from collections.abc import Sequence

from shoal.train._rules.worker_table import Worker

ShardsByWorker = dict[Worker, list[int]]


def shard_sources(workers: Sequence[Worker]) -> ShardsByWorker:
    """The shards to take from each worker to make one whole state. Empty if these workers do not hold one.

    A copy is taken only if none of them holds the shard itself.
    """
    for layout in dict.fromkeys(worker.shards.layout for worker in workers if worker.holds is not None):
        holders = holders_of(layout, workers)
        offers = [(one, one.shards.held) for one in holders] + [(one, one.shards.copies) for one in holders]
        sources: ShardsByWorker = {}
        covered: set[int] = set()
        for worker, shards in offers:
            if fresh := set(shards) - covered:
                sources[worker] = sorted([*sources.get(worker, ()), *fresh])
                covered.update(fresh)
            if len(covered) == worker.shards.of:
                return sources
    return {}


def holders_of(layout: int, workers: Sequence[Worker]) -> list[Worker]:
    return [worker for worker in workers if worker.holds is not None and worker.shards.layout == layout]


def assign_hand_overs(sources: ShardsByWorker, staying: Sequence[Worker]) -> ShardsByWorker:
    """Share out the shards that no staying worker has, even as a copy, each to the one that has the fewest so far."""
    first = next(iter(sources)).shards
    held = {worker: worker.shards.held + worker.shards.copies for worker in holders_of(first.layout, staying)}
    loads = sorted((len(held.get(worker, ())), index) for index, worker in enumerate(staying))
    assigned: ShardsByWorker = {}
    for shard in sorted(set(range(first.of)).difference(*held.values())):
        load, index = loads[0]
        assigned.setdefault(staying[index], []).append(shard)
        heapq.heapreplace(loads, (load + 1, index))
    return assigned
