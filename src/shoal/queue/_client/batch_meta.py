"""`BatchMeta`, which refers to rows of the queue without holding their data."""

# ruff: noqa: SLF001 - the functions of this module build metas for the clients

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np

from shoal.errors import ConfigError, DataError, UsageError
from shoal.queue import _protocol as p
from shoal.queue._checks import key_list, path_of
from shoal.queue._client.extra_info import HasExtraInfo, joined_extra_info
from shoal.queue._client.objects import decode_tags
from shoal.queue._client.schemas import Schema, join_rows, schemas_of, select_rows, shapes_in

Key = str | tuple[str, ...]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _also_named(theirs: str, ours: str) -> Callable[[_Function], _Function]:
    """Let a function take one of its arguments by TransferQueue's name too."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            renamed = {ours: keywords.pop(theirs)} if theirs in keywords else {}
            return function(*arguments, **keywords, **renamed)

        return cast(_Function, call)

    return decorate


class Sample(NamedTuple):
    global_index: int
    partition_id: str
    production_status: int
    custom_meta: dict[str, Any]
    fields: dict[str, Schema]


@dataclass(init=False)
class BatchMeta(HasExtraInfo):
    """Some rows of one partition, without their data. It is small, pickles, and holds no secret.

    Index it with a number, a slice or a list of numbers, and join with `+`. It also has the constructor and the members
    of TransferQueue's class, where tags are called custom meta.

    Attributes:
        partition_id: The partition that the rows are in.
        task_name: The task that has leased the rows, or None for the meta of a put.
        data_fields: The fields that `get_data` reads. None means every field that all the rows have.
        row_ids: Each row's id. The queue never uses an id twice.
        tags: Each row's tags.
        lengths: For each field given to `get_meta`, each row's first dimension. For an object, it is the size in bytes.
        queue_id: Tells the rows' queue from any other. It changes with a restore.
        lease_ids: The lease under which each row was taken, or 0.
        extra_info: Your own notes on the whole batch. They travel with the meta, and are not stored in the queue.
    """

    partition_id: str
    task_name: str | None
    data_fields: list[Key] | None
    row_ids: list[int]
    tags: list[dict[str, Any]] = field(repr=False)
    lengths: dict[Key, list[int]] = field(repr=False)
    queue_id: str = field(repr=False)
    lease_ids: list[int] = field(repr=False)
    extra_info: dict[str, Any] = field(repr=False, compare=False)
    _schemas: dict[str, Schema] | None = field(default=None, repr=False, compare=False)  # None if they are not known
    _ready: list[bool] | None = field(default=None, repr=False, compare=False)  # None if all the rows are
    _put_fields: Sequence[Key] = field(default=(), repr=False, compare=False)  # stands in for `data_fields` of None
    _has_new_tags: bool = field(default=False, repr=False, compare=False)  # which the next put is to store

    def __init__(
        self,
        global_indexes: Iterable[int],
        partition_ids: Iterable[str],
        field_schema: Mapping[str, Schema] | None = None,
        production_status: Iterable[int] | None = None,
        extra_info: Mapping[str, Any] | None = None,
        custom_meta: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        self.row_ids, partitions = [*map(int, global_indexes)], list(partition_ids)
        if len(set(partitions)) > 1:
            raise ConfigError("Shoal's BatchMeta does not support partition_ids that differ. Make a meta for each.")
        self.partition_id, self.task_name, self.queue_id = partitions[0] if partitions else "", None, ""
        self._schemas = {name: dict(schema) for name, schema in (field_schema or {}).items()}
        self.data_fields, self.lengths, self.lease_ids = list(self._schemas), {}, [0] * len(self)
        self.tags, self.extra_info = [dict(tags) for tags in custom_meta or [{}] * len(self)], dict(extra_info or {})
        self._ready = [False] * len(self) if production_status is None else [one == 1 for one in production_status]
        per_row: dict[str, Any] = {"partition_ids": partitions, "production_status": self._ready}
        per_row |= {f"per_sample_shapes of {name!r}": self.get_shapes(name) for name in self._schemas}
        for name, values in (per_row | {"custom_meta": self.tags}).items():
            self._check_length(name, values)

    @classmethod
    def empty(cls, extra_info: Mapping[str, Any] | None = None) -> Self:
        """Return a meta of no rows."""
        return cls([], [], extra_info=extra_info)

    # Choosing and joining rows.

    def __len__(self) -> int:
        return len(self.row_ids)

    def __getitem__(self, index: int | slice | Iterable[int]) -> "BatchMeta":
        every = range(len(self))
        chosen: Sequence[int]
        index = index.tolist() if hasattr(index, "tolist") else index
        if isinstance(index, slice):
            chosen = every[index]
        else:
            numbers = list(index) if isinstance(index, Iterable) else [index]
            if any(isinstance(one, bool) for one in numbers):
                raise UsageError("A meta is indexed by row numbers, not by a mask. Use mask.nonzero().flatten().")
            chosen = [every[one] for one in numbers]
        return _changed(
            self,
            row_ids=[self.row_ids[one] for one in chosen],
            tags=[dict(self.tags[one]) for one in chosen],
            lengths={name: [lengths[one] for one in chosen] for name, lengths in self.lengths.items()},
            lease_ids=[self.lease_ids[one] for one in chosen],
            extra_info=dict(self.extra_info),
            _schemas=self._schemas and {name: select_rows(one, chosen) for name, one in self._schemas.items()},
            _ready=self._ready and [self._ready[one] for one in chosen],
        )

    def __iter__(self) -> Iterator["BatchMeta"]:
        return (self[index] for index in range(len(self)))

    def __add__(self, other: "BatchMeta") -> "BatchMeta":
        return BatchMeta.concat([self, other])

    def copy(self) -> "BatchMeta":
        """Return a meta of the same rows and leases, which shares nothing with this one."""
        return copy.deepcopy(self)

    def select_samples(self, sample_indices: Iterable[int]) -> "BatchMeta":
        """Return the rows at these positions, none of which may be negative."""
        chosen = list(sample_indices)
        if not all(0 <= one < len(self) for one in chosen):
            raise DataError(f"Sample indices must be in range [0, {len(self)}), not {chosen!r:.80}.")
        return self[[*map(int, chosen)]]

    def reorder(self, indices: Iterable[int]) -> None:
        """Put this meta's rows in the order of these positions."""
        if sorted(order := [*map(int, indices)]) != list(range(len(self))):
            raise DataError(f"reorder needs each position from 0 to {len(self) - 1} once, not {order!r:.80}.")
        vars(self).update(vars(self[order]))

    @_also_named("chunks", "count")
    def chunk(self, count: int) -> list["BatchMeta"]:
        """Split into `count` consecutive parts, whose sizes differ by at most one. The longer parts come first."""
        return [self[part] for part in even_slices(len(self), count)]

    def chunk_by_partition(self) -> list["BatchMeta"]:
        """Return a list of one copy, since the rows are all in one partition. A meta of no rows gives an empty list."""
        return [self[:]] if self.row_ids else []

    @staticmethod
    @_also_named("data", "metas")
    def concat(metas: Iterable["BatchMeta"], validate: bool = True) -> "BatchMeta":
        """Join metas of the same partition and task. The result has the fields that they have in common.

        With `validate`, metas that have a `field_schema` must have the same fields, of the same dtypes.
        """
        metas = [meta for meta in metas if meta.row_ids or meta.queue_id]
        return _joined(metas, validate) if metas else BatchMeta.empty()

    # Choosing and adding fields.

    def select_fields(self, field_names: Iterable[Key]) -> "BatchMeta":
        """Return the same rows with only these fields. Names that the meta does not have are left out."""
        own = self.field_names
        names = [name for name in dict.fromkeys(key_list(field_names)) if path_of(name)[0] in own]
        part = self[:]
        part.data_fields, part.lengths = names, {name: part.lengths[name] for name in names if name in part.lengths}
        schemas = self._schemas and {name: dict(self._schemas[name]) for name in part.field_names}
        return _changed(part, _schemas=schemas)

    def add_fields(self, tensor_dict: Any, set_all_ready: bool = True) -> Self:
        """Add the TensorDict's fields to this meta, and return it. Nothing is put in the queue."""
        from shoal.queue._client.values import encode

        if len(tensor_dict):
            rows, columns, _ = encode(tensor_dict)
            self._check_length("tensor_dict", range(rows))
            add_columns(self, columns, are_ready=set_all_ready)
        return self

    def union(self, other: "BatchMeta") -> "BatchMeta":
        """Return these rows with the fields, tags and `extra_info` of both metas. Where they differ, `other` wins."""
        if not (self and other):
            return (self or other or self).copy()
        if (self.row_ids, self.partition_id) != (other.row_ids, other.partition_id):
            raise DataError("union needs two metas with the same global_indexes and partition_ids, in the same order.")
        ours, theirs = self.copy(), other.copy()
        return _changed(
            ours,
            data_fields=list(dict.fromkeys([*_fields_of(ours), *_fields_of(theirs)])),
            tags=[first | second for first, second in zip(ours.tags, theirs.tags, strict=True)],
            extra_info=ours.extra_info | theirs.extra_info,
            _schemas=None if None in (ours._schemas, theirs._schemas) else ours.field_schema | theirs.field_schema,
            _ready=(ours.production_status & theirs.production_status).astype(bool).tolist(),
            _has_new_tags=ours._has_new_tags or theirs._has_new_tags,
        )

    # What TransferQueue calls these rows' ids, fields and tags.

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self)

    @property
    def global_indexes(self) -> list[int]:
        """The same as `row_ids`."""
        return self.row_ids

    @property
    def partition_ids(self) -> list[str]:
        """Each row's partition."""
        return [self.partition_id] * len(self)

    @property
    def field_names(self) -> list[str]:
        """The fields' names, sorted. A nested TensorDict is one field."""
        return sorted({path_of(name)[0] for name in _fields_of(self)})

    @property
    def field_schema(self) -> dict[str, Schema]:
        """Each field's dtype and shapes. The metas of a `QueueClient`'s `put`, and those that it leases, have none."""
        if self._schemas is None:
            raise ConfigError(
                "This meta does not support field_schema, get_dtypes, get_shapes or samples, since a QueueClient keeps "
                "its metas small. Use its lengths, or take it from the client of get_client()."
            )
        return self._schemas

    @property
    def production_status(self) -> "np.ndarray[Any, np.dtype[np.int8]]":
        """For each row, 1 if it had all the meta's fields when the meta was made, and otherwise 0."""
        return np.array(self._ready or [True] * len(self), np.int8)

    @property
    def is_ready(self) -> bool:
        """Whether there are rows, and each had all the meta's fields."""
        return bool(self.row_ids) and all(self._ready or ())

    @property
    def samples(self) -> list[Sample]:
        """For each row, its `global_index`, `partition_id`, `production_status`, `custom_meta` and `fields`."""
        shapes, ready = {name: self.get_shapes(name) for name in self.field_schema}, self.production_status.tolist()

        def fields(row: int) -> dict[str, Schema]:
            found = {name: schema | {"shape": shapes[name][row]} for name, schema in self.field_schema.items()}
            return {name: {key: one[key] for key in one if key != "per_sample_shapes"} for name, one in found.items()}

        return [Sample(row, self.partition_id, ready[n], self.tags[n], fields(n)) for n, row in enumerate(self.row_ids)]

    def get_dtypes(self, field_name: str) -> list[Any]:
        """Return the field's dtype for each row."""
        return [self.field_schema[field_name].get("dtype")] * len(self)

    def get_shapes(self, field_name: str) -> list[Any]:
        """Return the field's shape in each row."""
        return shapes_in(self.field_schema[field_name], len(self))

    @property
    def custom_meta(self) -> list[dict[str, Any]]:
        """The same as `tags`."""
        return self.tags

    @custom_meta.setter
    def custom_meta(self, tags: list[dict[str, Any]]) -> None:
        self._check_length("custom_meta", tags)
        self.tags, self._has_new_tags = tags, True

    def get_all_custom_meta(self) -> list[dict[str, Any]]:
        """Return a copy of each row's tags."""
        return copy.deepcopy(self.tags)

    def update_custom_meta(self, custom_meta: Sequence[Mapping[str, Any]] | None) -> None:
        """Add to each row's tags in this meta. `set_custom_meta`, or a put with this meta, stores them in the queue."""
        if custom_meta is not None:
            self._check_length("custom_meta", custom_meta)
            self.custom_meta = [{**tags, **added} for tags, added in zip(self.tags, custom_meta, strict=True)]

    def clear_custom_meta(self) -> None:
        """Remove the tags from this meta."""
        self.custom_meta = [{} for _ in self.row_ids]

    def _check_length(self, name: str, values: Sequence[Any]) -> None:
        if len(values) != len(self):
            raise DataError(f"Length mismatch: the meta has {len(self)} rows, and {name} has {len(values)}.")


def even_slices(length: int, count: int) -> list[slice]:
    if count < 1:
        raise UsageError(f"A meta is cut into 1 or more chunks, not {count}.")
    size, extra = divmod(length, count)
    return [slice(n * size + min(n, extra), (n + 1) * size + min(n + 1, extra)) for n in range(count)]


def meta_of(batch: p.Batch, fields: list[Key] | None = None, put_fields: Sequence[Key] = ()) -> BatchMeta:
    rows, meta = batch.rows, BatchMeta.__new__(BatchMeta)
    meta.partition_id, meta.task_name, meta.queue_id = rows.partition, rows.task, rows.queue
    meta.row_ids, meta.lease_ids, meta.tags = rows.ids, rows.leases, [*map(decode_tags, batch.tags)]
    meta.data_fields, meta.lengths = fields, dict(zip(fields or (), batch.lengths, strict=False))
    meta.extra_info, meta._put_fields = {}, put_fields
    return meta


def described_meta(description: p.Description) -> BatchMeta:
    """Return a meta that has a `field_schema`."""
    schemas = schemas_of(description.columns)
    return _changed(meta_of(description.batch, [*sorted(schemas)]), _schemas=schemas, _ready=description.ready)


def with_schemas(meta: BatchMeta, schemas: dict[str, Schema], *, are_ready: bool) -> BatchMeta:
    return _changed(meta, data_fields=sorted(schemas), _schemas=schemas, _ready=[are_ready] * len(meta))


def add_columns(meta: BatchMeta, columns: list[p.Column], *, are_ready: bool = True) -> None:
    added = schemas_of(columns)
    meta.data_fields = list(dict.fromkeys([*_fields_of(meta), *added]))
    meta._schemas = None if meta._schemas is None else meta._schemas | added
    meta._ready = None if are_ready else meta._ready


def has_new_tags(meta: BatchMeta) -> bool:
    return meta._has_new_tags


def rows_of(meta: BatchMeta, *, leased: bool = True) -> p.Rows:
    """Unless `leased`, the request works whoever holds the rows."""
    if not isinstance(meta, BatchMeta):
        raise UsageError(f"Give the meta that put or get_meta returned, not a {type(meta).__name__}.")
    task, leases = (meta.task_name, meta.lease_ids) if leased else (None, [0] * len(meta))
    return p.Rows(meta.queue_id, meta.partition_id, task, meta.row_ids, leases)


def _fields_of(meta: BatchMeta) -> Sequence[Key]:
    return meta._put_fields if meta.data_fields is None else meta.data_fields


def _changed(meta: BatchMeta, **changes: Any) -> BatchMeta:
    new = BatchMeta.__new__(BatchMeta)
    vars(new).update(vars(meta), **changes)
    return new


def _joined(metas: list[BatchMeta], validate: bool) -> BatchMeta:
    if len({(meta.queue_id, meta.partition_id, meta.task_name) for meta in metas}) != 1:
        raise UsageError(
            "Give metas that are all of the same queue, partition and task. concat does not support others, so read "
            "each with get_data, and join the data."
        )
    first, schemas = metas[0], None
    if all(meta._schemas is not None for meta in metas):
        dtypes = [{name: schema.get("dtype") for name, schema in meta.field_schema.items()} for meta in metas]
        if validate and (other := next((one for one in dtypes if one != dtypes[0]), None)) is not None:
            raise DataError(f"concat needs the same field_names and dtypes in each meta, not {dtypes[0]} and {other}.")
        common = [name for name in first.field_schema if all(name in one for one in dtypes)]
        schemas = {name: join_rows([(meta.field_schema[name], len(meta)) for meta in metas]) for name in common}
    named = [meta.data_fields for meta in metas if meta.data_fields is not None]
    return _changed(
        first,
        data_fields=[name for name in named[0] if all(name in names for names in named)] if named else None,
        row_ids=[row for meta in metas for row in meta.row_ids],
        tags=[dict(tags) for meta in metas for tags in meta.tags],
        lengths={
            name: [length for meta in metas for length in meta.lengths[name]]
            for name in first.lengths
            if all(name in meta.lengths for meta in metas)
        },
        lease_ids=[lease for meta in metas for lease in meta.lease_ids],
        extra_info=joined_extra_info(meta.extra_info for meta in metas),
        _schemas=schemas,
        _ready=[ready for meta in metas for ready in meta._ready or [True] * len(meta)],
        _put_fields=[name for name in first._put_fields if all(name in _fields_of(meta) for meta in metas)],
        _has_new_tags=any(meta._has_new_tags for meta in metas),
    )
