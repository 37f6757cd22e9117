"""A partition's rows, and which fields each has."""

import bisect
import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from shoal.errors import DataError, StaleMetaError
from shoal.queue._protocol import Column, Field, Kind, Tags
from shoal.queue._storage import Cell


@dataclass(eq=False, slots=True)
class Row:
    id: int
    """Never used again, in any partition."""
    position: int
    """How many rows its partition had had before it."""
    key: str | None = None
    tags: Tags | None = None
    cells: dict[Field, Cell] = field(default_factory=dict)
    names: frozenset[Field] = frozenset()
    """Its fields, and the nested TensorDicts that they are in."""


class Table:
    def __init__(self, name: str) -> None:
        self.name = name
        self.rows: dict[int, Row] = {}
        self.keys: dict[str, Row] = {}
        self.positions = 0
        self.counts: Counter[Field] = Counter()
        """How many rows have each name."""
        self._kinds: dict[Field, Kind] = {}
        self._order: list[int] = []  # ascending, with some ids of rows that have gone

    def find(self, ids: list[int]) -> list[Row]:
        try:
            return [self.rows[row] for row in ids]
        except KeyError:
            gone = [row for row in ids if row not in self.rows]
            raise StaleMetaError(f"This meta is stale: {listed(gone)} of {self.name!r} have been cleared.") from None

    def since(self, least_id: int) -> Iterator[Row]:
        for index in range(bisect.bisect_left(self._order, least_id), len(self._order)):
            if (row := self.rows.get(self._order[index])) is not None:
                yield row

    def check(self, columns: list[Column]) -> None:
        """Refuse what could not be read in one batch with the rows that are here."""
        for column in columns:
            name, kind = column.field, column.kind
            nested = self.counts[name] and name not in self._kinds
            if nested or any(name[:end] in self._kinds for end in range(1, len(name))):
                raise DataError(f"In {self.name!r}, {shown(name)} would be both a value and a nested TensorDict.")
            if (was := _described(self._kinds.get(name, kind))) != _described(kind):
                raise DataError(
                    f"In {self.name!r}, the field {shown(name)} holds {was}, and this put has {_described(kind)}. "
                    "Convert it, or give it another name."
                )

    def add(self, row: Row) -> None:
        self.rows[row.id] = row
        self._order.append(row.id)
        self.positions = row.position + 1
        if row.key is not None:
            self.keys[row.key] = row

    def name_fields(self, rows: list[Row], columns: list[Column]) -> None:
        self._kinds.update((column.field, column.kind) for column in columns)
        added = frozenset(column.field[:end] for column in columns for end in range(1, len(column.field) + 1))
        for names, count in Counter(row.names for row in rows).items():
            self.counts.update(dict.fromkeys(added - names, count))
        for row in rows:
            row.names = _union(row.names, added)

    def remove(self, rows: list[Row]) -> None:
        for row in rows:
            del self.rows[row.id]
            if row.key is not None:
                del self.keys[row.key]
        for names, count in Counter(row.names for row in rows).items():
            for name in names:
                self.counts[name] -= count
                if not self.counts[name]:
                    del self.counts[name]
                    self._kinds.pop(name, None)
        if len(self._order) > 2 * len(self.rows) + 64:
            self._order = list(self.rows)


def leaves(rows: list[Row], wanted: list[Field] | None) -> list[Field]:
    """The fields that these names stand for; with no names, those that all the rows have."""
    samples = list({row.names: row for row in rows}.values())
    present = dict.fromkeys(name for row in samples for name in row.cells)
    if wanted is None:
        return [name for name in present if all(name in row.cells for row in samples)]
    found = [leaf for name in wanted for leaf in [one for one in present if one[: len(name)] == name] or [name]]
    for name in found:
        if any(name not in row.cells for row in samples):
            lacking = listed([row.id for row in rows if name not in row.cells])
            raise DataError(f"The field {shown(name)} has not been put for {lacking}.")
    return list(dict.fromkeys(found))


def listed(ids: list[int]) -> str:
    more = f" and {len(ids) - 20:,} more" if len(ids) > 20 else ""
    return f"row{'s' * (len(ids) != 1)} {', '.join(map(str, ids[:20]))}{more}"


def shown(name: Field) -> str:
    return repr(name[0] if len(name) == 1 else name)


@functools.lru_cache(1024)  # so that rows share one set
def _union(names: frozenset[Field], added: frozenset[Field]) -> frozenset[Field]:
    return names | added


def _described(kind: Kind) -> str:
    if kind.layout == "object":
        return "objects"
    ragged = f", ragged in dimension {kind.ragged}" if kind.ragged != 1 else ""
    return f"{kind.dtype} with {kind.dims + 1} dimensions{ragged}"
