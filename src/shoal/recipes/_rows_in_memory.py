"""Saves rows that are in memory as a private temporary file, so that they are read exactly as a file's rows are."""

import datetime
import decimal
import json
import math
import numbers
import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sized
from pathlib import Path
from typing import Any

from shoal import _data  # whose exports load at their first use
from shoal.errors import DataError

IN_MEMORY = "<rows in memory>"
"""What a run records in place of the file's path."""
FOLDER_PREFIX, SUFFIX = "shoal-rows-", ".rows"
"""The suffix makes the reader count rows by their index, from 0."""


def as_recorded(source: str) -> str:
    """What a run records of a source, and shows. A temporary path and the secrets in a URL are left out."""
    return _data.shown_source(re.sub(rf"(?s).*/{FOLDER_PREFIX}\w+/\w+\{SUFFIX}(?=@|$)", IN_MEMORY, source))


def separate_rows(given: Mapping[str, Any], folder: Path) -> tuple[dict[str, Any], dict[Path, Any]]:
    """Returns `data` and `eval_data` as their flags would have them, and the rows that are to be saved in each file."""
    rows: dict[Path, Any] = {}

    def source(name: str, value: Any) -> str:
        if _is_weighted(value):
            return f"{source(name, value[0])}@{float(value[1])!r}"
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
        rows[path := folder / (name + SUFFIX)] = value
        return str(path)

    settings = {name: given[name] for name in ("data", "eval_data") if name in given}
    for name, value in settings.items():
        if name == "data" and _is_mix(value):
            settings[name] = [source(f"data_{index}", one) for index, one in enumerate(value)]
        elif name == "data" or not isinstance(value, numbers.Real):
            settings[name] = source(name, value)
    return settings, rows


def _is_weighted(value: Any) -> bool:
    is_pair = isinstance(value, tuple) and len(value) == 2
    return is_pair and isinstance(value[1], numbers.Real) and not isinstance(value[0], Mapping | numbers.Real)


def _is_mix(value: Any) -> bool:
    """A list whose first item is no row but a source: a path, a frame or a dataset, or any source with its weight."""
    if not isinstance(value, list | tuple) or not value or _is_weighted(value):
        return False
    is_table = hasattr(value[0], "features") or hasattr(value[0], "columns")
    return is_table or isinstance(value[0], str | os.PathLike) or _is_weighted(value[0])


def save_rows(name: str, data: Any, path: Path, ignored: Collection[str]) -> None:
    """Write JSON Lines, without the `ignored` columns. `name` is the keyword that errors give."""
    # A `datasets.Dataset`, like Parquet, gives each dict in a column all the keys that any of them has, as None.
    drop_none, skipped = hasattr(data, "features"), set(map(_data.column_key, ignored))
    with path.open("x") as file:
        for index, row in enumerate(_rows_of(name, data)):
            if not isinstance(row, Mapping):
                raise DataError(f"{name}, index {index}: a row must be a dict, not {type(row).__name__}.")
            cells = []
            for column, value in row.items():
                try:
                    if _data.column_key(str(column)) not in skipped:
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
