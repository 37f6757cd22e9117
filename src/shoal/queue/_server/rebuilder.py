"""Records the loss and replacement of shards, and decides which values get a new copy where. It touches no bytes."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from shoal.queue import _protocol as p
from shoal.queue._server.partition import Partition
from shoal.queue._server.placement import Block, Span, Storage, size_of
from shoal.queue._stats import QueueStats

_ROUND_BYTES, _ROUND_BLOCKS = 256 << 20, 4096


@dataclass(eq=False)
class Copy:
    """Values for one shard to read from another. They stay pinned until the copy has ended."""

    source: int
    target: int
    from_extents: list[p.Extent] = field(default_factory=list)
    to_extents: list[p.Extent] = field(default_factory=list)
    blocks: list[tuple[Block, int, list[Span]]] = field(default_factory=list)  # with its new base and its rows in use


class Rebuilder:
    def __init__(
        self,
        storage: Storage,
        replicas: int,
        partitions: Mapping[str, Partition],
        stats: QueueStats,
        on_room_changed: Callable[[], None],
    ) -> None:
        self._storage, self._replicas, self._partitions = storage, replicas, partitions
        self._stats, self._on_room_changed = stats, on_room_changed
        self._to_try: deque[Block] = deque()
        self._queued: set[Block] = set()

    def lose_shard(self, shard: int) -> None:
        storage = self._storage
        cells = dict.fromkeys(row.cells for one in self._partitions.values() for row in one.table.rows.values())
        whole = [one for one in cells if not any(storage.is_lost(block) for block, _ in one.places.values())]
        storage.lose_shard(shard)
        lost = (one for one in whole if any(storage.is_lost(block) for block, _ in one.places.values()))
        self._stats.rows_lost_total += sum(one.rows for one in lost)
        self._stats.shards_lost_total += 1
        self.check(block for one in cells for block, _ in one.places.values())
        self._on_room_changed()

    def replace_shard(self, shard: int, node: str | None) -> None:
        """Add the empty shard that takes a lost one's place. With no node, stop expecting it."""
        self._storage.coming.remove(shard)
        if node is not None:
            self._storage.add_shard(shard, node)
            self._stats.shards_replaced_total += 1
            self.check(list(self._storage.lacking))
        self._on_room_changed()

    def check(self, blocks: Iterable[Block]) -> None:
        """Note which of these blocks of the table lack a copy that could be made."""
        storage = self._storage
        for block in blocks if self._replicas > 1 else ():
            if block.kept and 0 < len(storage.locations(block, 0)) < self._replicas:
                storage.lacking[block] = None
                if block not in self._queued:
                    self._queued.add(block)
                    self._to_try.append(block)
            else:
                storage.lacking.pop(block, None)

    def begin_copies(self) -> list[Copy]:
        """Allocate room for the next copies, and return them. Once they have all ended, this may be called again.

        A block with no shard to go to waits until it is checked again.
        """
        storage, size = self._storage, 0
        copies: dict[tuple[int, int], Copy] = {}
        for _ in range(min(len(self._to_try), _ROUND_BLOCKS)):
            self._queued.remove(block := self._to_try.popleft())
            if block not in storage.lacking:
                continue
            holders = [shard for shard, _ in storage.locations(block, 0)]
            others = [shard for shard in storage.emptiest_first(block.on_disk) if shard not in holders]
            if targets := [shard for shard in storage.replica_shards(holders + others) if shard not in holders]:
                pair = holders[0], targets[0]
                size += self._add(copies.setdefault(pair, Copy(*pair)), block)
                if size >= _ROUND_BYTES:
                    break
        return [copy for copy in copies.values() if copy.blocks]

    def end_copy(self, copy: Copy, succeeded: bool) -> None:
        """Call this only when the copy's target can write no more of it."""
        storage, succeeded = self._storage, succeeded and copy.target not in self._storage.lost
        for block, base, spans in copy.blocks:
            if succeeded:
                block.copies = [*(one for one in block.copies if one[0] not in storage.lost), (copy.target, base)]
            else:
                for span in spans:
                    storage.free(copy.target, block.on_disk, *_extent(span, base))
            storage.unpin(spans)
        self.check(block for block, _, _ in copy.blocks)
        if succeeded:
            self._stats.bytes_rebuilt_total += sum(size for _, size in copy.to_extents)
        self._on_room_changed()

    def _add(self, copy: Copy, block: Block) -> int:
        """Add the block's rows that are in use to a copy, at the same distances from each other. Return their size."""
        storage, spans = self._storage, _spans_in_use(block)
        source = dict(block.copies)[copy.source]
        start, size = _extent((block, spans[0][1], spans[-1][2]), source)
        phase = start % p.PAGE if size >= p.MAPPED_BYTES else None
        if (offset := storage.allocate(copy.target, block.on_disk, size, phase)) is None:
            self.check([block])
            return 0
        base = offset - block.starts[spans[0][1]]
        for before, after in itertools.pairwise(spans):
            storage.free(copy.target, block.on_disk, *_extent((block, before[2], after[1]), base))
        storage.pin(spans)
        copy.blocks.append((block, base, spans))
        copy.from_extents += (_extent(span, source) for span in spans)
        copy.to_extents += (_extent(span, base) for span in spans)
        return size_of(spans)


def _spans_in_use(block: Block) -> list[Span]:
    spans, start = [], 0
    for in_use, group in itertools.groupby(block.refcounts, bool):
        stop = start + len(list(group))
        if in_use:
            spans.append((block, start, stop))
        start = stop
    return spans


def _extent(span: Span, base: int) -> p.Extent:
    block, start, stop = span
    return base + block.starts[start], block.starts[stop] - block.starts[start]
