"""`QueueDataset`, which reads a task's batches as a PyTorch dataset."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from tensordict import TensorDict, is_non_tensor
from torch.utils.data import IterableDataset, get_worker_info

from shoal.errors import EndOfPartition
from shoal.queue._checks import key_list
from shoal.queue._client import Key, Sampler, connect


class QueueDataset(IterableDataset[dict[str, Any]]):
    """Yields a task's batches until the end of its sealed partition. Give a `DataLoader` `batch_size=None`.

    A batch is a plain dict, because a loader cannot convert a TensorDict. Its values are tensors, or lists of objects.

    A batch is acknowledged when the next is asked for, so if the loop's body fails, that batch is offered again. In a
    `DataLoader`'s worker processes, which read ahead of the loop, a batch is acknowledged as soon as it is read.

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
        self._address, self._transport, self._sampler, self._clear = address, transport, sampler, clear
        self._request = key_list(data_fields), batch_size, partition_id, task_name, timeout

    def __iter__(self) -> Iterator[dict[str, Any]]:
        reads_ahead = get_worker_info() is not None
        with connect(self._address, self._transport) as client:
            while True:
                try:
                    meta = client.get_meta(*self._request, sampler=self._sampler)
                except EndOfPartition:
                    return
                batch = _plain(client.get_data(meta))
                if not reads_ahead:
                    yield batch
                client.ack(meta)
                if self._clear:
                    client.clear_samples(meta)
                if reads_ahead:
                    yield batch


def _plain(value: Any) -> Any:
    if is_non_tensor(value):
        return value.tolist()
    return {name: _plain(inner) for name, inner in value.items()} if isinstance(value, TensorDict) else value
