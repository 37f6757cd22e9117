"""Estimates the controller's memory for the rows. The figures are the sizes of CPython's objects, rounded up."""

from collections.abc import Iterable

import msgspec

from shoal.queue._protocol import Kind, Reserve, Tags

TASK_ROW = 64  # a task's record of one row
_ROW, _KEY, _TAGS, _TAG = 170, 110, 190, 50
_CELLS, _CELL = 280, 110
_BLOCK, _VALUE, _SHAPE, _DIMENSION = 640, 8, 64, 32
_encode = msgspec.msgpack.Encoder().encode


def of_rows(count: int, keys: Iterable[str | None]) -> int:
    given = list(filter(None, keys))
    return _ROW * count + (_KEY * len(given) + sum(map(len, given)) if given else 0)


def of_tags(tags: Iterable[Tags | None]) -> int:
    if not (given := list(filter(None, tags))):
        return 0
    return _TAGS * len(given) + _TAG * sum(map(len, given)) + sum(map(len, map(_encode, given)))


def of_cells(fields: int) -> int:
    return _CELLS + _CELL * fields


def of_block(rows: int, kind: Kind) -> int:
    return _BLOCK + rows * (_VALUE if kind.shape is not None else _VALUE + _SHAPE + _DIMENSION * kind.dims)


def of_new_rows(put: Reserve, tasks: int) -> int:
    """Return what a put's rows will take, apart from their blocks, in a partition with that many tasks."""
    return of_rows(put.rows, put.keys or ()) + of_tags(put.tags or ()) + TASK_ROW * put.rows * tasks
