"""A partition's rows, and which fields each has."""

import bisect
import functools
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from shoal.errors import DataError, RowsLostError, StaleMetaError
from shoal.queue._protocol import Column, Field, Kind, Tags
from shoal.queue._server.storage import Cell, Span, Storage, spans_of

_STRETCH = 64  # of row ids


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
    """Its fields, and the nested TensorDicts that they are in. The empty name is the outermost."""


class _Index:
    """Which stretches of ids have rows with some name, so that a search can pass over the others."""

    def __init__(self) -> None:
        self.rows: dict[int, int] = {}
        """How many, in each stretch."""
        self.order: list[int] = []

    def count(self, stretch: int, change: int) -> None:
        if stretch not in self.rows:
            bisect.insort(self.order, stretch)
        self.rows[stretch] = self.rows.get(stretch, 0) + change
        if not self.rows[stretch]:
            del self.rows[stretch], self.order[bisect.bisect_left(self.order, stretch)]


class Table:
    def __init__(self, name: str) -> None:
        self.name = name
        self.rows: dict[int, Row] = {}
        self.keys: dict[str, Row] = {}
        self.positions = 0
        self.counts: Counter[Field] = Counter()
        """How many rows have each name."""
        self._kinds: dict[Field, Kind] = {}
        self._indexes: dict[Field, _Index] = {}

    def find(self, ids: list[int]) -> list[Row]:
        try:
            return [self.rows[row] for row in ids]
        except KeyError:
            gone = [row for row in ids if row not in self.rows]
            raise StaleMetaError(f"This meta is stale: {listed(gone)} of {self.name!r} have been cleared.") from None

    def since(self, least_id: int, names: Collection[Field]) -> Iterator[Row]:
        """In order, every row from that id on that has these names, and some of their neighbours."""
        if not self.rows or not all(name in self._indexes for name in names):
            return
        rarest, *others = sorted((self._indexes[name] for name in names or [()]), key=lambda index: len(index.order))
        for at in range(bisect.bisect_left(rarest.order, least_id // _STRETCH), len(rarest.order)):
            stretch = rarest.order[at]
            if all(stretch in index.rows for index in others):
                ids = range(max(least_id, stretch * _STRETCH), (stretch + 1) * _STRETCH)
                yield from filter(None, map(self.rows.get, ids))

    def kinds(self, wanted: list[Field] | None) -> dict[Field, Kind]:
        """Of the fields that these names stand for."""
        names = [()] if wanted is None else wanted
        return {leaf: kind for leaf, kind in self._kinds.items() if any(leaf[: len(name)] == name for name in names)}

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
        self.positions = row.position + 1
        if row.key is not None:
            self.keys[row.key] = row

    def name_fields(self, rows: list[Row], columns: list[Column]) -> None:
        self._kinds.update((column.field, column.kind) for column in columns if rows)
        added = names_of(columns) | {()}
        for (names, stretch), count in _tally(rows).items():
            for name in added - names:
                self._count(name, stretch, count)
        for row in rows:
            row.names = _union(row.names, added)

    def remove(self, rows: list[Row]) -> None:
        for row in rows:
            del self.rows[row.id]
            if row.key is not None:
                del self.keys[row.key]
        for (names, stretch), count in _tally(rows).items():
            for name in names:
                self._count(name, stretch, -count)

    def _count(self, name: Field, stretch: int, change: int) -> None:
        if name not in self._indexes:
            self._indexes[name] = _Index()
        self._indexes[name].count(stretch, change)
        self.counts[name] += change
        if not self.counts[name]:
            del self.counts[name], self._indexes[name]
            self._kinds.pop(name, None)


def names_of(columns: list[Column]) -> frozenset[Field]:
    return frozenset(column.field[: end + 1] for column in columns for end in range(len(column.field)))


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


def locate(storage: Storage, rows: list[Row], fields: list[Field]) -> list[list[Span]]:
    """Each field's spans, if all of them are still somewhere."""
    spans = [spans_of(row.cells[name] for row in rows) for name in fields]
    if storage.lost and any(storage.is_lost(block) for column in spans for block, _, _ in column):
        lost = [row.id for row in rows if any(storage.is_lost(row.cells[name][0]) for name in fields)]
        raise RowsLostError(
            f"The queue has lost {listed(lost)}, with shard {', '.join(map(str, sorted(storage.lost)))}. "
            "Clear them or put them again, or restore a snapshot. A queue with replicas=2 survives this.",
            lost,
        )
    return spans


def listed(ids: list[int]) -> str:
    more = f" and {len(ids) - 20:,} more" if len(ids) > 20 else ""
    return f"row{'s' * (len(ids) != 1)} {', '.join(map(str, ids[:20]))}{more}"


def shown(name: Field) -> str:
    return repr(name[0] if len(name) == 1 else name)


def _tally(rows: list[Row]) -> Counter[tuple[frozenset[Field], int]]:
    return Counter([(row.names, row.id // _STRETCH) for row in rows])


@functools.lru_cache(1024)  # so that rows share one set
def _union(names: frozenset[Field], added: frozenset[Field]) -> frozenset[Field]:
    return names | added


def _described(kind: Kind) -> str:
    if kind.layout == "object":
        return "objects"
    ragged = f", ragged in dimension {kind.ragged}" if kind.ragged != 1 else ""
    return f"{kind.dtype} with {kind.dims + 1} dimensions{ragged}"
