"""`QueueClient`: the calls that producers and consumers make."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, cast

from shoal._base import refuses
from shoal.errors import ConfigError, UsageError
from shoal.queue import _protocol as p
from shoal.queue._checks import checked_name, checked_timeout, key_of, paths_of
from shoal.queue._client.async_calls import async_version
from shoal.queue._client.base_client import MODES, PUT_TIMEOUT_S, BaseClient, Tags, key_names, partition_name, row_count
from shoal.queue._client.batch_meta import BatchMeta, Key, has_new_tags, meta_of, rows_of
from shoal.queue._client.objects import decode_tags, encode_tags
from shoal.queue._client.samplers import Sampler, take_batch
from shoal.queue._client.snapshot import save_snapshot

if TYPE_CHECKING:
    from tensordict import TensorDict

_Method = TypeVar("_Method", bound=Callable[..., Any])


def connect(address: str, transport: Literal["auto", "tcp"] = "auto") -> "QueueClient":
    """Connect to the queue whose `SampleQueue.address` is given.

    With `transport="auto"`, shards on this host are reached through shared memory. "tcp" uses TCP for all of them.
    """
    return QueueClient(address, transport)


def _refusing_mode_as_task(get_meta: _Method) -> _Method:
    """TransferQueue's fourth argument is a mode. Taken for a task's name, it would give other rows and no error."""

    @functools.wraps(get_meta)
    def checked(self: object, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) > 3 and isinstance(mode := arguments[3], str) and mode in MODES:
            raise ConfigError(
                f"A QueueClient's get_meta does not support {mode} as its fourth argument, which is the task's name. "
                f"Write mode={mode!r} or task_name={mode!r}. The client of get_client() has TransferQueue's order."
            )
        return get_meta(self, *arguments, **keywords)

    return cast(_Method, checked)


class QueueClient(BaseClient):
    """A connection to a queue. Make one with `connect`. When it is closed, its leases end.

    Any thread may use it, and every method has an `async_` version. In a forked child, or after it is unpickled, it is
    a new client of the same queue.
    """

    @refuses(data_parser="Call it on the data first.")
    def put(
        self,
        data: "TensorDict | Mapping[str, Any] | None",
        partition_id: str | None = None,
        metadata: BatchMeta | None = None,
        *,
        tags: Tags | None = None,
        timeout: float | None = PUT_TIMEOUT_S,
    ) -> BatchMeta:
        """Add rows to a partition, or add or replace columns of existing rows. The whole put appears at once.

        Args:
            data: Tensors, nested tensors and lists of objects, with rows along the first dimension. For existing rows
                it may be empty, to change only their tags.
            partition_id: The partition that gets the new rows. It is created by its first put.
            metadata: The existing rows that get these columns, in place of `partition_id`.
            tags: Small values that samplers can see: one dict for all the rows, or one for each.
            timeout: How many seconds to wait for room. None waits for ever.

        Returns:
            The rows' meta. If `metadata` was given, the result has the same lease, and the new fields too.
        """
        given: tuple[Any, Any] = partition_id, metadata
        if isinstance(given[0], BatchMeta) or isinstance(given[1], str):  # TransferQueue's order
            metadata, partition_id = given
        target = None if metadata is None else rows_of(metadata)
        if target is None and partition_id is None:
            raise UsageError("put needs partition_id= for new rows, or metadata= for new columns.")
        if target is not None and partition_id not in (None, target.partition):
            raise UsageError(f"This meta's rows are in {target.partition!r}, not in {partition_id!r}.")
        partition = partition_name(partition_id if target is None else target.partition)
        put = p.Reserve(partition, 0, [], checked_timeout("timeout", timeout), target)
        if metadata is not None and has_new_tags(metadata):
            metadata = metadata[:]
            metadata.update_custom_meta([tags] * len(metadata) if isinstance(tags, Mapping) else tags)
            tags, put.replaces_tags = metadata.tags, True
        batch = self._put(put, data, tags)
        added = [key_of(column.field) for column in put.columns]
        if metadata is None:
            return meta_of(batch, put_fields=added)
        if metadata.data_fields is None:
            meta = meta_of(batch, put_fields=[*metadata.field_names, *added])
        else:
            batch.lengths = list(metadata.lengths.values())
            meta = meta_of(batch, list(dict.fromkeys([*metadata.lengths, *metadata.data_fields, *added])))
        meta.extra_info = dict(metadata.extra_info)
        return meta

    @_refusing_mode_as_task
    @refuses(sampling_config=({}, "Give sampler= a function, or use the client of get_client()."))
    def get_meta(
        self,
        data_fields: Iterable[Key],
        batch_size: int,
        partition_id: str,
        task_name: str = "default",
        timeout: float | None = None,
        *,
        sampler: Sampler | Sequence[Sampler] | None = None,
        mode: Literal["fetch", "force_fetch", "insert"] = "fetch",
    ) -> BatchMeta:
        """Wait for `batch_size` rows that have `data_fields` and that the task has not had yet, and lease them.

        The oldest rows come first, unless `sampler` says otherwise. The last batch of a sealed partition may be short.

        The other two modes neither wait nor lease. "force_fetch" gives all the partition's rows, whatever `batch_size`
        is. "insert" adds `batch_size` rows with no fields, for a later put to fill in.

        Raises:
            QueueTimeoutError: No batch came within `timeout` seconds.
            EndOfPartition: The partition is sealed, and the task has had all its rows.
        """
        if mode != "fetch":
            if sampler is not None:
                raise ConfigError(f"get_meta does not support sampler with mode={mode!r}, which chooses no rows.")
            return self._get_unleased(mode, data_fields, batch_size, partition_id)
        paths, count = paths_of(data_fields), row_count(batch_size)
        query = p.Query(partition_name(partition_id), checked_name("task_name", task_name), paths)
        take = p.Take(query, count, checked_timeout("timeout", timeout))
        return take_batch(self._transport.link, take, sampler)

    def get_data(self, metadata: BatchMeta, data_fields: Iterable[Key] | None = None) -> "TensorDict":
        """Read the rows' values onto the CPU. You may change them, and they stay valid whatever happens to the queue.

        Raises:
            StaleMetaError: Some of the rows have been cleared.
            RowsLostError: Some of the rows were on a shard that has been lost.
        """
        return self._read(metadata, getattr(metadata, "data_fields", None) if data_fields is None else data_fields)

    def seal(self, partition_id: str) -> None:
        """Declare that the partition will get no more rows. Its rows may still get new columns."""
        self._call(p.Seal(partition_name(partition_id)))

    def clear_samples(self, metadata: BatchMeta) -> None:
        """Remove these rows, for every task, and free their room."""
        self._call(p.Clear(rows_of(metadata)))

    def clear_dropped(self, partition_id: str, task_name: str = "default") -> int:
        """Remove the rows that a task has set aside or found too stale, for every task. Return how many."""
        return self._call(p.ClearDropped(partition_name(partition_id), checked_name("task_name", task_name)), int)

    def clear_partition(self, partition_id: str) -> None:
        """Remove a partition, with its rows, tasks and seal."""
        self._call(p.ClearPartition(partition_name(partition_id)))

    def list_partitions(self) -> list[str]:
        """Return the partitions' ids, the oldest first."""
        return self.get_partition_list()

    def reset_task(self, partition_id: str, task_name: str = "default", *, only_set_aside: bool = False) -> None:
        """End the task's leases and offer it every row again. With `only_set_aside`, offer just those rows again."""
        self._call(p.Reset(partition_name(partition_id), checked_name("task_name", task_name), bool(only_set_aside)))

    def kv_put(
        self,
        keys: str | Iterable[str],
        data: "TensorDict | Mapping[str, Any] | None",
        partition_id: str,
        *,
        tags: Tags | None = None,
        timeout: float | None = PUT_TIMEOUT_S,
    ) -> BatchMeta:
        """Put a row under each key. If a key already has a row, add to or replace that row's fields and tags.

        To change only tags, give `{}` or None as `data`.
        """
        put = p.Reserve(
            partition_name(partition_id), 0, [], checked_timeout("timeout", timeout), keys=[*key_names(keys)]
        )
        batch = self._put(put, data, tags)
        return meta_of(batch, put_fields=[key_of(column.field) for column in put.columns])

    def kv_get(
        self, keys: str | Iterable[str], partition_id: str, data_fields: Iterable[Key] | None = None
    ) -> "TensorDict":
        """Read the row of each key, without leasing it. An unknown key raises `StaleMetaError`."""
        batch = self._call(p.FindKeys(partition_name(partition_id), key_names(keys)), p.Batch)
        return self.get_data(meta_of(batch), data_fields)

    def kv_list(self, partition_id: str, tags: Mapping[str, Any] | None = None) -> dict[str, dict[str, Any]]:
        """Return the keys whose rows have these tags, each with all of its row's tags."""
        found = self._call(p.ListKeys(partition_name(partition_id), encode_tags(tags or {})), dict[str, p.Tags])
        return {key: decode_tags(its_tags) for key, its_tags in found.items()}

    def kv_delete(self, keys: str | Iterable[str], partition_id: str) -> None:
        """Remove the rows of these keys. An unknown key is ignored."""
        self._call(p.DeleteKeys(partition_name(partition_id), key_names(keys)))

    def snapshot(self, path: str | os.PathLike[str]) -> None:
        """Write the queue as it is now into one file, atomically. Other calls wait while its rows are listed."""
        save_snapshot(self._transport, Path(path).expanduser())

    def close(self) -> None:
        """End this client's leases without counting a failure, and make its waiting calls raise."""
        self._close(failed=False)

    async_put = async_version(put)
    async_get_meta = async_version(get_meta)
    async_get_data = async_version(get_data)
    async_seal = async_version(seal)
    async_clear_samples = async_version(clear_samples)
    async_clear_dropped = async_version(clear_dropped)
    async_clear_partition = async_version(clear_partition)
    async_list_partitions = async_version(list_partitions)
    async_reset_task = async_version(reset_task)
    async_kv_put = async_version(kv_put)
    async_kv_get = async_version(kv_get)
    async_kv_list = async_version(kv_list)
    async_kv_delete = async_version(kv_delete)
    async_snapshot = async_version(snapshot)
    async_close = async_version(close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # GeneratorExit counts as a failure, because that is how a generator sees an exception in the loop it feeds.
        self._close(failed=kind is not None and not issubclass(kind, EOFError | KeyboardInterrupt))

    def __reduce__(self) -> tuple[Any, ...]:
        return QueueClient, (self._address, self._transport_name)
