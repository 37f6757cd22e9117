"""Answers questions about a partition's rows, and changes nothing."""

import msgspec

from shoal.queue import _protocol as p
from shoal.queue._server.partition import Partition
from shoal.queue._server.table import Row


def describe(partition: Partition, request: p.Describe, queue_id: str) -> p.Description:
    table = partition.table
    if request.keys is not None:
        rows = table.find_keys([key for key in request.keys if key in table.keys])
    else:
        rows = table.find([row for row in (table.rows if request.ids is None else request.ids) if row in table.rows])
    samples = {row.names for row in rows}
    wanted = any if request.fields is not None else all
    fields = [name for name in table.kinds(request.fields) if rows and wanted(name in names for names in samples)]
    meta = p.Rows(queue_id, partition.name, None, [row.id for row in rows], [0] * len(rows))
    return p.Description(
        p.Batch(meta, [row.tags for row in rows], []),
        [row.key for row in rows],
        [_column(rows, name) for name in fields],
        [bool(fields) and row.names.issuperset(fields) for row in rows],
    )


def flags_of(partition: Partition, request: p.GetFlags) -> p.Flags:
    rows, task = partition.table.rows, partition.tasks.get(request.task)
    taken = [task is not None and not task.is_free(row) for row in rows]
    present = [[name in row.names for row in rows.values()] for name in request.fields]
    return p.Flags(list(rows), taken, present, partition.table.positions)


def _column(rows: list[Row], name: p.Field) -> p.Column:
    """Return the column that one put of these rows would have had."""
    places = [(at[0], row.id - at[1]) if (at := row.cells.places.get(name)) else None for row in rows]
    first = next(filter(None, places))
    cells, kind = [place or first for place in places], first[0].kind
    if kind.layout == "object" or (kind.shape is not None and all(block.kind == kind for block, _ in cells)):
        return p.Column(name, kind, None)
    shapes = [block.kind.shape or () if block.shapes is None else block.shapes[index] for block, index in cells]
    return p.Column(name, msgspec.structs.replace(kind, shape=None), shapes)
