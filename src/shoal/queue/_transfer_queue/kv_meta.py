"""`KVBatchMeta`, which refers to rows by their keys."""

import copy
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from shoal.errors import DataError, UsageError
from shoal.queue._client import even_slices, joined_extra_info


@dataclass
class KVBatchMeta:
    """Some keys of one partition. `kv_put` and `kv_batch_put` return one, and `kv_batch_get_by_meta` reads it.

    Attributes:
        keys: The rows' keys.
        tags: Each row's tags.
        partition_id: The partition that the rows are in.
        fields: The fields to read. None means every field that all the rows have.
        extra_info: Your own notes on the whole batch. They are not stored in the queue.
    """

    keys: list[str] = field(default_factory=list)
    tags: list[dict[str, Any]] = field(default_factory=list)
    partition_id: str | None = None
    fields: list[str] | None = None
    extra_info: dict[str, Any] | None = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.keys) != len(self.tags):
            raise DataError(f"keys and tags must have the same length, not {len(self.keys)} and {len(self.tags)}.")
        for what, names in (("keys", self.keys), ("fields", self.fields or [])):
            if len(set(names)) < len(names):
                raise DataError(f"A meta cannot have duplicated {what}: {names!r:.200}.")
        self.tags, self.extra_info = copy.deepcopy(self.tags), copy.deepcopy(self.extra_info)

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def size(self) -> int:
        """The number of keys."""
        return len(self)

    def select_keys(self, keys_to_select: Iterable[str]) -> "KVBatchMeta":
        """Return a meta of these keys, in this order."""
        keys, tags = list(keys_to_select), dict(zip(self.keys, self.tags, strict=True))
        if missing := [key for key in keys if key not in tags]:
            raise UsageError(f"The keys {missing!r:.200} were not found in this meta.")
        return dataclasses.replace(self, keys=keys, tags=[tags[key] for key in keys])

    def reorder(self, indexes: Iterable[int]) -> None:
        """Put this meta's keys in the order of these positions."""
        if len(order := list(indexes)) != len(self):
            raise DataError(f"reorder needs a position for each of the {len(self)} keys, not {len(order)}.")
        ordered = self.select_keys(self.keys[index] for index in order)
        self.keys, self.tags = ordered.keys, ordered.tags

    def chunk(self, chunks: int) -> list["KVBatchMeta"]:
        """Split into that many consecutive parts, whose sizes differ by at most one. The longer parts come first."""
        parts = even_slices(len(self), chunks)
        return [dataclasses.replace(self, keys=self.keys[part], tags=self.tags[part]) for part in parts]

    @classmethod
    def concat(cls, data: Iterable["KVBatchMeta"]) -> "KVBatchMeta":
        """Join metas of the same partition and fields. Empty ones are skipped."""
        if not (metas := [meta for meta in data if meta]):
            return cls()
        first = metas[0]
        if any(meta.fields is not None and set(meta.fields) != set(first.fields or ()) for meta in metas):
            raise DataError("Field names do not match, and concat needs the same in each meta.")
        if any(meta.partition_id != first.partition_id for meta in metas):
            raise DataError("Partitions do not match, and concat needs the same in each meta.")
        keys, tags = [key for meta in metas for key in meta.keys], [tags for meta in metas for tags in meta.tags]
        return cls(keys, tags, first.partition_id, first.fields, joined_extra_info(m.extra_info for m in metas) or None)
