"""`BatchMeta`, which refers to rows of the queue without holding their data."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from shoal.errors import UsageError
from shoal.queue import _protocol as p

Key = str | tuple[str, ...]


@dataclass(frozen=True)
class BatchMeta:
    """Some rows of one partition, without their data. It is small, pickles, and holds no secret.

    Index it with a number, a slice or a list of numbers, and join with `+`.

    Attributes:
        partition_id: The partition that the rows are in.
        task_name: The task that has leased the rows, or None for the meta of a put.
        data_fields: The fields that `get_data` reads. None means every field that all the rows have.
        row_ids: Each row's id. The queue never uses an id twice.
        tags: Each row's tags.
        lengths: For each field given to `get_meta`, each row's first dimension. For an object, it is the size in bytes.
        queue_id: Tells the rows' queue from any other. It changes with a restore.
        lease_ids: The lease under which each row was taken, or 0.
    """

    partition_id: str
    task_name: str | None
    data_fields: list[Key] | None
    row_ids: list[int]
    tags: list[dict[str, Any]] = field(repr=False)
    lengths: dict[Key, list[int]] = field(repr=False)
    queue_id: str = field(repr=False)
    lease_ids: list[int] = field(repr=False)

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
        return dataclasses.replace(
            self,
            row_ids=[self.row_ids[one] for one in chosen],
            tags=[self.tags[one] for one in chosen],
            lengths={name: [lengths[one] for one in chosen] for name, lengths in self.lengths.items()},
            lease_ids=[self.lease_ids[one] for one in chosen],
        )

    def __iter__(self) -> Iterator["BatchMeta"]:
        return (self[index] for index in range(len(self)))

    def __add__(self, other: "BatchMeta") -> "BatchMeta":
        return BatchMeta.concat([self, other])

    def chunk(self, count: int) -> list["BatchMeta"]:
        """Split into `count` consecutive parts, whose sizes differ by at most one. The longer parts come first."""
        if count < 1:
            raise UsageError(f"A meta is cut into 1 or more chunks, not {count}.")
        size, extra = divmod(len(self), count)
        return [self[n * size + min(n, extra) : (n + 1) * size + min(n + 1, extra)] for n in range(count)]

    @staticmethod
    def concat(metas: Iterable["BatchMeta"]) -> "BatchMeta":
        """Join metas of the same partition and task. The result has the fields that they have in common."""
        metas = list(metas)
        if len({(meta.queue_id, meta.partition_id, meta.task_name) for meta in metas}) != 1:
            raise UsageError("Give one or more metas, all of the same queue, partition and task.")
        named = [meta.data_fields for meta in metas if meta.data_fields is not None]
        return dataclasses.replace(
            metas[0],
            data_fields=[name for name in named[0] if all(name in names for names in named)] if named else None,
            row_ids=[row for meta in metas for row in meta.row_ids],
            tags=[tags for meta in metas for tags in meta.tags],
            lengths={
                name: [length for meta in metas for length in meta.lengths[name]]
                for name in metas[0].lengths
                if all(name in meta.lengths for meta in metas)
            },
            lease_ids=[lease for meta in metas for lease in meta.lease_ids],
        )


def meta_of(batch: p.Batch, fields: list[Key] | None = None) -> BatchMeta:
    rows, tags = batch.rows, [tags or {} for tags in batch.tags]
    lengths = dict(zip(fields or (), batch.lengths, strict=False))
    return BatchMeta(rows.partition, rows.task, fields, rows.ids, tags, lengths, rows.queue, rows.leases)


def rows_of(meta: BatchMeta) -> p.Rows:
    if not isinstance(meta, BatchMeta):
        raise UsageError(f"Give the meta that put or get_meta returned, not a {type(meta).__name__}.")
    return p.Rows(meta.queue_id, meta.partition_id, meta.task_name, meta.row_ids, meta.lease_ids)
