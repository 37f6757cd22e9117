"""What `QueueClient` and `TransferQueueClient` share: the connection, and the calls that mean the same in both."""

import contextlib
import logging
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from msgspec import Meta

from shoal.errors import ConfigError, DataError, QueueClosedError, UsageError
from shoal.queue import _protocol as p
from shoal.queue._checks import checked_name, checked_number, key_list, paths_of
from shoal.queue._client.async_calls import async_version
from shoal.queue._client.batch_meta import BatchMeta, Key, described_meta, meta_of, rows_of, with_schemas
from shoal.queue._client.objects import encode_tags
from shoal.queue._client.schemas import blank_schema
from shoal.queue._client.transport import Transport
from shoal.queue._stats import QueueStats, TaskStatus

if TYPE_CHECKING:
    from tensordict import TensorDict
    from torch import Tensor

Tags = Mapping[str, Any] | Sequence[Mapping[str, Any]]
MODES = ("fetch", "force_fetch", "insert")
PUT_TIMEOUT_S = 600.0
_Answer = TypeVar("_Answer")
_BatchSize = Annotated[int, Meta(ge=1, le=p.MAX_ROWS)]
_reopening: dict[int, threading.Lock] = {}  # by process, since a lock may be held at a fork
_log = logging.getLogger("shoal")


class BaseClient:
    # A generator may close a client while Python exits. No answer could come then, and this module may be empty.
    _is_exiting = staticmethod(sys.is_finalizing)
    _is_known_to_ack = False
    _expected_rows = 0  # until a partition has had this many rows, the missing ones count as not produced or consumed

    def __init__(self, address: str, transport: Literal["auto", "tcp"] = "auto") -> None:
        if transport not in ("auto", "tcp"):
            raise ConfigError(f"transport must be 'auto' or 'tcp', not {transport!r}.")
        self._address, self._transport_name = address, transport
        self._open()

    def ack(self, metadata: BatchMeta) -> None:
        """Mark these rows as done for their task. If any lease has ended, raise `StaleMetaError` and mark none."""
        self._is_known_to_ack = True
        self._call(p.Ack(rows_of(metadata)))

    def release(self, metadata: BatchMeta, *, failed: bool = True) -> None:
        """End the lease, so that these rows are offered again. If `failed`, this counts towards `max_attempts`."""
        self._is_known_to_ack = True
        self._call(p.Release(rows_of(metadata), bool(failed)))

    def task_status(self, partition_id: str, task_name: str = "default") -> TaskStatus:
        """Count the partition's rows that are waiting, leased, acknowledged or set aside in one task."""
        return self._call(p.GetStatus(partition_name(partition_id), checked_name("task_name", task_name)), TaskStatus)

    def stats(self) -> QueueStats:
        """Return the queue's counters, and the state of its shards and tasks."""
        return self._call(p.GetStats(), QueueStats)

    def get_partition_list(self) -> list[str]:
        """Return the partitions' ids, the oldest first."""
        return self._call(p.ListPartitions(), list[str])

    def set_custom_meta(self, metadata: BatchMeta) -> None:
        """Replace the rows' tags in the queue with those that the meta has."""
        if (rows := rows_of(metadata, leased=False)).ids:
            self._put(p.Reserve(rows.partition, 0, [], PUT_TIMEOUT_S, rows, replaces_tags=True), None, metadata.tags)

    def reset_consumption(self, partition_id: str, task_name: str | None = None) -> bool:
        """Offer every row to the task again, or with no `task_name` to every task. Return True."""
        task = None if task_name is None else checked_name("task_name", task_name)
        self._call(p.Reset(partition_name(partition_id), task, only_set_aside=False))
        return True

    def get_consumption_status(self, task_name: str, partition_id: str) -> "tuple[Tensor | None, Tensor | None]":
        """Return the rows' ids, and for each 1 if the task has taken it. With no such partition, both are None."""
        flags = self._flags(partition_id, task_name, [])
        return (None, None) if flags is None else _as_tensors(flags.ids, flags.taken)

    def check_consumption_status(self, task_name: str, partition_id: str) -> bool:
        """Return whether the partition has rows, and the task has taken them all. Leased rows count as taken."""
        if self.task_status(partition_id, task_name).waiting:
            return False
        flags = self._flags(partition_id, task_name, [])
        return flags is not None and bool(flags.taken) and all(flags.taken)

    def get_production_status(
        self, data_fields: Iterable[Key], partition_id: str
    ) -> "tuple[Tensor | None, Tensor | None]":
        """Return the rows' ids, and a table of rows by fields with 1 for each value that has been put.

        Both are None if no row has one of the fields.
        """
        flags = self._flags(partition_id, "", paths_of(data_fields))
        if flags is None or not flags.present or not all(map(any, flags.present)):
            return None, None
        return _as_tensors(flags.ids, list(zip(*flags.present, strict=True)))

    def check_production_status(self, data_fields: Iterable[Key], partition_id: str) -> bool:
        """Return whether the partition has rows, and each has all these fields."""
        flags = self._flags(partition_id, "", paths_of(data_fields))
        return flags is not None and bool(flags.ids and flags.present) and all(map(all, flags.present))

    def kv_retrieve_meta(self, keys: str | Iterable[str], partition_id: str, create: bool = False) -> BatchMeta:
        """Return a meta of these keys' rows, with no lease, and with the fields that all of them have.

        An unknown key is left out, with a warning. With `create`, it gets a new row that has no fields.
        """
        if not (names := key_names(keys)):
            raise DataError("keys is an empty list. Give at least one key.")
        if create:
            self._put(p.Reserve(partition_name(partition_id), 0, [], PUT_TIMEOUT_S, keys=[*names]), None, None)
        found = self._describe(partition_id, None, keys=names)
        if found is None or len(found.keys) < len(names):
            missing = sorted(set(names).difference(found.keys if found else ()))
            _log.warning("%r has no key %s, so that is left out.", partition_id, ", ".join(map(repr, missing[:20])))
        return BatchMeta.empty() if found is None else described_meta(found)

    def kv_retrieve_keys(self, global_indexes: int | Iterable[int], partition_id: str) -> list[str]:
        """Return the key of each of these rows. Raise `UsageError` if one has none."""
        if not (ids := [*map(int, key_list(global_indexes))]):
            raise DataError("global_indexes is an empty list. Give at least one.")
        found = self._describe(partition_id, [], ids=ids)
        if len(keys := [key for key in (found.keys if found else ()) if key is not None]) < len(ids):
            raise UsageError(f"Some of the rows {ids!r:.80} of {partition_id!r} have no key, or have been cleared.")
        return keys

    async_ack = async_version(ack)
    async_release = async_version(release)
    async_task_status = async_version(task_status)
    async_stats = async_version(stats)
    async_get_partition_list = async_version(get_partition_list)
    async_set_custom_meta = async_version(set_custom_meta)
    async_reset_consumption = async_version(reset_consumption)
    async_get_consumption_status = async_version(get_consumption_status)
    async_check_consumption_status = async_version(check_consumption_status)
    async_get_production_status = async_version(get_production_status)
    async_check_production_status = async_version(check_production_status)
    async_kv_retrieve_meta = async_version(kv_retrieve_meta)
    async_kv_retrieve_keys = async_version(kv_retrieve_keys)

    def _open(self) -> None:
        self._current = Transport(self._address, local=self._transport_name == "auto")
        self._goodbye = weakref.finalize(self, self._current.link.post, p.Goodbye(failed=True))
        self._goodbye.atexit = False

    def _close(self, *, failed: bool, acks: bool = False) -> None:
        if not self._is_exiting() and self._goodbye.detach() and self._current.pid == os.getpid():
            with contextlib.suppress(QueueClosedError):
                returned = self._current.link.call(p.Goodbye(failed, acks), int)
                if returned and not failed and not self._is_known_to_ack:
                    _log.warning(
                        "This client never called ack, so the %d rows that it took are offered again. Call ack(meta) "
                        "once you are done with a batch, or use get_client(), which needs no ack.",
                        returned,
                    )

    @property
    def _transport(self) -> Transport:
        if not self._goodbye.alive:
            raise QueueClosedError("This client has been closed. Make another with connect(), or with init().")
        if self._current.pid != os.getpid():
            with _reopening.setdefault(os.getpid(), threading.Lock()):
                if self._current.pid != os.getpid():
                    self._open()
        return self._current

    def _call(self, body: p.Body, kind: type[_Answer] | None = None) -> _Answer:
        answer: _Answer = self._transport.link.call(body, kind)
        return answer

    def _put(self, put: p.Reserve, data: Any, tags: Tags | None, *, by_rows: bool = False) -> p.Batch:
        """Fill in the request's rows, columns and tags, and carry it out. Rows that it names need no data."""
        ids = None if put.target is None else put.target.ids
        if (named := put.keys if ids is None else ids) is not None and (data is None or _has_no_fields(data)):
            put.rows, buffers = len(named), list[Any]()
        else:
            from shoal.queue._client.values import encode

            put.rows, put.columns, buffers = encode(data, by_rows=by_rows)
        if tags is not None:
            put.tags = [*map(encode_tags, tags)] if isinstance(tags, list | tuple) else [encode_tags(tags)] * put.rows
        for name, given in (("metadata", ids), ("keys", put.keys), ("tags", put.tags)):
            if given is not None and len(given) != put.rows:
                raise DataError(f"This put has {put.rows} rows of data, but {len(given)} in its {name}.")
        return self._transport.put(put, buffers)

    def _read(self, metadata: BatchMeta, fields: Iterable[Key] | None, *, jagged: bool = False) -> "TensorDict":
        from shoal.queue._client.values import decode

        paths = None if fields is None else paths_of(fields)
        located, buffers = self._transport.get(p.Locate(rows_of(metadata), paths, self._transport_name == "auto"))
        return decode(len(metadata), located.fields, located.segments, buffers, jagged=jagged)

    def _get_unleased(self, mode: str, data_fields: Iterable[Key], batch_size: int, partition_id: str) -> BatchMeta:
        """Carry out a `get_meta` whose mode is not "fetch"."""
        paths = paths_of(data_fields)
        if mode == "insert":
            put = p.Reserve(partition_name(partition_id), row_count(batch_size), [], PUT_TIMEOUT_S)
            schemas = {path[0]: blank_schema() for path in paths}
            return with_schemas(meta_of(self._transport.put(put, [])), schemas, are_ready=False)
        if mode != "force_fetch":
            raise ConfigError(f"get_meta does not support mode={mode!r:.80}. The modes are {', '.join(MODES)}.")
        if (found := self._describe(partition_id, paths)) is None:
            raise UsageError(f"The partition {partition_id!r} was not found. A put creates it.")
        return described_meta(found)

    def _describe(self, partition_id: str, fields: list[p.Field] | None, **rows: Any) -> p.Description | None:
        request = p.Describe(partition_name(partition_id), fields, **rows)
        found: p.Description | None = self._transport.link.call(request, p.Description | None)
        return found

    def _flags(self, partition_id: str, task_name: str, fields: list[p.Field]) -> p.Flags | None:
        request = p.GetFlags(partition_name(partition_id), checked_name("task_name", task_name), fields)
        flags: p.Flags | None = self._transport.link.call(request, p.Flags | None)
        if flags is not None and (missing := self._expected_rows - flags.positions) > 0:
            flags.ids += [-1] * missing
            for column in (flags.taken, *flags.present):
                column += [False] * missing
        return flags


def partition_name(name: object) -> str:
    return checked_name("partition_id", name)


def key_names(keys: str | Iterable[str]) -> list[str]:
    return [checked_name("A key", key) for key in key_list(keys)]


def row_count(batch_size: object) -> int:
    return int(checked_number("batch_size", batch_size, _BatchSize))


def _has_no_fields(data: Any) -> bool:
    return hasattr(data, "keys") and not any(True for _ in data.keys())  # noqa: SIM118 - a TensorDict yields its rows


def _as_tensors(ids: list[int], flags: Sequence[Any]) -> "tuple[Tensor, Tensor]":
    import torch

    return torch.tensor(ids, dtype=torch.int64, device="cpu"), torch.tensor(flags, dtype=torch.int8, device="cpu")
