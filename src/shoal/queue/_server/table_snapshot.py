"""The whole table at one moment, as the requests that a restore would make to build it again."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator

from shoal.queue._protocol import Column, Progress, Reserve, SavedRow, Seal, SnapshotChunk
from shoal.queue._server.partition import Partition
from shoal.queue._server.placement import Span, Storage
from shoal.queue._server.table import Row, locate
from shoal.queue._server.tasks import Task

_CHUNK_ROWS, _CHUNK_BYTES = 4096, 32 << 20


class TableSnapshot:
    """Keeps every value pinned until `close`. After a restore, leased rows are free again, unless `leased_as_done`."""

    def __init__(self, partitions: Iterable[Partition], storage: Storage, leased_as_done: bool) -> None:
        self._storage, self._leased_as_done = storage, leased_as_done
        self._chunks: deque[tuple[Reserve | Seal, list[list[Span]]]] = deque()
        for partition in partitions:
            self._chunks += (self._chunk(partition, rows) for rows in _split_into_chunks(partition.table.rows.values()))
            writes = {name: sorted(task.writes) for name, task in partition.tasks.items()}
            self._chunks.append((Seal(partition.name, partition.table.positions, partition.sealed, writes), []))
        self._pinned = [span for _, spans in self._chunks for column in spans for span in column]
        storage.pin(self._pinned)

    def next(self) -> SnapshotChunk | None:
        if not self._chunks:
            return None
        request, spans = self._chunks.popleft()
        return SnapshotChunk(request, [[self._storage.segment(span) for span in column] for column in spans])

    def close(self) -> None:
        self._storage.unpin(self._pinned)

    def _chunk(self, partition: Partition, rows: list[Row]) -> tuple[Reserve, list[list[Span]]]:
        fields = list(rows[0].cells.places)
        spans = locate(self._storage, rows, fields)
        columns = []
        for name, column in zip(fields, spans, strict=True):
            shapes = [shape for block, start, stop in column for shape in (block.shapes or [])[start:stop]]
            columns.append(Column(name, column[0][0].kind, shapes or None))
        tasks = partition.tasks.items()
        saved = [
            SavedRow(row.id, row.position, {name: at for name, task in tasks if (at := self._progress(task, row))})
            for row in rows
        ]
        keys, tags = [row.key for row in rows], [row.tags or {} for row in rows]
        return Reserve(partition.name, len(rows), columns, 0, keys=keys, tags=tags, saved=saved), spans

    def _progress(self, task: Task, row: Row) -> Progress | None:
        return Progress("done") if self._leased_as_done and row.id in task.leases else task.progress(row.id)


def _split_into_chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Yield neighbouring rows that have the same fields of the same kinds, in chunks of bounded size."""
    for _, group in itertools.groupby(rows, lambda row: {name: at[0].kind for name, at in row.cells.places.items()}):
        chunk: list[Row] = []
        size = 0
        for row in group:
            if len(chunk) == _CHUNK_ROWS or size >= _CHUNK_BYTES:
                yield chunk
                chunk, size = [], 0
            chunk.append(row)
            for block, shift in row.cells.places.values():
                size += block.starts[row.id - shift + 1] - block.starts[row.id - shift]
        yield chunk
