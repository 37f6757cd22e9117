"""`QueueDataset`, which reads a task's batches as a PyTorch dataset."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from tensordict import TensorDict, is_non_tensor
from torch.utils.data import IterableDataset, get_worker_info

from shoal.errors import EndOfPartition
from shoal.queue._checks import key_list
from shoal.queue._client import Key, LoaderClient, Sampler
from shoal.queue._loader import Source, receipts_here, wrap_data_loaders
from shoal.queue._receipts import Receipt

_log = logging.getLogger("shoal")


class QueueDataset(IterableDataset[dict[str, Any]]):
    """Yields a task's batches until the end of its sealed partition. Give a `DataLoader` `batch_size=None`.

    A batch is a plain dict, because a loader cannot convert a TensorDict. Its values are tensors, or lists of objects.

    A batch is acknowledged when the loop asks for the next, so if the loop's body fails, that batch is offered again.
    That holds under a `DataLoader` too, and the batches that its workers have read ahead are also offered again.

    Args:
        clear: Also remove each batch from the queue. Use it in the last task that needs the rows. The other arguments
            are those of `connect` and `QueueClient.get_meta`.
    """

    def __init__(
        self,
        address: str,
        data_fields: Iterable[Key],
        batch_size: int,
        partition_id: str,
        task_name: str = "default",
        timeout: float | None = None,
        *,
        sampler: Sampler | Sequence[Sampler] | None = None,
        clear: bool = False,
        transport: Literal["auto", "tcp"] = "auto",
    ) -> None:
        request = key_list(data_fields), batch_size, partition_id, task_name, timeout
        self._source = Source(address, transport, request, sampler, clear)
        wrap_data_loaders(QueueDataset)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        wrap_data_loaders(QueueDataset)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        source, receipts = self._source, receipts_here(self._source)
        if is_unknown_worker := receipts is None and get_worker_info() is not None:
            _log.warning(
                "This QueueDataset is hidden from its loader, so it acknowledges each batch as it reads it, and those "
                "read ahead are lost if the loop ends early. Use torch's DataLoader, and give it the QueueDataset or a "
                "dataset that has it as an attribute."
            )
        with LoaderClient(source.address, source.transport) as client:
            if receipts is not None:
                client.lease_for(receipts.holders[source.address])
            while True:
                try:
                    meta = source.take(client)
                except EndOfPartition:
                    return
                batch = _plain(client.get_data(meta))
                if receipts is not None:
                    with receipts.lending(Receipt(source.address, meta, source.clear)):
                        yield batch
                elif is_unknown_worker:
                    client.finish(meta, clear=source.clear)
                    yield batch
                else:
                    yield batch
                    client.finish(meta, clear=source.clear)


def _plain(value: Any) -> Any:
    if is_non_tensor(value):
        return value.tolist()
    return {name: _plain(inner) for name, inner in value.items()} if isinstance(value, TensorDict) else value
