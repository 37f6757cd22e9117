"""Whether a put's headers make sense by themselves. Those that pass can be placed, and read back."""

import math
import re
from collections.abc import Sequence

from shoal._base import MAX_DEPTH
from shoal.errors import DataError
from shoal.queue._protocol import DISK, Column, Reserve
from shoal.queue._server.table import shown

_MAX_DIMS = 63
"""Of a row. With the rows' own, that is all that torch can work on."""


def check_form(put: Reserve) -> None:
    ids = None if put.target is None else put.target.ids
    per_row: list[Sequence[object] | None] = [
        ids,
        put.keys,
        put.tags,
        put.origins,
        *(one.shapes for one in put.columns),
    ]
    if any(values is not None and len(values) != put.rows for values in per_row):
        raise DataError(f"This put has {put.rows} rows of data, and another number in its meta, keys or tags.")
    for names in (ids or [], [key for key in put.keys or () if key is not None]):
        if len(set(names)) < len(names):
            raise DataError("This put names a row twice.")
    fields = {column.field for column in put.columns}
    outer = {name[:end] for name in fields for end in range(len(name))}
    if len(fields) < len(put.columns) or () in fields or fields & outer:
        raise DataError("This put names a field twice, or has one with no name.")
    for column in put.columns:
        if fault := _fault(column):
            raise DataError(f"Cannot put the field {shown(column.field[:4])}: {fault}.")


def _fault(column: Column) -> str | None:
    kind = column.kind
    if len(column.field) > MAX_DEPTH:
        return f"it is nested over the limit of {MAX_DEPTH} deep"
    if kind.dims > _MAX_DIMS:
        return f"its rows have {kind.dims} dimensions, over the limit of {_MAX_DIMS}"
    if (kind.layout == "dense") != (column.shapes is None) or (kind.shape is None) == (column.shapes is None):
        return "its shapes do not suit its layout"
    shapes = set(column.shapes or ()) if kind.shape is None else {kind.shape}
    if any(len(shape) != kind.dims or math.prod(filter(None, shape)) * kind.itemsize >= DISK >> 20 for shape in shapes):
        return "a row has the wrong number of dimensions, or takes a TiB or more"
    if not 1 <= kind.ragged <= max(kind.dims, 1) or not re.fullmatch(r"\w{1,32}", kind.dtype):
        return "its header is malformed"
    return None
