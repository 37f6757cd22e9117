"""Checks arguments and puts, so that a mistake gives a clear error and not a request that the controller drops."""

import math
import numbers
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from shoal.errors import ConfigError, DataError
from shoal.queue._protocol import Column, Field, Reserve, Seconds, format_field

MAX_NAME = 1024
_MAX_ROW_BYTES = 1 << 40


def checked_name(what: str, value: object) -> str:
    if not isinstance(value, str) or len(value) > MAX_NAME or value.encode(errors="replace").decode() != value:
        raise ConfigError(f"{what} must be a string of up to {MAX_NAME} characters, not {value!r:.80}.")
    return value.encode().decode()  # a plain string, even from an enum


def checked_number(what: str, value: Any, kind: Any) -> Any:
    """Convert any real number to `kind`, whose `msgspec.Meta` has the range: a bounded count, or seconds."""
    try:
        if type(value) in (int, float, bool):
            return msgspec.convert(value, kind, strict=False)
        if isinstance(value, numbers.Real):  # such as NumPy's numbers, which msgspec refuses
            return msgspec.convert(float(value), kind, strict=False)
    except msgspec.ValidationError:
        pass
    meta = kind.__metadata__[0]
    allowed = f"a whole number from {meta.ge} to {meta.le:,}" if meta.le else f"{meta.ge} seconds or more, or None"
    raise ConfigError(f"{what} must be {allowed}, not {value!r}.")


def checked_timeout(what: str, value: object, kind: Any = Seconds) -> float | None:
    return None if value is None or value == math.inf else float(checked_number(what, value, kind))


def path_of(key: Any) -> Field:
    if isinstance(key, (tuple, list)) and key:
        return tuple(checked_name("A field's name", part) for part in key)
    return (checked_name("A field's name", key),)


def paths_of(keys: Any) -> list[Field]:
    return [*map(path_of, key_list(keys))]


def key_of(path: Field) -> str | Field:
    return path[0] if len(path) == 1 else path


def key_list(keys: Any) -> list[Any]:
    """Return the keys as a list. A single string is one key."""
    return list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]


def check_put(put: Reserve) -> None:
    """Check that a put's parts agree, so that it can be stored and read back. The controller and a restore call it."""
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
