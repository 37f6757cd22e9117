"""One row of a data file, before anything is assumed about its columns."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from shoal._base import MAX_DEPTH, is_too_deep
from shoal._data.cell_values import decode_cell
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
    """Where a row starts: a line of a text file or a row of a Parquet file, from 1, or an index in a list, from 0."""

    path: Path
    line: int
    unit: str = "line"

    def error(self, problem: str) -> DataError:
        return DataError(f"{self.path}, {self.unit} {self.line}: {problem}")


@dataclass(frozen=True)
class RawRow:
    """A row's values by `column_key`."""

    place: Place
    fields: dict[str, Any]
    ambiguous: frozenset[str] = frozenset()  # The columns that it gives twice with different values.
    spellings: dict[str, str] = field(default_factory=dict)  # The file's own names, where they differ from the keys.
    size: int = 0  # About how many characters or bytes it takes in the file.

    @classmethod
    def from_pairs(cls, place: Place, pairs: Iterable[tuple[str, Any]], size: int) -> Self:
        fields: dict[str, Any] = {}
        ambiguous, spellings = set(), {}
        for name, value in pairs:
            if isinstance(value, dict | list) and is_too_deep(value):
                raise place.error(TOO_DEEP)
            if (key := column_key(name)) != name:
                spellings[key] = name
            if fields.get(key) is None:
                fields[key] = value
            elif value is not None and value != fields[key]:
                ambiguous.add(key)
        return cls(place, fields, frozenset(ambiguous), spellings, size)

    def has(self, column: str) -> bool:
        return column_key(column) in self.fields or self.get(column) is not None

    def get(self, column: str) -> Any:
        """The value in a column or at a dotted path, such as `answers.text.0`, or None if there is none."""
        key = column_key(column)
        key, *path = [key] if key in self.fields else key.split(".")
        if key in self.ambiguous:
            raise self.place.error(f"two columns are named {key!r}, and they differ. Rename one.")
        value = self.fields.get(key)
        for step in path:
            value = decode_cell(value)
            items = value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else ())
            value = next((item for name, item in items if column_key(str(name)) == step), None)
        return value

    def without(self, columns: Collection[str]) -> "RawRow":
        if not columns:
            return self
        kept = self.fields.keys() - map(column_key, columns)
        return RawRow(self.place, {key: value for key, value in self.fields.items() if key in kept}, self.ambiguous)


def require_decoded(text: str, place: Place) -> None:
    """Refuses text in which the file had bytes that could not be decoded."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        before = text[max(0, error.start - 20) : error.start]
        raise place.error(
            f"the text after {before!r} is not valid Unicode. Save the file as UTF-8 (in Excel, CSV UTF-8)."
        ) from None
