"""`QueueClient`: the calls that producers and consumers make."""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar

from msgspec import Meta

from shoal.errors import ConfigError, DataError, QueueClosedError, UsageError
from shoal.queue import _protocol as p
from shoal.queue._checks import checked_name, checked_number, checked_tags, checked_timeout, key_list, key_of, paths_of
from shoal.queue._client.async_calls import async_version
from shoal.queue._client.batch_meta import BatchMeta, Key, meta_of, rows_of
from shoal.queue._client.samplers import Sampler, take_batch
from shoal.queue._client.snapshot import save_snapshot
from shoal.queue._client.transport import Transport
from shoal.queue._stats import QueueStats, TaskStatus

if TYPE_CHECKING:
    from tensordict import TensorDict

Tags = Mapping[str, Any] | Sequence[Mapping[str, Any]]
_Answer = TypeVar("_Answer")
_BatchSize = Annotated[int, Meta(ge=1, le=p.MAX_ROWS)]
_PUT_TIMEOUT_S = 600.0
_reopening: dict[int, threading.Lock] = {}  # by process, since a lock may be held at a fork


def connect(address: str, transport: Literal["auto", "tcp"] = "auto") -> "QueueClient":
    """Connect to the queue whose `SampleQueue.address` is given.

    With `transport="auto"`, shards on this host are reached through shared memory. "tcp" uses TCP for all of them.
    """
    return QueueClient(address, transport)


class QueueClient:
    """A connection to a queue. Make one with `connect`. When it is closed, its leases end.

    Any thread may use it, and every method has an `async_` version. In a forked child, or after it is unpickled, it is
    a new client of the same queue.
    """

    # A generator may close a client while Python exits. No answer could come then, and this module may be empty.
    _is_exiting = staticmethod(sys.is_finalizing)

    def __init__(self, address: str, transport: Literal["auto", "tcp"] = "auto") -> None:
        if transport not in ("auto", "tcp"):
            raise ConfigError(f"transport must be 'auto' or 'tcp', not {transport!r}.")
        self._address, self._transport_name = address, transport
        self._open()

    def put(
        self,
        data: "TensorDict | Mapping[str, Any]",
        partition_id: str | None = None,
        metadata: BatchMeta | None = None,
        *,
        tags: Tags | None = None,
        timeout: float | None = _PUT_TIMEOUT_S,
    ) -> BatchMeta:
        """Add rows to a partition, or add or replace columns of existing rows. The whole put appears at once.

        Args:
            data: Tensors, nested tensors and lists of JSON-like objects, with rows along the first dimension.
            partition_id: The partition that gets the new rows. It is created by its first put.
            metadata: The existing rows that get these columns, in place of `partition_id`.
            tags: Small values that samplers can see: one dict for all the rows, or one for each.
            timeout: How many seconds to wait for room. None waits for ever.

        Returns:
            The rows' meta. If `metadata` was given, the result has the same lease, and the new fields too.
        """
        target = None if metadata is None else rows_of(metadata)
        if target is None and partition_id is None:
            raise UsageError("put needs partition_id= for new rows, or metadata= for new columns.")
        if target is not None and partition_id not in (None, target.partition):
            raise UsageError(f"This meta's rows are in {target.partition!r}, not in {partition_id!r}.")
        partition = _partition(partition_id if target is None else target.partition)
        put = p.Reserve(partition, 0, [], checked_timeout("timeout", timeout), target)
        batch = self._put(put, data, tags)
        if metadata is None or metadata.data_fields is None:
            return meta_of(batch)
        added = [key_of(column.field) for column in put.columns]
        batch.lengths = list(metadata.lengths.values())
        return meta_of(batch, list(dict.fromkeys([*metadata.lengths, *metadata.data_fields, *added])))

    def get_meta(
        self,
        data_fields: Iterable[Key],
        batch_size: int,
        partition_id: str,
        task_name: str = "default",
        timeout: float | None = None,
        *,
        sampler: Sampler | Sequence[Sampler] | None = None,
    ) -> BatchMeta:
        """Wait for `batch_size` rows that have `data_fields` and that the task has not had yet, and lease them.

        The oldest rows come first, unless `sampler` says otherwise. The last batch of a sealed partition may be short.

        Raises:
            QueueTimeoutError: No batch came within `timeout` seconds.
            EndOfPartition: The partition is sealed, and the task has had all its rows.
        """
        paths, count = paths_of(data_fields), checked_number("batch_size", batch_size, _BatchSize)
        query = p.Query(_partition(partition_id), checked_name("task_name", task_name), paths)
        take = p.Take(query, count, checked_timeout("timeout", timeout))
        return take_batch(self._transport.link, take, sampler)

    def get_data(self, metadata: BatchMeta, data_fields: Iterable[Key] | None = None) -> "TensorDict":
        """Read the rows' values onto the CPU. You may change them, and they stay valid whatever happens to the queue.

        Raises:
            StaleMetaError: Some of the rows have been cleared.
            RowsLostError: Some of the rows were on a shard that has been lost.
        """
        from shoal.queue._client.values import decode

        rows = rows_of(metadata)
        fields = metadata.data_fields if data_fields is None else data_fields
        paths = None if fields is None else paths_of(fields)
        located, buffers = self._transport.get(p.Locate(rows, paths, borrow=self._transport_name == "auto"))
        return decode(len(metadata), located.fields, located.segments, buffers)

    def ack(self, metadata: BatchMeta) -> None:
        """Mark these rows as done for their task. If any lease has ended, raise `StaleMetaError` and mark none."""
        self._call(p.Ack(rows_of(metadata)))

    def release(self, metadata: BatchMeta, *, failed: bool = True) -> None:
        """End the lease, so that these rows are offered again. If `failed`, this counts towards `max_attempts`."""
        self._call(p.Release(rows_of(metadata), bool(failed)))

    def seal(self, partition_id: str) -> None:
        """Declare that the partition will get no more rows. Its rows may still get new columns."""
        self._call(p.Seal(_partition(partition_id)))

    def clear_samples(self, metadata: BatchMeta) -> None:
        """Remove these rows, for every task, and free their room."""
        self._call(p.Clear(rows_of(metadata)))

    def clear_dropped(self, partition_id: str, task_name: str = "default") -> int:
        """Remove the rows that a task has set aside or found too stale, for every task. Return how many."""
        return self._call(p.ClearDropped(_partition(partition_id), checked_name("task_name", task_name)), int)

    def clear_partition(self, partition_id: str) -> None:
        """Remove a partition, with its rows, tasks and seal."""
        self._call(p.ClearPartition(_partition(partition_id)))

    def list_partitions(self) -> list[str]:
        """Return the partitions' ids, the oldest first."""
        return self._call(p.ListPartitions(), list[str])

    def task_status(self, partition_id: str, task_name: str = "default") -> TaskStatus:
        """Count the partition's rows that are waiting, leased, acknowledged or set aside in one task."""
        return self._call(p.GetStatus(_partition(partition_id), checked_name("task_name", task_name)), TaskStatus)

    def reset_task(self, partition_id: str, task_name: str = "default", *, only_set_aside: bool = False) -> None:
        """End the task's leases and offer it every row again. With `only_set_aside`, offer just those rows again."""
        self._call(p.Reset(_partition(partition_id), checked_name("task_name", task_name), bool(only_set_aside)))

    def kv_put(
        self,
        keys: str | Iterable[str],
        data: "TensorDict | Mapping[str, Any]",
        partition_id: str,
        *,
        tags: Tags | None = None,
        timeout: float | None = _PUT_TIMEOUT_S,
    ) -> BatchMeta:
        """Put a row under each key. If a key already has a row, add to or replace that row's fields and tags."""
        put = p.Reserve(_partition(partition_id), 0, [], checked_timeout("timeout", timeout), keys=[*_keys(keys)])
        return meta_of(self._put(put, data, tags))

    def kv_get(
        self, keys: str | Iterable[str], partition_id: str, data_fields: Iterable[Key] | None = None
    ) -> "TensorDict":
        """Read the row of each key, without leasing it. An unknown key raises `StaleMetaError`."""
        batch = self._call(p.FindKeys(_partition(partition_id), _keys(keys)), p.Batch)
        return self.get_data(meta_of(batch), data_fields)

    def kv_list(self, partition_id: str, tags: Mapping[str, Any] | None = None) -> dict[str, dict[str, Any]]:
        """Return the keys whose rows have these tags, each with all of its row's tags."""
        return self._call(p.ListKeys(_partition(partition_id), checked_tags(tags or {})), dict[str, p.Tags])

    def kv_delete(self, keys: str | Iterable[str], partition_id: str) -> None:
        """Remove the rows of these keys. An unknown key is ignored."""
        self._call(p.DeleteKeys(_partition(partition_id), _keys(keys)))

    def stats(self) -> QueueStats:
        """Return the queue's counters, and the state of its shards and tasks."""
        return self._call(p.GetStats(), QueueStats)

    def snapshot(self, path: str | os.PathLike[str]) -> None:
        """Write the queue as it is now into one file, atomically. Other calls wait while its rows are listed."""
        save_snapshot(self._transport, Path(path).expanduser())

    def close(self) -> None:
        """End this client's leases without counting a failure, and make its waiting calls raise."""
        self._close(failed=False)

    async_put = async_version(put)
    async_get_meta = async_version(get_meta)
    async_get_data = async_version(get_data)
    async_ack = async_version(ack)
    async_release = async_version(release)
    async_seal = async_version(seal)
    async_clear_samples = async_version(clear_samples)
    async_clear_dropped = async_version(clear_dropped)
    async_clear_partition = async_version(clear_partition)
    async_list_partitions = async_version(list_partitions)
    async_task_status = async_version(task_status)
    async_reset_task = async_version(reset_task)
    async_kv_put = async_version(kv_put)
    async_kv_get = async_version(kv_get)
    async_kv_list = async_version(kv_list)
    async_kv_delete = async_version(kv_delete)
    async_stats = async_version(stats)
    async_snapshot = async_version(snapshot)
    async_close = async_version(close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # GeneratorExit counts as a failure, because that is how a generator sees an exception in the loop it feeds.
        self._close(failed=kind is not None and not issubclass(kind, EOFError | KeyboardInterrupt))

    def __reduce__(self) -> tuple[Any, ...]:
        return QueueClient, (self._address, self._transport_name)

    def _open(self) -> None:
        self._current = Transport(self._address, local=self._transport_name == "auto")
        self._goodbye = weakref.finalize(self, self._current.link.post, p.Goodbye(failed=True))
        self._goodbye.atexit = False

    def _close(self, *, failed: bool) -> None:
        if not self._is_exiting() and self._goodbye.detach() and self._current.pid == os.getpid():
            with contextlib.suppress(QueueClosedError):
                self._current.link.call(p.Goodbye(failed))

    @property
    def _transport(self) -> Transport:
        if not self._goodbye.alive:
            raise QueueClosedError("This client has been closed. Make another with connect().")
        if self._current.pid != os.getpid():
            with _reopening.setdefault(os.getpid(), threading.Lock()):
                if self._current.pid != os.getpid():
                    self._open()
        return self._current

    def _call(self, body: p.Body, kind: type[_Answer] | None = None) -> _Answer:
        answer: _Answer = self._transport.link.call(body, kind)
        return answer

    def _put(self, put: p.Reserve, data: Any, tags: Tags | None) -> p.Batch:
        """Fill in the request's rows, columns and tags, and carry it out."""
        from shoal.queue._client.values import encode

        put.rows, put.columns, buffers = encode(data)
        if tags is not None:
            put.tags = [*map(checked_tags, tags)] if isinstance(tags, list | tuple) else [checked_tags(tags)] * put.rows
        ids = None if put.target is None else put.target.ids
        for name, given in (("metadata", ids), ("keys", put.keys), ("tags", put.tags)):
            if given is not None and len(given) != put.rows:
                raise DataError(f"This put has {put.rows} rows of data, but {len(given)} in its {name}.")
        return self._transport.put(put, buffers)


def _partition(name: object) -> str:
    return checked_name("partition_id", name)


def _keys(keys: str | Iterable[str]) -> list[str]:
    return [checked_name("A key", key) for key in key_list(keys)]
