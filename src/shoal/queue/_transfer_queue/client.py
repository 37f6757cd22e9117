"""`TransferQueueClient`: TransferQueue's client, with its order of arguments and with no `ack` to call."""

import contextlib
import os
import pickle
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from shoal._base import refuses, this_process
from shoal.errors import ConfigError, DataError, QueueClosedError, QueueTimeoutError, StaleMetaError, UsageError
from shoal.queue import _protocol as p
from shoal.queue._checks import checked_name, paths_of
from shoal.queue._client import (
    PUT_TIMEOUT_S,
    BaseClient,
    BatchMeta,
    ControllerLink,
    Key,
    NeedsPickling,
    Transport,
    add_columns,
    async_version,
    caller,
    decode_tags,
    described_meta,
    meta_of,
    partition_name,
    row_count,
    rows_of,
    with_schemas,
)
from shoal.queue._transfer_queue.config import QueueAddress, Setup
from shoal.queue._transfer_queue.exits import at_exit, is_failing
from shoal.queue._transfer_queue.samplers import SequentialSampler
from shoal.queue._transfer_queue.shared_sampler import change_sampler, sample

if TYPE_CHECKING:
    from tensordict import TensorDict

SETUP_NOTE = "setup"
_RETRY_S = 0.05
_NO_ZEROMQ = "Leave it out, since the queue does not use ZeroMQ."
_ONE_FILE = "Use save_checkpoint and load_checkpoint, which keep the table and the values together."
_REFUSED = {"storage_manager": "Use put, get_data and clear_samples."} | {
    f"{prefix}{verb}_{part}_checkpoint": _ONE_FILE
    for prefix in ("", "async_")
    for verb in ("save", "load")
    for part in ("controller", "storage")
}
_shared: dict[str, "TransferQueueClient"] = {}  # by address

DataParser = Callable[[dict[str, Any]], dict[str, Any]]


class StorageKeyNotFoundError(StaleMetaError, KeyError):
    """Raised when a `TransferQueueClient` reads rows that have been cleared."""


class _NoBatchError(QueueTimeoutError, RuntimeError):
    """TransferQueue's client reports this timeout as a `RuntimeError`."""


class TransferQueueClient(BaseClient):
    """The client that `get_client` returns. Any thread may use it, and every call has an `async_` version.

    It leases rows as any client does, and acknowledges them for you: those that a thread has read, when that thread
    asks for the task's next batch, and the rest when the client is closed or its process ends normally. So if the
    process is killed or ends with an exception, the rows that it had in hand are offered again.

    Args:
        client_id: A name for your own use, which is kept as an attribute.
        controller_info: The `controller.zmq_info` of the config that `init` returned.
    """

    _is_known_to_ack = True

    @refuses(zmq_io_threads=_NO_ZEROMQ, zmq_max_sockets=_NO_ZEROMQ)
    def __init__(self, client_id: str, controller_info: QueueAddress) -> None:
        if not isinstance(controller_info, QueueAddress):
            raise ConfigError("controller_info must be the controller.zmq_info of the config that init() returned.")
        self.client_id = client_id
        super().__init__(controller_info.address)
        self._setup: Setup = pickle.loads(self._call(p.GetNote(SETUP_NOTE), p.Note).value)
        self._expected_rows = self._setup.expected_rows
        self._has_sampler = type(self._setup.sampler) is not SequentialSampler

    def initialize_storage_manager(self, manager_type: str, config: Mapping[str, Any]) -> None:
        """Check that these are the queue's own backend and its settings. The client is ready without this call."""
        if manager_type != "SimpleStorage":
            raise ConfigError(f"Shoal's queue does not support {manager_type}. Its only backend is SimpleStorage.")
        if differing := [key for key in config if config[key] != self._setup.config.backend.SimpleStorage.get(key)]:
            raise ConfigError(f"A client does not support {differing[0]} of its own. Give it to the first init().")

    def put(
        self,
        data: "TensorDict",
        metadata: BatchMeta | None = None,
        partition_id: str | None = None,
        data_parser: DataParser | None = None,
    ) -> BatchMeta:
        """Add rows to a partition. With `metadata`, add columns to its rows, and store its tags as theirs.

        `data_parser` gets the columns as a dict, and returns the same columns with the values to store. It runs here.

        Returns:
            The rows' meta. If `metadata` was given, it is that same object, with the new fields added.
        """
        if metadata is None:
            if partition_id is None:
                raise ConfigError("put needs partition_id= for new rows, or metadata= for new columns.")
            put = p.Reserve(partition_name(partition_id), 0, [], PUT_TIMEOUT_S)
            metadata = with_schemas(meta_of(self._put_parsed(put, data, None, data_parser)), {}, are_ready=True)
        else:
            if not (rows := rows_of(metadata, leased=False)).ids:
                raise DataError("This meta is empty, so there are no rows to add columns to.")
            if partition_id not in (None, rows.partition):
                raise UsageError(f"This meta's rows are in {rows.partition!r}, not in {partition_id!r}.")
            put = p.Reserve(rows.partition, 0, [], PUT_TIMEOUT_S, rows, replaces_tags=True)
            self._put_parsed(put, data, metadata.tags, data_parser)
        add_columns(metadata, put.columns)
        return metadata

    def get_meta(
        self,
        data_fields: Iterable[Key],
        batch_size: int,
        partition_id: str,
        mode: str = "fetch",
        task_name: str | None = None,
        sampling_config: Mapping[str, Any] | None = None,
    ) -> BatchMeta:
        """Take the task's next `batch_size` rows that have `data_fields`, as the queue's sampler chooses them.

        If there are too few, the meta is empty in polling mode. Otherwise the call waits for 5 s, and then raises an
        error that is a `QueueTimeoutError` and a `RuntimeError`. The other modes are those of `QueueClient.get_meta`.
        """
        if mode != "fetch":
            return self._get_unleased(mode, data_fields, batch_size, partition_id)
        if task_name is None:
            raise UsageError("get_meta needs a task_name, since each task gets every row once.")
        query = p.Query(partition_name(partition_id), checked_name("task_name", task_name), paths_of(data_fields))
        count, polls = row_count(batch_size), self._setup.config.controller.polling_mode
        self._settle_read(task_name)
        try:
            ids, leased = self._take(query, count, 0 if polls else self._setup.wait_s, sampling_config or {})
        except QueueTimeoutError as error:
            if polls:
                return BatchMeta.empty()
            advice = "Set polling_mode to get an empty meta, or TQ_CONTROLLER_GET_METADATA_TIMEOUT to wait longer."
            raise _NoBatchError(f"Timeout: {error} {advice}") from None
        if (found := self._describe(partition_id, query.fields, ids=ids)) is None:  # cleared in the meantime
            return BatchMeta.empty()
        meta, leases = described_meta(found), dict(zip(leased.ids, leased.leases, strict=True)) if leased else {}
        meta.task_name, meta.lease_ids = query.task, [leases.get(row, 0) for row in meta.row_ids]
        return meta

    def get_data(self, metadata: BatchMeta) -> "TensorDict":
        """Read the rows' values. A field whose rows have dimensions comes as a nested tensor, even if it was dense.

        Raises:
            StorageKeyNotFoundError: Some of the rows have been cleared.
        """
        from tensordict import TensorDict

        rows = rows_of(metadata)
        if not rows.ids or metadata.data_fields == []:
            return TensorDict({}, batch_size=[0])
        try:
            data = self._read(metadata, metadata.data_fields, jagged=True)
        except StaleMetaError as error:
            raise StorageKeyNotFoundError(str(error)) from None
        if (read := self._read_rows.get(caller(), {}).get(rows.task)) is not None:
            read.append(rows)
        return data

    def clear_samples(self, metadata: BatchMeta) -> None:
        """Remove these rows, for every task. Those that are gone already are skipped."""
        self._call(p.Clear(rows_of(metadata), lenient=True))

    def clear_partition(self, partition_id: str) -> None:
        """Remove a partition, with its rows, its tasks and what the sampler remembers of it."""
        self._call(p.ClearPartition(partition_name(partition_id)))
        if self._has_sampler:
            change_sampler(self._transport.link, lambda sampler: sampler.clear_cache(partition_id))

    def kv_list(self, partition_id: str | None = None) -> dict[str, dict[str, Any]]:
        """Return the keys with their tags, by partition: for this one if it exists, or with None for all."""
        wanted = None if partition_id is None else partition_name(partition_id)
        names = [name for name in self.get_partition_list() if wanted in (None, name)]
        found = {name: self._call(p.ListKeys(name, {}), dict[str, p.Tags]) for name in names}
        return {name: {key: decode_tags(tags) for key, tags in keys.items()} for name, keys in found.items()}

    def close(self) -> None:
        """Acknowledge this client's rows, and disconnect. While an exception is handled, they are offered again."""
        self._end(is_failing())

    async_put = async_version(put)
    async_get_meta = async_version(get_meta)
    async_get_data = async_version(get_data)
    async_clear_samples = async_version(clear_samples)
    async_clear_partition = async_version(clear_partition)
    async_kv_list = async_version(kv_list)

    def __reduce__(self) -> tuple[Any, ...]:
        return shared_client, (self._address,)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in _REFUSED:
                raise ConfigError(f"Shoal's TransferQueueClient does not support {name}. {_REFUSED[name]}")
            raise AttributeError(f"A TransferQueueClient has no attribute {name!r}.")

    def _open(self) -> None:
        super()._open()
        # For each thread or asyncio task, and each task that it takes rows for, what it has read since it last did.
        self._read_rows = weakref.WeakKeyDictionary[object, dict[str | None, list[p.Rows]]]()
        self._is_helper = False
        self._cancel_exit = at_exit(self._end)

    def _end(self, failed: bool) -> None:
        self._close(failed=failed, acks=not failed)
        self._cancel_exit()

    def _take(
        self, query: p.Query, count: int, wait_s: float | None, config: Mapping[str, Any]
    ) -> tuple[list[int], p.Rows | None]:
        """Return the ids of a batch's rows, and the rows that have been leased."""
        link, started = self._transport.link, time.monotonic()
        if not self._has_sampler:
            rows: p.Rows = link.call(p.Take(query, count, wait_s), p.Batch, f"rows in {query.partition!r}").rows
            return rows.ids, rows
        while not (choice := sample(link, query, count, config))[0]:
            if wait_s is not None and time.monotonic() - started >= wait_s:
                raise QueueTimeoutError(f"The sampler found no {count} rows for {query.task!r} in {query.partition!r}.")
            this_process.mark_progress()
            time.sleep(_RETRY_S)
        return choice

    def _settle_read(self, task_name: str) -> None:
        """Acknowledge the task's rows that the caller has read."""
        link = self._transport.link
        if not self._is_helper:
            by_task = self._read_rows.setdefault(caller(), {})
            read, by_task[task_name] = by_task.get(task_name, []), []
            for rows in read:
                link.call(p.Ack(rows, lenient=True))

    def _put_parsed(self, put: p.Reserve, data: Any, tags: Any, parser: DataParser | None) -> p.Batch:
        if parser is not None and data is not None:
            names = list(data.keys())
            data = parser({name: data[name] for name in names})
            if not isinstance(data, dict) or data.keys() != set(names):
                raise UsageError(f"data_parser must return a dict with the same keys that it was given: {names}.")
        put.mixes = True
        try:
            return self._put(put, data, tags, by_rows=True)
        except NeedsPickling as error:  # TransferQueue would have pickled it.
            raise ConfigError(str(error)) from None


# What the other modules of this package need of a client, beyond its public calls.
# ruff: noqa: SLF001


def shared_client(address: str) -> TransferQueueClient:
    """Return this process's client of that queue. Raise `QueueClosedError` if the queue has ended."""
    if (client := _shared.get(address)) is None or not is_open(client):
        for ended in [one for one, other in _shared.items() if not is_open(other)]:
            _shared.pop(ended)._end(True)
        client = _shared[address] = TransferQueueClient(f"TransferQueueClient_{os.getpid()}", QueueAddress(address))
    return client


def is_open(client: TransferQueueClient) -> bool:
    with contextlib.suppress(QueueClosedError):
        link_of(client).check()
        return True
    return False


def transport_of(client: TransferQueueClient) -> Transport:
    return client._transport


def link_of(client: TransferQueueClient) -> ControllerLink:
    return client._transport.link


def setup_of(client: TransferQueueClient) -> Setup:
    return client._setup


def put_by_keys(
    client: TransferQueueClient, keys: list[str], partition_id: str, data: Any, tags: Any, parser: DataParser | None
) -> BatchMeta:
    """Return a meta with all the rows' tags, and with every field that they all have."""
    put = p.Reserve(partition_name(partition_id), 0, [], PUT_TIMEOUT_S, keys=[*keys])
    meta = meta_of(client._put_parsed(put, data, tags, parser), [])
    found = client._describe(partition_id, None, ids=meta.row_ids)
    add_columns(meta, [*(found.columns if found else ()), *put.columns])
    return meta


def settle(client: TransferQueueClient, meta: BatchMeta) -> None:
    """Acknowledge those of the rows that are still leased."""
    if not client._is_helper:
        client._call(p.Ack(rows_of(meta), lenient=True))


def lease_for(client: TransferQueueClient, holder: int) -> None:
    """Have that other client hold the rows that this one takes, and acknowledge them."""
    link = link_of(client)
    if not client._is_helper:
        link.call(p.LeaseFor(holder))
        client._is_helper = True
