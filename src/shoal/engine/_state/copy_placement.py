"""Which worker keeps the copy of which shard, and whether the machines have room for the copies."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import msgspec


class Route(NamedTuple):
    """The worker of rank `keeper` keeps a copy of a shard, which it gets from the worker of rank `owner`."""

    shard: int
    owner: int
    keeper: int


class Memory(msgspec.Struct):
    """A worker's host memory, in bytes.

    Attributes:
        host: The machine's name. Several of a cluster's nodes may share one machine, and so its memory.
        peak: The most that has ever been resident.
    """

    host: str
    available: int
    resident: int
    peak: int


def choose_routes(shards: Sequence[int], nodes: Sequence[int]) -> list[Route]:
    """Put each shard on two nodes, or on two workers if there is one node. The arguments are by rank."""
    size, crowd = len(nodes), max(Counter(nodes).values())
    places, shift = (range(size), 1) if crowd == size else (nodes, crowd)
    loads, routes = [0] * size, []
    for shard in sorted(set(shards)):
        holders = [rank for rank in range(size) if shards[rank] == shard]
        if size > 1 and len({places[rank] for rank in holders}) == 1:
            # A node's ranks are neighbours. So the shift gives each worker one copy, unless a node has most of them.
            ranks = ((holders[0] + shift + offset) % size for offset in range(size))
            keeper = min((rank for rank in ranks if places[rank] != places[holders[0]]), key=loads.__getitem__)
            loads[keeper] += 1
            routes.append(Route(shard, holders[0], keeper))
    return routes


def lack_of_room(memories: Sequence[Memory], added: Sequence[int]) -> str | None:
    """Why the workers cannot each take that many more bytes, if they cannot.

    Each must still be able to grow to the peak of any, since one that has just joined has not computed a step yet.
    """
    peak, needed = max(memory.peak for memory in memories), Counter[str]()
    for memory, more in zip(memories, added, strict=True):
        needed[memory.host] += more + max(peak - memory.resident, 0)
    for memory in memories:
        if memory.available < needed[memory.host]:
            return (
                f"{memory.host} has {memory.available / 1e9:.2f} GB of memory available, and would need "
                f"{needed[memory.host] / 1e9:.2f} GB"
            )
    return None
