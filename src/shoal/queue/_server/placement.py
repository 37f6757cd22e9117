"""Decides where on the shards each value is stored, and when its memory may be reused. It touches no bytes itself."""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shoal.errors import QueueClosedError
from shoal.queue import _protocol as p
from shoal.queue._server import table_size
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
    kept: int  # how many of its rows the table, or a reservation, still has

    def lengths(self, start: int, stop: int) -> list[int]:
        """The first dimension of each of these rows, or 1 for a single number."""
        if self.shapes is None:
            return [self.kind.shape[0] if self.kind.shape else 1] * (stop - start)
        return [shape[0] if shape else 1 for shape in self.shapes[start:stop]]


Span = tuple[Block, int, int]  # a block's rows from one index up to another


def size_of(spans: Iterable[Span]) -> int:
    return sum(block.starts[stop] - block.starts[start] for block, start, stop in spans)


class Storage:
    """A value that has been cleared but is still pinned by a reader does not count against the capacity."""

    def __init__(self, settings: p.Settings) -> None:
        self._settings = settings
        # These have the shards that are not lost, by id.
        self.nodes: dict[int, str] = {}
        self.memory: dict[int, Allocator] = {}
        self.disk: dict[int, Allocator] = {}
        self.lost: set[int] = set()
        self.coming: set[int] = set()  # the ids of the replacements that are expected
        self.lacking: dict[Block, None] = {}  # the table's blocks that have a copy, but fewer than `replicas`
        self.held = self.spilled = 0  # the bytes of rows and reservations in memory and on disk, without replicas
        self.table_bytes = 0  # what the blocks take in the controller
        self._grown: set[int] = set()  # the shards that have touched new memory since the last trim
        for shard in range(settings.shards):
            self.add_shard(shard, settings.nodes[shard] if settings.nodes else "")

    def add_shard(self, shard: int, node: str) -> None:
        self.nodes[shard] = node
        self.memory[shard], self.disk[shard] = Allocator(0, self._settings.arena_bytes), Allocator(p.DISK, p.DISK)

    def lose_shard(self, shard: int) -> None:
        del self.nodes[shard], self.memory[shard], self.disk[shard]
        self.lost.add(shard)
        self.coming.add(self._settings.replacement_of(shard))
        self._grown.discard(shard)

    def place(
        self, columns: list[p.Column], starts: list[Sequence[int]], rows: int, *, on_disk: bool
    ) -> list[list[Block]] | None:
        """Allocate room for a put, and return each column's blocks. Return None if a shard has no room."""
        if not (shards := self.emptiest_first(on_disk)):
            if self.coming:
                return None
            raise QueueClosedError("Every shard of the queue has been lost. Start a new one, from a snapshot if any.")
        cuts = _split_rows(starts, rows, len(shards))
        placed: list[list[Block]] = [[] for _ in columns]
        for turn, (first, stop) in enumerate(itertools.pairwise(cuts)):
            replica_shards = self.replica_shards(shards[turn:] + shards[:turn])
            for column, offsets, blocks in zip(columns, starts, placed, strict=True):
                shapes = None if column.shapes is None else column.shapes[first:stop]
                count = stop - first
                block = Block(column.kind, shapes, offsets[first : stop + 1], [], [1] * count, on_disk, count)
                self.table_bytes += table_size.of_block(count, column.kind)
                blocks.append(block)
                # Each block starts at the same point of a page as in the column, so a reader can map them end to end.
                phase = offsets[first] % p.PAGE if offsets[-1] >= p.MAPPED_BYTES else None
                if not self._allocate(block, replica_shards, phase):
                    self.discard(all_spans(placed))
                    return None
        return placed

    def destinations(self, placed: list[list[Block]]) -> list[p.Destination]:
        return [
            p.Destination(column, block.starts[0], block.starts[-1] - block.starts[0], self.locations(block, 0))
            for column, blocks in enumerate(placed)
            for block in blocks
        ]

    def segment(self, span: Span) -> p.Segment:
        block, start, stop = span
        shapes = None if block.shapes is None else block.shapes[start:stop]
        size = block.starts[stop] - block.starts[start]
        return p.Segment(block.kind, stop - start, shapes, size, self.locations(block, start))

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
                        self.free(shard, block.on_disk, base + block.starts[start], size)
                start = stop

    def discard(self, spans: list[Span]) -> None:
        """Drop the table's, or a reservation's, reference to these values."""
        for block, start, stop in spans:
            self._count(block, block.starts[start] - block.starts[stop])
            block.kept -= stop - start
            if not block.kept:
                self.table_bytes -= table_size.of_block(len(block.refcounts), block.kind)
                self.lacking.pop(block, None)
        self.unpin(spans)

    def take_trimmable(self) -> dict[tuple[int, bool], list[tuple[int, int]]]:
        """Return what each shard should trim. Idle memory is kept, unless a put has just failed to reuse it."""
        trimmable = {(n, False): self.memory[n].take_trimmable(self.memory[n].used // 8) for n in self._grown}
        self._grown.clear()
        if self._settings.spill_dir is not None:
            for shard, allocator in self.disk.items():
                trimmable[shard, True] = allocator.take_trimmable(min(allocator.used, _IDLE_DISK_BYTES))
        return {where: extents for where, extents in trimmable.items() if extents}

    def emptiest_first(self, on_disk: bool) -> list[int]:
        allocators = self.disk if on_disk else self.memory
        return sorted(allocators, key=lambda shard: allocators[shard].used)

    def replica_shards(self, shards: list[int]) -> list[int]:
        """Choose the first of these shards for a value's copies, on different nodes if possible.

        A queue that began on enough nodes never keeps two copies on one, which might not have the memory for them.
        """
        if self._settings.replicas == 1:
            return shards[:1]
        turns = {node: itertools.count() for node in self.nodes.values()}
        turn = {shard: next(turns[self.nodes[shard]]) for shard in shards}
        allowed = [shard for shard in shards if not turn[shard]] if self._settings.copies_apart else shards
        return sorted(allowed, key=turn.__getitem__)[: self._settings.replicas]

    def allocate(self, shard: int, on_disk: bool, size: int, phase: int | None) -> int | None:
        allocator = (self.disk if on_disk else self.memory)[shard]
        before = allocator.touched
        offset = allocator.allocate(size, phase)
        if allocator.touched > before and not on_disk:
            self._grown.add(shard)
        return offset

    def free(self, shard: int, on_disk: bool, offset: int, size: int, *, trimmed: bool = False) -> None:
        if shard not in self.lost:
            (self.disk if on_disk else self.memory)[shard].free(offset, size, trimmed=trimmed)

    def locations(self, block: Block, index: int) -> list[p.Location]:
        return [(shard, base + block.starts[index]) for shard, base in block.copies if shard not in self.lost]

    def _allocate(self, block: Block, replica_shards: list[int], phase: int | None) -> bool:
        size = block.starts[-1] - block.starts[0]
        self._count(block, size)
        for shard in replica_shards:
            if (offset := self.allocate(shard, block.on_disk, size, phase)) is None:
                return False
            block.copies.append((shard, offset - block.starts[0]))
        return True

    def _count(self, block: Block, size: int) -> None:
        if block.on_disk:
            self.spilled += size
        else:
            self.held += size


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
