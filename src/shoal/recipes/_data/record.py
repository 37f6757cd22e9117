"""One row of a data file, before anything is assumed about its columns."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from shoal._base.formats import MAX_DEPTH, is_too_deep
from shoal.errors import DataError

# Characters in a text file, bytes in Parquet. It bounds the memory that one unclosed quote can take.
MAX_ROW_SIZE = 8 * 2**20
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_SIZE >> 20} MiB. Look for an unclosed quote, or split it."
TOO_DEEP = f"the row is nested over the limit of {MAX_DEPTH} deep. Fix or remove it."


def column_key(name: str) -> str:
    """The form in which column names are compared: letter case and outer whitespace do not count."""
    return name.replace("\ufeff", "").strip().casefold()


@dataclass(frozen=True)
class Place:
    """Where a row starts: a line of a text file or a row of a Parquet file, counted from 1."""

    path: Path
    line: int
    unit: str = "line"

    def error(self, problem: str) -> DataError:
        return DataError(f"{self.path}, {self.unit} {self.line}: {problem}")


@dataclass(frozen=True)
class Record:
    """A row's values by `column_key`, and the columns that it gives twice with different values."""

    place: Place
    fields: dict[str, Any]
    ambiguous: frozenset[str] = frozenset()

    @classmethod
    def from_pairs(cls, place: Place, pairs: Iterable[tuple[str, Any]]) -> Self:
        fields: dict[str, Any] = {}
        ambiguous = set()
        for name, value in pairs:
            if isinstance(value, dict | list) and is_too_deep(value):
                raise place.error(TOO_DEEP)
            key = column_key(name)
            if fields.get(key) is None:
                fields[key] = value
            elif value is not None and value != fields[key]:
                ambiguous.add(key)
        return cls(place, fields, frozenset(ambiguous))

    def get(self, column: str) -> Any:
        """The value in a column, or None if there is none."""
        key = column_key(column)
        if key in self.ambiguous:
            raise self.place.error(f"two columns are named {key!r}, and they differ. Rename one.")
        return self.fields.get(key)
