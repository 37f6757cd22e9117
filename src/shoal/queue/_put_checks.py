"""Checks that the parts of a put agree with each other. A put that passes can be stored and read back.

The controller checks every put, and a restore checks what it reads from a file. `_protocol` has the single limits.
"""

import math
import re

from shoal.errors import DataError
from shoal.queue._protocol import Column, Reserve, format_field

_MAX_ROW_BYTES = 1 << 40


def check_put(put: Reserve) -> None:
    ids = None if put.target is None else put.target.ids
    per_row = ids, put.keys, put.tags, put.saved, *(column.shapes for column in put.columns)
    if any(values is not None and len(values) != put.rows for values in per_row):
        raise DataError(f"This put has {put.rows} rows of data, and another number in its meta, keys or tags.")
    for names in (ids or [], [key for key in put.keys or () if key is not None]):
        if len(set(names)) < len(names):
            raise DataError("This put names a row twice.")
    fields = {column.field for column in put.columns}
    parents = {name[:end] for name in fields for end in range(1, len(name))}
    if len(fields) < len(put.columns) or fields & parents:
        raise DataError("This put names a field twice.")
    for column in put.columns:
        if problem := _find_problem(column):
            raise DataError(f"Cannot put the field {format_field(column.field[:4])}: {problem}.")


def _find_problem(column: Column) -> str | None:
    kind = column.kind
    if (kind.layout == "dense") != (column.shapes is None) or (kind.shape is None) == (column.shapes is None):
        return "its shapes do not suit its layout"
    for shape in set(column.shapes or ()) if kind.shape is None else {kind.shape}:
        if len(shape) != kind.dims or math.prod(filter(None, shape)) * kind.itemsize >= _MAX_ROW_BYTES:
            return "a row has the wrong number of dimensions, or takes a TiB or more"
    if kind.ragged > max(kind.dims, 1) or not re.fullmatch(r"\w{1,32}", kind.dtype):
        return "its header is malformed"
    return None
