"""The calls that producers and consumers make."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from shoal.errors import ConfigError, DataError, QueueClosedError, UsageError
from shoal.queue import _protocol as p
from shoal.queue._client.arguments import (
    checked_count,
    checked_name,
    checked_seconds,
    checked_tags,
    key_of,
    listed_keys,
    path_of,
)
from shoal.queue._client.async_calls import twin
from shoal.queue._client.meta import BatchMeta, Key, meta_of, rows_of
from shoal.queue._client.samplers import Sampler, Sampling
from shoal.queue._client.session import Session
from shoal.queue._client.snapshot import save_snapshot
from shoal.queue._stats import QueueStats, TaskStatus

if TYPE_CHECKING:
    from tensordict import TensorDict

Tags = Mapping[str, Any] | Sequence[Mapping[str, Any]]
_PUT_TIMEOUT_S = 600.0
_reopening: dict[int, threading.Lock] = {}  # by process, since a lock may be held at a fork


def connect(address: str, transport: Literal["auto", "tcp"] = "auto") -> "QueueClient":
    """A client of the queue at `address`. With "auto", shards on this host are reached through shared memory."""
    return QueueClient(address, transport)


class QueueClient:
    """Any thread may use it, and each call has an `async_` twin. Its leases end when it does.

    In a forked child, or once unpickled, it is a new client of the same queue.
    """

    def __init__(self, address: str, transport: Literal["auto", "tcp"] = "auto") -> None:
        if transport not in ("auto", "tcp"):
            raise ConfigError(f"transport must be 'auto' or 'tcp', not {transport!r}.")
        self._address, self._transport = address, transport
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
        """Add rows to a partition, or with `metadata`, add or replace columns of those rows. All appear at once.

        Args:
            data: Tensors, nested tensors and lists of JSON-like objects, with rows along the first dimension.
            tags: Small values that samplers can see: one dict for all the rows, or one for each.
            timeout: How long to wait for room.

        Returns:
            The rows' meta. If `metadata` was given, it has the same lease, and the new fields too.
        """
        if metadata is None:
            if partition_id is None:
                raise UsageError("put needs partition_id= for new rows, or metadata= for new columns.")
            return self._put(data, partition_id, tags, timeout)
        target = rows_of(metadata)
        if partition_id not in (None, metadata.partition_id):
            raise UsageError(f"This meta's rows are in {metadata.partition_id!r}, not in {partition_id!r}.")
        return self._put(data, target.partition, tags, timeout, metadata=metadata)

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
        """Wait for rows that have these fields and that the task has not had, and lease them.

        The last batch of a sealed partition may be short.

        Raises:
            TimeoutError: No batch came in time.
            EndOfPartition: The partition is sealed, and the task has had all of it.
        """
        paths = [*map(path_of, listed_keys(data_fields))]
        fields, count = [*map(key_of, paths)], checked_count("batch_size", batch_size, p.MAX_ROWS)
        query = p.Query(_partition(partition_id), checked_name("task_name", task_name), paths)
        sampling, timeout = Sampling(query, count, sampler), checked_seconds("timeout", timeout)
        if sampling.chooser is None:
            batch = self._session.take(query, count, timeout)
        else:
            batch = self._session.choose(query, count, timeout, sampling.chooser, fields)
        return sampling.arrange(meta_of(batch, fields))

    def get_data(self, metadata: BatchMeta, data_fields: Iterable[Key] | None = None) -> "TensorDict":
        """The rows' values, on the CPU. They are the caller's own, and stay valid whatever becomes of the queue.

        Raises:
            StaleMetaError: Some of the rows have been cleared.
            RowsLostError: Some were on a shard that has been lost.
        """
        from shoal.queue._client.values import decode

        rows = rows_of(metadata)
        fields = metadata.data_fields if data_fields is None else listed_keys(data_fields)
        paths = None if fields is None else [*map(path_of, fields)]
        located, buffers = self._session.read(p.Locate(rows, paths, borrow=self._transport == "auto"))
        return decode(len(metadata), located.fields, located.runs, buffers)

    def ack(self, metadata: BatchMeta) -> None:
        """Finish these rows for their task. If the lease on any is over, raises `StaleMetaError` and finishes none."""
        self._call(p.Ack(rows_of(metadata)))

    def release(self, metadata: BatchMeta, *, failed: bool = True) -> None:
        """Have these rows offered again. Each failure counts towards the queue's `max_attempts`."""
        self._call(p.Release(rows_of(metadata), bool(failed)))

    def seal(self, partition_id: str) -> None:
        """Say that no more rows will come. Columns still may."""
        self._call(p.Seal(_partition(partition_id)))

    def clear_samples(self, metadata: BatchMeta) -> None:
        """Remove these rows, for every task, and free their room."""
        self._call(p.Clear(rows_of(metadata)))

    def clear_dropped(self, partition_id: str, task_name: str = "default") -> int:
        """Remove the rows that a task has set aside or found too stale, for every task. Returns how many."""
        return int(self._call(p.ClearDropped(_partition(partition_id), checked_name("task_name", task_name)), int))

    def clear_partition(self, partition_id: str) -> None:
        """Remove a partition, with its rows, tasks and seal."""
        self._call(p.Drop(_partition(partition_id)))

    def list_partitions(self) -> list[str]:
        """Their ids, the oldest first."""
        return list(self._call(p.ListPartitions(), list[str]))

    def task_status(self, partition_id: str, task_name: str = "default") -> TaskStatus:
        """How many of the partition's rows are waiting, leased, acknowledged or set aside."""
        status: TaskStatus = self._call(
            p.GetStatus(_partition(partition_id), checked_name("task_name", task_name)), TaskStatus
        )
        return status

    def reset_task(self, partition_id: str, task_name: str = "default", *, only_set_aside: bool = False) -> None:
        """Offer the task every row again, ending its leases; or only those that it has set aside."""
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
        """Put a row under each key. Where a key has a row, its fields and tags are added to or replaced."""
        return self._put(data, partition_id, tags, timeout, keys=_keys(keys))

    def kv_get(
        self, keys: str | Iterable[str], partition_id: str, data_fields: Iterable[Key] | None = None
    ) -> "TensorDict":
        """A row for each key, with no lease. An unknown key raises `StaleMetaError`."""
        batch = self._call(p.Find(_partition(partition_id), _keys(keys)), p.Batch)
        return self.get_data(meta_of(batch), data_fields)

    def kv_list(self, partition_id: str, tags: Mapping[str, Any] | None = None) -> dict[str, dict[str, Any]]:
        """The keys whose rows have these tags, each with all its tags."""
        return dict(self._call(p.ListKeys(_partition(partition_id), checked_tags(tags or {})), dict[str, p.Tags]))

    def kv_delete(self, keys: str | Iterable[str], partition_id: str) -> None:
        """Remove the rows of those keys that have one."""
        self._call(p.Delete(_partition(partition_id), _keys(keys)))

    def stats(self) -> QueueStats:
        """The queue's counters."""
        stats: QueueStats = self._call(p.GetStats(), QueueStats)
        return stats

    def snapshot(self, path: str | os.PathLike[str]) -> None:
        """Write the queue as it is now into one file, which appears whole. Others wait while rows are listed."""
        save_snapshot(self._session, Path(path).expanduser())

    def close(self) -> None:
        """Give back this client's leases, and end the calls that it has waiting."""
        self._close(failed=False)

    async_put = twin(put)
    async_get_meta = twin(get_meta)
    async_get_data = twin(get_data)
    async_ack = twin(ack)
    async_release = twin(release)
    async_seal = twin(seal)
    async_clear_samples = twin(clear_samples)
    async_clear_dropped = twin(clear_dropped)
    async_clear_partition = twin(clear_partition)
    async_list_partitions = twin(list_partitions)
    async_task_status = twin(task_status)
    async_reset_task = twin(reset_task)
    async_kv_put = twin(kv_put)
    async_kv_get = twin(kv_get)
    async_kv_list = twin(kv_list)
    async_kv_delete = twin(kv_delete)
    async_stats = twin(stats)
    async_snapshot = twin(snapshot)
    async_close = twin(close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # To a generator, an exception in the loop that it feeds is a GeneratorExit.
        self._close(failed=kind is not None and not issubclass(kind, EOFError | KeyboardInterrupt))

    def __reduce__(self) -> tuple[Any, ...]:
        return QueueClient, (self._address, self._transport)

    def _open(self) -> None:
        self._current = Session(self._address, local=self._transport == "auto")
        self._goodbye = weakref.finalize(self, self._current.link.post, p.Bye(failed=True))
        self._goodbye.atexit = False

    def _close(self, *, failed: bool) -> None:
        if self._goodbye.detach() and self._current.pid == os.getpid():
            with contextlib.suppress(QueueClosedError):
                self._current.link.call(p.Bye(failed))

    @property
    def _session(self) -> Session:
        if not self._goodbye.alive:
            raise QueueClosedError("This client has been closed. Make another with connect().")
        if self._current.pid != os.getpid():
            with _reopening.setdefault(os.getpid(), threading.Lock()):
                if self._current.pid != os.getpid():
                    self._open()
        return self._current

    def _call(self, body: p.Body, kind: Any = None) -> Any:
        return self._session.link.call(body, kind)

    def _put(
        self,
        data: Any,
        partition_id: str,
        tags: Tags | None,
        timeout: float | None,
        *,
        metadata: BatchMeta | None = None,
        keys: list[str] | None = None,
    ) -> BatchMeta:
        from shoal.queue._client.values import encode

        rows, columns, buffers = encode(data)
        put = p.Reserve(_partition(partition_id), rows, columns, checked_seconds("timeout", timeout))
        put.target, put.keys = None if metadata is None else rows_of(metadata), None if keys is None else [*keys]
        if tags is not None:
            put.tags = [*map(checked_tags, tags)] if isinstance(tags, list | tuple) else [checked_tags(tags)] * rows
        for name, given in (("metadata", metadata), ("keys", keys), ("tags", put.tags)):
            if given is not None and len(given) != rows:
                raise DataError(f"This put has {rows} rows of data, but {len(given)} in its {name}.")
        batch = self._session.put(put, buffers)
        if metadata is None or metadata.data_fields is None:
            return meta_of(batch)
        added = [key_of(column.field) for column in columns]
        batch.lengths = list(metadata.lengths.values())
        return meta_of(batch, list(dict.fromkeys([*metadata.lengths, *metadata.data_fields, *added])))


def _partition(name: object) -> str:
    return checked_name("partition_id", name)


def _keys(keys: str | Iterable[str]) -> list[str]:
    return [checked_name("A key", key) for key in listed_keys(keys)]
