"""Decides where on the shards each value is stored, and when its memory may be reused. It touches no bytes itself."""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shoal.errors import QueueClosedError
from shoal.queue import _protocol as p
from shoal.queue._server.allocator import Allocator

_SPREAD_BYTES = 2 << 20  # a put is spread over several shards only in shares of at least this size
_IDLE_DISK_BYTES = 64 << 20


@dataclass(eq=False, slots=True)
class Block:
    """Rows of one column of one put, side by side on one shard and on each of its replicas."""

    kind: p.Kind
    shapes: list[p.Shape] | None
    starts: Sequence[int]  # each row's first byte, and the last row's end, counted from the start of the put's column
    copies: list[p.Location]  # where byte 0 of the put's column would be, on each replica
    refcounts: list[int]  # for each row: 1 while the table has it, plus 1 for each pin
    on_disk: bool

    def length(self, index: int) -> int:
        shape = self.kind.shape if self.shapes is None else self.shapes[index]
        return shape[0] if shape else 1


Cell = tuple[Block, int]  # one row's value: a block, and the row's index in it
Span = tuple[Block, int, int]  # a block's rows from one index up to another


def spans_of(cells: Iterable[Cell]) -> list[Span]:
    spans: list[Span] = []
    last, start, stop = None, 0, 0
    for block, index in cells:
        if block is not last or index != stop:
            if last is not None:
                spans.append((last, start, stop))
            last, start = block, index
        stop = index + 1
    return spans if last is None else [*spans, (last, start, stop)]


def size_of(spans: Iterable[Span]) -> int:
    return sum(block.starts[stop] - block.starts[start] for block, start, stop in spans)


class Storage:
    """A value that has been cleared but is still pinned by a reader does not count against the capacity."""

    def __init__(self, settings: p.Settings) -> None:
        self._settings = settings
        self.memory = [Allocator(0, settings.arena_bytes) for _ in range(settings.shards)]
        self.disk = [Allocator(p.DISK, p.DISK) for _ in range(settings.shards)]
        self.lost: set[int] = set()
        self.held = self.spilled = 0  # the bytes of rows and reservations in memory and on disk, without replicas
        self._grown: set[int] = set()  # the shards that have touched new memory since the last trim

    def place(
        self, columns: list[p.Column], starts: list[Sequence[int]], rows: int, *, on_disk: bool
    ) -> list[list[Block]] | None:
        """Allocate room for a put, and return each column's blocks. Return None if a shard has no room."""
        allocators = self.disk if on_disk else self.memory
        shards = sorted(set(range(len(allocators))) - self.lost, key=lambda shard: allocators[shard].used)
        if not shards:
            raise QueueClosedError("Every shard of the queue has been lost. Start a new one, from a snapshot if any.")
        cuts = _split_rows(starts, rows, len(shards))
        placed: list[list[Block]] = [[] for _ in columns]
        for turn, (first, stop) in enumerate(itertools.pairwise(cuts)):
            replica_shards = self._replica_shards(shards[turn:] + shards[:turn])
            for column, offsets, blocks in zip(columns, starts, placed, strict=True):
                shapes = None if column.shapes is None else column.shapes[first:stop]
                block = Block(column.kind, shapes, offsets[first : stop + 1], [], [1] * (stop - first), on_disk)
                blocks.append(block)
                # Each block starts at the same point of a page as in the column, so a reader can map them end to end.
                phase = offsets[first] % p.PAGE if offsets[-1] >= p.MAPPED_BYTES else None
                if not self._allocate(block, replica_shards, phase):
                    self.discard(all_spans(placed))
                    return None
        return placed

    def destinations(self, placed: list[list[Block]]) -> list[p.Destination]:
        return [
            p.Destination(column, block.starts[0], block.starts[-1] - block.starts[0], self._locations(block, 0))
            for column, blocks in enumerate(placed)
            for block in blocks
        ]

    def segment(self, span: Span) -> p.Segment:
        block, start, stop = span
        shapes = None if block.shapes is None else block.shapes[start:stop]
        size = block.starts[stop] - block.starts[start]
        return p.Segment(block.kind, stop - start, shapes, size, self._locations(block, start))

    def is_lost(self, block: Block) -> bool:
        return all(shard in self.lost for shard, _ in block.copies)

    def pin(self, spans: Iterable[Span]) -> None:
        for block, start, stop in spans:
            block.refcounts[start:stop] = [count + 1 for count in block.refcounts[start:stop]]

    def unpin(self, spans: Iterable[Span]) -> None:
        for block, start, stop in spans:
            left = block.refcounts[start:stop] = [count - 1 for count in block.refcounts[start:stop]]
            for in_use, group in itertools.groupby(left, bool):
                stop = start + len(list(group))
                if not in_use:
                    size = block.starts[stop] - block.starts[start]
                    for shard, base in block.copies:
                        self.allocator(shard, block.on_disk).free(base + block.starts[start], size)
                start = stop

    def discard(self, spans: list[Span]) -> None:
        """Drop the table's, or a reservation's, reference to these values."""
        for span in spans:
            self._count(span[0], -size_of([span]))
        self.unpin(spans)

    def take_trimmable(self) -> dict[tuple[int, bool], list[tuple[int, int]]]:
        """Return what each shard should trim. Idle memory is kept, unless a put has just failed to reuse it."""
        trimmable = {(n, False): self.memory[n].take_trimmable(self.memory[n].used // 8) for n in self._grown}
        self._grown.clear()
        if self._settings.spill_dir is not None:
            for shard, allocator in enumerate(self.disk):
                trimmable[shard, True] = allocator.take_trimmable(min(allocator.used, _IDLE_DISK_BYTES))
        return {where: extents for where, extents in trimmable.items() if extents and where[0] not in self.lost}

    def allocator(self, shard: int, on_disk: bool) -> Allocator:
        return (self.disk if on_disk else self.memory)[shard]

    def _replica_shards(self, shards: list[int]) -> list[int]:
        """Choose the first of these shards for the replicas, preferring shards on different nodes."""
        if self._settings.replicas > 1 and (nodes := self._settings.nodes):
            turns = {node: itertools.count() for node in nodes}
            shards = sorted(shards, key=lambda shard: next(turns[nodes[shard]]))
        return shards[: self._settings.replicas]

    def _allocate(self, block: Block, replica_shards: list[int], phase: int | None) -> bool:
        size = block.starts[-1] - block.starts[0]
        self._count(block, size)
        for shard in replica_shards:
            allocator = self.allocator(shard, block.on_disk)
            before = allocator.touched
            if (offset := allocator.allocate(size, phase)) is None:
                return False
            block.copies.append((shard, offset - block.starts[0]))
            if allocator.touched > before and not block.on_disk:
                self._grown.add(shard)
        return True

    def _count(self, block: Block, size: int) -> None:
        if block.on_disk:
            self.spilled += size
        else:
            self.held += size

    def _locations(self, block: Block, index: int) -> list[p.Location]:
        return [(shard, base + block.starts[index]) for shard, base in block.copies if shard not in self.lost]


def all_spans(placed: list[list[Block]]) -> list[Span]:
    return [(block, 0, len(block.refcounts)) for blocks in placed for block in blocks]


def _split_rows(starts: list[Sequence[int]], rows: int, shards: int) -> list[int]:
    """Return the row numbers that divide a put into shares of nearly equal bytes."""

    def before(row: int) -> int:
        return sum(offsets[row] for offsets in starts)

    total = before(rows)
    shares = max(min(shards, total // _SPREAD_BYTES), 1)
    inner = (bisect.bisect_left(range(rows), total * share // shares, key=before) for share in range(1, shares))
    return sorted({0, *inner, rows})
