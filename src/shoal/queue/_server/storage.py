"""Where every value's bytes are, and when they may be written over. It touches no bytes itself."""

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shoal.errors import QueueClosedError
from shoal.queue._protocol import DISK, MAPPED_BYTES, PAGE, Column, Kind, Piece, Place, Run, Settings, Shape
from shoal.queue._server.allocator import Space

_SPREAD_BYTES = 2 << 20  # a smaller share of a put does not repay a transfer of its own
_IDLE_DISK_BYTES = 64 << 20


@dataclass(eq=False, slots=True)
class Block:
    """Rows of one column of one put, side by side on one shard and on each of its replicas."""

    kind: Kind
    shapes: list[Shape] | None
    starts: Sequence[int]
    """Each row's first byte, and the last one's end, counted within the put's column."""
    copies: list[Place]
    """Where byte 0 of the put's column would be."""
    users: list[int]
    """For each row, 1 while the table has it, and 1 for each pin."""
    on_disk: bool

    def length(self, index: int) -> int:
        shape = self.kind.shape if self.shapes is None else self.shapes[index]
        return shape[0] if shape else 1


Cell = tuple[Block, int]
Span = tuple[Block, int, int]
"""A block's rows, from one index up to another."""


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


def row_starts(column: Column, rows: int) -> Sequence[int]:
    itemsize = column.kind.itemsize
    if column.shapes is not None:
        return [0, *itertools.accumulate(math.prod(shape) * itemsize for shape in column.shapes)]
    size = math.prod(column.kind.shape or ()) * itemsize
    return range(0, size * rows + 1, size) if size else [0] * (rows + 1)


class Storage:
    """Memory that only a pin keeps is its reader's, and does not count against the capacity."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.memory = [Space(0, settings.arena_bytes) for _ in range(settings.shards)]
        self.disk = [Space(DISK, DISK) for _ in range(settings.shards)]
        self.lost: set[int] = set()
        self.held = self.spilled = 0
        """The bytes of rows and reservations, counted once however many replicas they have."""
        self._grown: set[int] = set()

    def place(
        self, columns: list[Column], starts: list[Sequence[int]], rows: int, *, on_disk: bool
    ) -> list[list[Block]] | None:
        """Each column's blocks, or None if no shard has the room."""
        spaces = self.disk if on_disk else self.memory
        shards = sorted(set(range(len(spaces))) - self.lost, key=lambda shard: spaces[shard].used)
        if not shards:
            raise QueueClosedError("Every shard of the queue has been lost. Start a new one, from a snapshot if any.")
        cuts = _cuts(starts, rows, len(shards))
        placed: list[list[Block]] = [[] for _ in columns]
        for turn, (first, stop) in enumerate(itertools.pairwise(cuts)):
            homes = self._homes(shards[turn:] + shards[:turn])
            for column, offsets, blocks in zip(columns, starts, placed, strict=True):
                shapes = None if column.shapes is None else column.shapes[first:stop]
                block = Block(column.kind, shapes, offsets[first : stop + 1], [], [1] * (stop - first), on_disk)
                blocks.append(block)
                # In step with the column's pages, a reader can map its blocks end to end.
                if not self._allocate(block, homes, offsets[first] % PAGE if offsets[-1] >= MAPPED_BYTES else None):
                    self.discard(whole(placed))
                    return None
        return placed

    def pieces(self, placed: list[list[Block]]) -> list[Piece]:
        return [
            Piece(column, block.starts[0], block.starts[-1] - block.starts[0], self._places(block, 0))
            for column, blocks in enumerate(placed)
            for block in blocks
        ]

    def run(self, span: Span) -> Run:
        block, start, stop = span
        shapes = None if block.shapes is None else block.shapes[start:stop]
        size = block.starts[stop] - block.starts[start]
        return Run(block.kind, stop - start, shapes, size, self._places(block, start))

    def is_lost(self, block: Block) -> bool:
        return all(shard in self.lost for shard, _ in block.copies)

    def pin(self, spans: Iterable[Span]) -> None:
        for block, start, stop in spans:
            block.users[start:stop] = [users + 1 for users in block.users[start:stop]]

    def unpin(self, spans: Iterable[Span]) -> None:
        for block, start, stop in spans:
            left = block.users[start:stop] = [users - 1 for users in block.users[start:stop]]
            for in_use, group in itertools.groupby(left, bool):
                stop = start + len(list(group))
                if not in_use:
                    size = block.starts[stop] - block.starts[start]
                    for shard, base in block.copies:
                        self.space(shard, block.on_disk).free(base + block.starts[start], size)
                start = stop

    def discard(self, spans: list[Span]) -> None:
        """The table, or a reservation, has no more use for these."""
        for span in spans:
            self._count(span[0], -size_of([span]))
        self.unpin(spans)

    def take_waste(self) -> dict[tuple[int, bool], list[tuple[int, int]]]:
        """What shards should give back. Idle memory is kept for reuse, unless a put has just had to pass it by."""
        waste = {(shard, False): self.memory[shard].take_waste(self.memory[shard].used // 8) for shard in self._grown}
        self._grown.clear()
        if self._settings.spill_dir is not None:
            for shard, space in enumerate(self.disk):
                waste[shard, True] = space.take_waste(min(space.used, _IDLE_DISK_BYTES))
        return {where: extents for where, extents in waste.items() if extents and where[0] not in self.lost}

    def space(self, shard: int, on_disk: bool) -> Space:
        return (self.disk if on_disk else self.memory)[shard]

    def _homes(self, shards: list[int]) -> list[int]:
        """The first of these for each replica, on different nodes as far as there are any."""
        if self._settings.replicas > 1 and (nodes := self._settings.nodes):
            turns = {node: itertools.count() for node in nodes}
            shards = sorted(shards, key=lambda shard: next(turns[nodes[shard]]))
        return shards[: self._settings.replicas]

    def _allocate(self, block: Block, homes: list[int], phase: int | None) -> bool:
        size = block.starts[-1] - block.starts[0]
        self._count(block, size)
        for shard in homes:
            space = self.space(shard, block.on_disk)
            before = space.extent
            if (offset := space.allocate(size, phase)) is None:
                return False
            block.copies.append((shard, offset - block.starts[0]))
            if space.extent > before and not block.on_disk:
                self._grown.add(shard)
        return True

    def _count(self, block: Block, size: int) -> None:
        if block.on_disk:
            self.spilled += size
        else:
            self.held += size

    def _places(self, block: Block, index: int) -> list[Place]:
        return [(shard, base + block.starts[index]) for shard, base in block.copies if shard not in self.lost]


def whole(placed: list[list[Block]]) -> list[Span]:
    return [(block, 0, len(block.users)) for blocks in placed for block in blocks]


def _cuts(starts: list[Sequence[int]], rows: int, shards: int) -> list[int]:
    """Row numbers that divide a put into shares of nearly equal bytes."""

    def before(row: int) -> int:
        return sum(offsets[row] for offsets in starts)

    total = before(rows)
    shares = max(min(shards, total // _SPREAD_BYTES), 1)
    inner = (bisect.bisect_left(range(rows), total * share // shares, key=before) for share in range(1, shares))
    return sorted({0, *inner, rows})
