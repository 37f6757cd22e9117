"""`StreamingDataset` and `StreamingDataLoader`, which read one data-parallel rank's batches with their metas."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from shoal._base import check_count, this_process
from shoal.errors import ConfigError
from shoal.queue._checks import key_list
from shoal.queue._client import BatchMeta, Key
from shoal.queue._transfer_queue.client import TransferQueueClient, lease_for, link_of, settle, shared_client
from shoal.queue._transfer_queue.config import address_in

_RETRY_S = 0.05

Batch = tuple[TensorDict, BatchMeta]


def default_fetch_batch_fn(
    tq_client: TransferQueueClient,
    data_fields: Iterable[Key],
    batch_size: int,
    partition_id: str,
    task_name: str,
    sampling_config: Mapping[str, Any],
    batch_index: int,
) -> tuple[TensorDict | None, BatchMeta]:
    """Take and read a `StreamingDataset`'s next batch. The data is None if there is no batch yet."""
    config = {**sampling_config, "batch_index": batch_index, "partition_id": partition_id}
    meta = tq_client.get_meta(data_fields, batch_size, partition_id, "fetch", task_name, config)
    return tq_client.get_data(meta) if meta else None, meta


def chunk_batch_fn(td: TensorDict, batch_meta: BatchMeta, micro_batch_size: int = 1) -> list[Batch]:
    """Split a batch and its meta into micro-batches. The last may be short."""
    check_count("micro_batch_size", micro_batch_size)
    if micro_batch_size > len(batch_meta):
        raise ConfigError(f"micro_batch_size ({micro_batch_size}) exceeds the batch's {len(batch_meta)} rows.")
    parts = [slice(start, start + micro_batch_size) for start in range(0, len(batch_meta), micro_batch_size)]
    return [(_rows(td, part), batch_meta[part]) for part in parts]


class StreamingDataset(IterableDataset[Any]):
    """Yields a task's micro-batches for one data-parallel rank, each as a TensorDict and its meta.

    A batch is acknowledged once the loop is done with all its micro-batches. It also stays in `buffer` until `step`, so
    that `reset` can go through the batches again.

    Args:
        config: What `init` returned. It should set `polling_mode`, or a wait for rows ends with an error after 5 s.
        batch_size: How many rows to take at a time.
        dp_rank: It goes to the queue's sampler, with the number of the batch.
        should_check_consumption_status: End once the task has taken all the partition's rows. By default it never ends.
        fetch_batch_fn: Stands in for `default_fetch_batch_fn`.
        process_batch_fn: Stands in for `chunk_batch_fn`.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        batch_size: int,
        micro_batch_size: int,
        data_fields: Iterable[Key],
        partition_id: str,
        task_name: str,
        dp_rank: int,
        should_check_consumption_status: bool = False,
        fetch_batch_fn: Callable[..., tuple[TensorDict | None, BatchMeta]] | None = None,
        process_batch_fn: Callable[..., Iterable[Any]] | None = None,
    ) -> None:
        check_count("micro_batch_size", micro_batch_size)
        check_count("dp_rank", dp_rank, least=0)
        if not (fields := key_list(data_fields)):
            raise ConfigError("data_fields is empty. Give at least one field's name.")
        self.config, self._address = config, address_in(config)
        self.batch_size, self.micro_batch_size, self.data_fields = batch_size, micro_batch_size, fields
        self.partition_id, self.task_name, self.dp_rank = partition_id, task_name, dp_rank
        self.should_check_consumption_status = should_check_consumption_status
        self.fetch_batch_fn = fetch_batch_fn or default_fetch_batch_fn
        self.process_batch_fn = process_batch_fn or chunk_batch_fn
        self.sampling_config = {"dp_rank": dp_rank, "task_name": task_name}
        self.buffer: list[Batch] = []
        self.batch_index = 0
        self._holder: int | None = None  # the client of the loop's process, under a `StreamingDataLoader`

    def __iter__(self) -> Iterator[Any]:
        client = shared_client(self._address)
        if self._holder is not None and get_worker_info() is not None:
            lease_for(client, self._holder)
        while self.batch_index < len(self.buffer) or self._fetch(client):
            data, meta = self.buffer[self.batch_index]
            self.batch_index += 1
            yield from self.process_batch_fn(data, meta, micro_batch_size=self.micro_batch_size)
            if isinstance(meta, BatchMeta):
                settle(client, meta)

    def reset(self) -> None:
        """Start again from the first batch in `buffer`."""
        self.batch_index = 0

    def step(self, partition_id: str) -> None:
        """Empty `buffer`, and go on to another partition."""
        self.partition_id, self.buffer, self.batch_index = partition_id, [], 0

    def _fetch(self, client: TransferQueueClient) -> bool:
        """Wait for a batch, and add it to the buffer. Return False if the iteration is to end instead."""
        while not self._is_over(client):
            data, meta = self.fetch_batch_fn(
                tq_client=client,
                data_fields=self.data_fields,
                batch_size=self.batch_size,
                partition_id=self.partition_id,
                task_name=self.task_name,
                sampling_config=self.sampling_config,
                batch_index=self.batch_index,
            )
            if data is not None:
                self.buffer.append((data, meta))
                return True
            this_process.mark_progress()
            time.sleep(_RETRY_S)
        return False

    def _is_over(self, client: TransferQueueClient) -> bool:
        task, partition = self.task_name, self.partition_id
        return self.should_check_consumption_status and client.check_consumption_status(task, partition)


class StreamingDataLoader(DataLoader[Any]):
    """A `DataLoader` that passes a `StreamingDataset`'s micro-batches on as they are. The arguments are torch's.

    The loop's process holds the rows that the workers read ahead, so they are offered again if it dies.
    """

    dataset: StreamingDataset

    def __init__(
        self,
        dataset: StreamingDataset,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
    ) -> None:
        super().__init__(
            dataset,
            batch_size=None,
            num_workers=num_workers,
            collate_fn=functools.partial(_collate, collate_fn),
            pin_memory=pin_memory,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # ruff: noqa: SLF001 - the loader and its dataset are two halves of one thing
        client = shared_client(self.dataset._address)
        self.dataset._holder = link_of(client).client if self.num_workers else None
        try:
            items = super().__iter__()  # The workers get their copies of the dataset here.
        finally:
            self.dataset._holder = None
        return _settling(client if self.num_workers else None, items)

    def reset(self) -> None:
        """Call the dataset's `reset`."""
        self.dataset.reset()

    def step(self, partition_id: str) -> None:
        """Call the dataset's `step`."""
        self.dataset.step(partition_id)

    def get_buffer(self) -> list[Batch]:
        """Return the dataset's `buffer`."""
        return self.dataset.buffer


def _collate(collate: Callable[[Any], Any] | None, item: Any) -> tuple[Any, BatchMeta | None]:
    """Keep an item's meta beside it, whatever the user's function makes of the item."""
    meta = next((one for one in item if isinstance(one, BatchMeta)), None) if isinstance(item, tuple | list) else None
    return item if collate is None else collate(item), meta


def _settling(client: TransferQueueClient | None, items: Iterator[tuple[Any, BatchMeta | None]]) -> Iterator[Any]:
    for item, meta in items:
        yield item
        if client is not None and meta is not None:
            settle(client, meta)


def _rows(value: Any, part: slice) -> Any:
    """Slice a column or a whole batch. torch cannot slice a nested tensor along its rows."""
    if type(value) is TensorDict:
        columns = {name: _rows(inner, part) for name, inner in value.items()}
        return TensorDict(columns, batch_size=[len(range(len(value))[part])])
    if isinstance(value, torch.Tensor) and value.is_nested:
        return torch.nested.as_nested_tensor(list(value.unbind()[part]), layout=value.layout)
    return value[part]
