"""A partition's rows, with an index of which fields they have."""

import bisect
import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from shoal.errors import DataError, RowsLostError, StaleMetaError
from shoal.queue._protocol import Column, Field, Kind, Tags, format_field
from shoal.queue._server import table_size
from shoal.queue._server.placement import Block, Span, Storage

_BUCKET = 64  # the index counts rows in buckets of this many consecutive ids


@dataclass(eq=False, slots=True)
class Cells:
    """Where rows' values are. Rows that have consecutive ids, and were always put together, share one of these."""

    places: dict[Field, tuple[Block, int]]  # for each field: a block, and a row's id minus its index in that block
    rows: int  # how many rows share it


@dataclass(eq=False, slots=True)
class Row:
    id: int  # never used again, in any partition
    skipped: int  # its id minus its position, which is the same number for all the rows of a put
    key: str | None
    cells: Cells
    tags: Tags | None = None
    names: frozenset[Field] = frozenset()  # its fields, and the TensorDicts that contain them; () is the outermost

    @property
    def position(self) -> int:
        """How many rows its partition had had before it."""
        return self.id - self.skipped


Run = tuple[Cells, int, int]  # the rows from one id up to another, which share their cells


def runs_of(rows: Iterable[Row]) -> list[Run]:
    runs: list[Run] = []
    last, start, stop = None, 0, 0
    for row in rows:
        if row.cells is not last or row.id != stop:
            if last is not None:
                runs.append((last, start, stop))
            last, start = row.cells, row.id
        stop = row.id + 1
    return runs if last is None else [*runs, (last, start, stop)]


def spans_of(runs: list[Run], name: Field) -> list[Span]:
    """Return where one field's values are, leaving out the rows that lack it."""
    spans: list[Span] = []
    last, first, end = None, 0, 0
    for cells, start, stop in runs:
        if (place := cells.places.get(name)) is not None:
            block, shift = place
            if block is not last or start - shift != end:
                if last is not None:
                    spans.append((last, first, end))
                last, first = block, start - shift
            end = stop - shift
    return spans if last is None else [*spans, (last, first, end)]


def lengths_of(runs: list[Run], name: Field) -> list[int]:
    """Return each row's length in one field, or 0 if it lacks the field."""
    lengths: list[int] = []
    for cells, start, stop in runs:
        if (place := cells.places.get(name)) is None:
            lengths += [0] * (stop - start)
        else:
            block, shift = place
            lengths += block.lengths(start - shift, stop - shift)
    return lengths


class _Index:
    """The buckets in which some row has a certain name, so that a search can skip the others."""

    def __init__(self) -> None:
        self.rows: dict[int, int] = {}  # how many such rows each bucket has
        self.order: list[int] = []  # the buckets, sorted

    def count(self, bucket: int, change: int) -> None:
        if bucket not in self.rows:
            bisect.insort(self.order, bucket)
        self.rows[bucket] = self.rows.get(bucket, 0) + change
        if not self.rows[bucket]:
            del self.rows[bucket], self.order[bisect.bisect_left(self.order, bucket)]


class Table:
    def __init__(self, name: str) -> None:
        self.name = name
        self.rows: dict[int, Row] = {}
        self.keys: dict[str, Row] = {}
        self.positions = 0  # how many rows it has ever had
        self.bytes = 0  # what its rows, with their keys, tags and cells, take in the controller
        self.counts: Counter[Field] = Counter()  # how many rows have each name
        self._kinds: dict[Field, Kind] = {}
        self._indexes: defaultdict[Field, _Index] = defaultdict(_Index)

    def find(self, ids: list[int]) -> list[Row]:
        try:
            return [self.rows[row] for row in ids]
        except KeyError:
            gone = format_rows([row for row in ids if row not in self.rows])
            raise StaleMetaError(f"This meta is stale: {gone} of {self.name!r} have been cleared.") from None

    def find_keys(self, keys: Collection[str]) -> list[Row]:
        try:
            return [self.keys[key] for key in keys]
        except KeyError:
            missing = [key for key in keys if key not in self.keys]
            raise StaleMetaError(f"{self.name!r} has no key {', '.join(map(repr, missing[:20]))}.") from None

    def since(self, least_id: int, names: Collection[Field]) -> Iterator[Row]:
        """Yield, in order, every row from that id on that has these names. Others in their buckets are yielded too."""
        if not self.rows or not all(name in self._indexes for name in names):
            return
        rarest, *others = sorted((self._indexes[name] for name in names or [()]), key=lambda index: len(index.order))
        for at in range(bisect.bisect_left(rarest.order, least_id // _BUCKET), len(rarest.order)):
            bucket = rarest.order[at]
            if all(bucket in index.rows for index in others):
                ids = range(max(least_id, bucket * _BUCKET), (bucket + 1) * _BUCKET)
                yield from filter(None, map(self.rows.get, ids))

    def kinds(self, wanted: list[Field] | None) -> dict[Field, Kind]:
        """Return the kind of each field that has one of these names, or is nested under one."""
        names = [()] if wanted is None else wanted
        return {leaf: kind for leaf, kind in self._kinds.items() if any(leaf[: len(name)] == name for name in names)}

    def check(self, columns: list[Column], *, mixes: bool) -> None:
        """Refuse columns that could not be read in one batch with the rows that are already here."""
        for column in columns:
            name, kind = column.field, column.kind
            if self._kinds.get(name) == kind:
                continue
            nested = self.counts[name] and name not in self._kinds
            if nested or any(name[:end] in self._kinds for end in range(1, len(name))):
                raise DataError(
                    f"In {self.name!r}, {format_field(name)} would be both a value and a nested TensorDict."
                )
            if not mixes and (was := _format_kind(self._kinds.get(name, kind))) != (now := _format_kind(kind)):
                raise DataError(
                    f"In {self.name!r}, the field {format_field(name)} holds {was}, and this put has {now}. "
                    "Convert it, or give it another name."
                )

    def add(self, ids: Iterable[int], skipped: Iterable[int], keys: list[str | None]) -> list[Row]:
        """Add a row for each key, with no fields yet."""
        cells = Cells({}, len(keys))
        rows = [Row(id_, skip, key, cells) for id_, skip, key in zip(ids, skipped, keys, strict=False)]
        for row in rows:
            self.rows[row.id] = row
            if row.key is not None:
                self.keys[row.key] = row
        if rows:
            self.positions = rows[-1].position + 1
            self.bytes += table_size.of_rows(len(rows), keys) + table_size.of_cells(0)
        return rows

    def tag(self, rows: list[Row], tags: list[Tags], *, replace: bool) -> None:
        self.bytes -= table_size.of_tags([row.tags for row in rows])
        for row, added in zip(rows, tags, strict=True):
            if replace:
                row.tags = added or None
            elif added:
                row.tags = {**row.tags, **added} if row.tags else added
        self.bytes += table_size.of_tags([row.tags for row in rows])

    def set_cells(self, rows: list[Row], blocks: dict[Field, Block]) -> None:
        """Point the rows at their values, which are in these blocks in the same order."""
        index = 0
        for cells, start, stop in runs_of(rows):
            count = stop - start
            if count < cells.rows:
                cells.rows -= count
                cells = Cells(cells.places.copy(), count)
                for row in rows[index : index + count]:
                    row.cells = cells
            else:
                self.bytes -= table_size.of_cells(len(cells.places))
            for name, block in blocks.items():
                cells.places[name] = block, start - index
            self.bytes += table_size.of_cells(len(cells.places))
            index += count

    def index_fields(self, rows: list[Row], columns: list[Column]) -> None:
        self._kinds.update((column.field, column.kind) for column in columns if rows)
        added = names_of(columns) | {()}
        for (names, bucket), count in _count_by_bucket(rows).items():
            for name in added - names:
                self._count(name, bucket, count)
        for row in rows:
            row.names = _union(row.names, added)

    def remove(self, rows: list[Row]) -> list[Span]:
        """Return the values that the rows had."""
        for row in rows:
            del self.rows[row.id]
            if row.key is not None:
                del self.keys[row.key]
        for (names, bucket), count in _count_by_bucket(rows).items():
            for name in names:
                self._count(name, bucket, -count)
        self.bytes -= table_size.of_rows(len(rows), [row.key for row in rows])
        self.bytes -= table_size.of_tags([row.tags for row in rows])
        runs = runs_of(rows)
        for cells, start, stop in runs:
            cells.rows -= stop - start
            if not cells.rows:
                self.bytes -= table_size.of_cells(len(cells.places))
        fields = {name for row in {row.names: row for row in rows}.values() for name in row.cells.places}
        return [span for name in fields for span in spans_of(runs, name)]

    def _count(self, name: Field, bucket: int, change: int) -> None:
        self._indexes[name].count(bucket, change)
        self.counts[name] += change
        if not self.counts[name]:
            del self.counts[name], self._indexes[name]
            self._kinds.pop(name, None)


def names_of(columns: list[Column]) -> frozenset[Field]:
    return frozenset(column.field[: end + 1] for column in columns for end in range(len(column.field)))


def expand_fields(rows: list[Row], wanted: list[Field] | None) -> list[Field]:
    """Return the fields that have these names or are nested under them. None gives those that all the rows have."""
    samples = list({row.names: row for row in rows}.values())
    present = dict.fromkeys(name for row in samples for name in row.cells.places)
    if wanted is None:
        return [name for name in present if all(name in row.cells.places for row in samples)]
    found = [leaf for name in wanted for leaf in [one for one in present if one[: len(name)] == name] or [name]]
    for name in found:
        if any(name not in row.cells.places for row in samples):
            lacking = format_rows([row.id for row in rows if name not in row.cells.places])
            raise DataError(f"The field {format_field(name)} has not been put for {lacking}.")
    return list(dict.fromkeys(found))


def locate(storage: Storage, rows: list[Row], fields: list[Field]) -> list[list[Span]]:
    """Return each field's spans, or raise if any was lost with its shard."""
    runs = runs_of(rows)
    spans = [spans_of(runs, name) for name in fields]
    if storage.lost and any(storage.is_lost(block) for column in spans for block, _, _ in column):
        lost = [row.id for row in rows if any(storage.is_lost(row.cells.places[name][0]) for name in fields)]
        raise RowsLostError(
            f"The queue has lost {format_rows(lost)}, with every shard that had a copy. Clear them or put them again, "
            "or restore a snapshot. More replicas, on more nodes, make this rarer.",
            lost,
        )
    return spans


def format_rows(ids: list[int]) -> str:
    more = f" and {len(ids) - 20:,} more" if len(ids) > 20 else ""
    return f"row{'s' * (len(ids) != 1)} {', '.join(map(str, ids[:20]))}{more}"


def _count_by_bucket(rows: list[Row]) -> Counter[tuple[frozenset[Field], int]]:
    return Counter([(row.names, row.id // _BUCKET) for row in rows])


@functools.lru_cache(1024)  # so that rows share one set
def _union(names: frozenset[Field], added: frozenset[Field]) -> frozenset[Field]:
    return names | added


def _format_kind(kind: Kind) -> str:
    if kind.layout == "object":
        return "objects"
    ragged = f", ragged in dimension {kind.ragged}" if kind.ragged != 1 else ""
    return f"{kind.dtype} with {kind.dims + 1} dimensions{ragged}"
