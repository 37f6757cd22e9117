"""Saves rows that are in memory as a private temporary file, so that they are read exactly as a file's rows are."""

import datetime
import decimal
import json
import math
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sized
from pathlib import Path
from typing import Any

from shoal.errors import DataError

IN_MEMORY = "<rows in memory>"
"""What a run records in place of the file's path."""
FOLDER_PREFIX, SUFFIX = "shoal-rows-", ".rows"
"""The suffix makes the reader count rows by their index, from 0."""


def as_recorded(path: str) -> str:
    return IN_MEMORY if re.search(rf"/{FOLDER_PREFIX}\w+/\w+\{SUFFIX}$", path) else path


def save_rows(name: str, data: Any, path: Path, ignored: Collection[str]) -> None:
    """Write JSON Lines, without the `ignored` columns. `name` is the keyword that errors give."""
    from shoal._data import column_key

    # A `datasets.Dataset`, like Parquet, gives each dict in a column all the keys that any of them has, as None.
    drop_none, skipped = hasattr(data, "features"), set(map(column_key, ignored))
    with path.open("x") as file:
        for index, row in enumerate(_rows_of(name, data)):
            if not isinstance(row, Mapping):
                raise DataError(f"{name}, index {index}: a row must be a dict, not {type(row).__name__}.")
            cells = []
            for column, value in row.items():
                try:
                    if column_key(str(column)) not in skipped:
                        cell = _as_json(value, drop_none)
                        is_empty = isinstance(cell, float) and math.isnan(cell)  # as pandas writes an empty cell
                        cells.append(json.dumps({str(column): None if is_empty else cell})[1:-1])
                except (TypeError, ValueError, RecursionError) as error:
                    fix = f"Convert it, or leave the column out with ignore_column={column!r}."
                    raise DataError(f"{name}, index {index}: {column!r} cannot be used: {error}. {fix}") from None
            file.write(f"{{{', '.join(cells)}}}\n")


def _rows_of(name: str, data: Any) -> Iterable[Any]:
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.DataFrame):
        named = [level for level in data.index.names if level is not None and level not in data.columns]
        data = data.reset_index(named) if named else data  # A named index is data, such as the questions.
        if data.columns.has_duplicates:
            raise DataError(f"{name} has two columns named {data.columns[data.columns.duplicated()][0]!r}. Rename one.")
        data = data.to_dict("records")
    if isinstance(data, Mapping):
        fix = f"Give one split, as in {name}=splits['train'], or turn columns into rows with pandas.DataFrame(...)."
        raise DataError(f"{name} is a {type(data).__name__} with the keys {list(data)[:5]}, and not rows. {fix}")
    if not (isinstance(data, Iterable) and isinstance(data, Sized)):  # A resume must get the same rows again.
        kinds = "a path, a list of dicts, a pandas DataFrame or a datasets.Dataset"
        fix = " Give list(...) of it." if isinstance(data, Iterable) else ""
        raise DataError(f"{name} must be {kinds}, not {type(data).__name__}.{fix}")
    if not len(data):
        raise DataError(f"{name} has no rows. Give at least one.")
    return data


def _as_json(value: Any, drop_none: bool) -> Any:
    if hasattr(value, "dtype") and hasattr(value, "tolist"):  # NumPy's `tolist` would turn some dates into numbers.
        value = (value.astype(str) if getattr(value.dtype, "kind", "") in ("m", "M") else value).tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal):  # which are text in a Parquet file too
        return str(value)
    if isinstance(value, list | tuple):
        return [_as_json(item, drop_none) for item in value]
    if not isinstance(value, Mapping):
        raise TypeError(f"JSON has no {type(value).__name__}")
    if not all(isinstance(key, str) for key in value):
        raise TypeError("the keys of a dict must be text")
    return {key: _as_json(item, drop_none) for key, item in value.items() if not (drop_none and item is None)}
