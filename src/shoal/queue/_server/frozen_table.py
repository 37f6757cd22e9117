"""The whole table at one moment, as the requests that would build it again."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator

from shoal.queue._protocol import Column, Frozen, Located, Origin, Reserve, Seal
from shoal.queue._server.partition import Partition
from shoal.queue._server.storage import Span, Storage
from shoal.queue._server.table import Row, locate

_PIECE_ROWS, _PIECE_BYTES = 4096, 32 << 20


class FrozenTable:
    """Keeps every value pinned until `close`. Leases are left out: their rows count as free."""

    def __init__(self, partitions: Iterable[Partition], storage: Storage) -> None:
        self._storage = storage
        self._pieces: deque[tuple[Reserve | Seal, list[list[Span]]]] = deque()
        for partition in partitions:
            self._pieces += (self._piece(partition, rows) for rows in _alike(partition.table.rows.values()))
            writes = {name: sorted(task.writes) for name, task in partition.tasks.items()}
            self._pieces.append((Seal(partition.name, partition.table.positions, partition.sealed, writes), []))
        self._pinned = [span for _, spans in self._pieces for column in spans for span in column]
        storage.pin(self._pinned)

    def next(self) -> Frozen | None:
        if not self._pieces:
            return None
        request, spans = self._pieces.popleft()
        if isinstance(request, Seal):
            return Frozen(request)
        runs = [[self._storage.run(span) for span in column] for column in spans]
        return Frozen(request, Located([column.field for column in request.columns], runs, False))

    def close(self) -> None:
        self._storage.unpin(self._pinned)

    def _piece(self, partition: Partition, rows: list[Row]) -> tuple[Reserve, list[list[Span]]]:
        fields = list(rows[0].cells)
        spans = locate(self._storage, rows, fields)
        columns = []
        for name, column in zip(fields, spans, strict=True):
            shapes = [shape for block, start, stop in column for shape in (block.shapes or [])[start:stop]]
            columns.append(Column(name, column[0][0].kind, shapes or None))
        tasks = partition.tasks.items()
        origins = [
            Origin(row.id, row.position, {name: at for name, task in tasks if (at := task.progress(row.id))})
            for row in rows
        ]
        keys, tags = [row.key for row in rows], [row.tags or {} for row in rows]
        return Reserve(partition.name, len(rows), columns, 0, keys=keys, tags=tags, origins=origins), spans


def _alike(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Neighbouring rows with the same fields of the same kinds, a bounded amount at a time."""
    for _, group in itertools.groupby(rows, lambda row: {name: cell[0].kind for name, cell in row.cells.items()}):
        piece: list[Row] = []
        size = 0
        for row in group:
            if len(piece) == _PIECE_ROWS or size >= _PIECE_BYTES:
                yield piece
                piece, size = [], 0
            piece.append(row)
            size += sum(block.starts[index + 1] - block.starts[index] for block, index in row.cells.values())
        yield piece
