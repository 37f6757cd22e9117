"""Has a `DataLoader` acknowledge a `QueueDataset`'s batches in the process that runs the loop.

A worker cannot tell when the loop is done with a batch, and torch has no hook for that. So `DataLoader.__iter__` is
wrapped, which changes nothing for other datasets. The loop's process holds the leases of the rows that the workers
take, and each collated batch comes to it with the receipts for its rows.
"""

import contextlib
import contextvars
import copy
import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch.utils.data import DataLoader, IterableDataset

from shoal.errors import EndOfPartition, UsageError
from shoal.queue._client import BatchMeta, Key, LoaderClient, Sampler

_DEPTH, _ITEMS = 8, 1024  # how far into datasets, and into their lists, a `QueueDataset` is looked for
_torch_iter = DataLoader.__iter__


@dataclass(frozen=True, eq=False)
class Source:
    """What a `QueueDataset` reads."""

    address: str
    transport: Literal["auto", "tcp"]
    request: tuple[list[Key], int, str, str, float | None]  # the arguments of `get_meta`
    sampler: Sampler | Sequence[Sampler] | None
    clear: bool

    def take(self, client: LoaderClient) -> BatchMeta:
        return client.get_meta(*self.request, sampler=self.sampler)


@dataclass(frozen=True)
class _Receipt:
    address: str
    meta: BatchMeta
    clear: bool


class Receipts:
    """In a worker, collects the receipts for the next collated batch. It stands in for the loader's two functions."""

    def __init__(self, loader: DataLoader[Any], holders: dict[str, int]) -> None:
        self.holders = holders  # by address, the client that is to hold the leases
        self._collate, self._init_worker = loader.collate_fn, loader.worker_init_fn
        self._pending: list[_Receipt] = []

    def add(self, source: Source, meta: BatchMeta) -> None:
        self._pending.append(_Receipt(source.address, meta, source.clear))

    def init_worker(self, worker: int) -> None:
        _receipts.set(self)
        if self._init_worker is not None:
            self._init_worker(worker)

    def collate(self, data: Any) -> tuple[Any, list[_Receipt]]:
        receipts, self._pending = self._pending, []
        return self._collate(data), receipts


_receipts: contextvars.ContextVar[Receipts | None] = contextvars.ContextVar("receipts", default=None)


def receipts_here(source: Source) -> Receipts | None:
    """Return where to leave the receipts for this source's batches, if it is read for a `DataLoader`'s loop."""
    receipts = _receipts.get()
    return receipts if receipts is not None and source.address in receipts.holders else None


class _Reader:
    """In the loop's process: the clients that hold the leases, and a copy of the loader whose workers help them."""

    def __init__(self, loader: DataLoader[Any], sources: list[Source]) -> None:
        self.is_reusable = False
        self._clients = {address: LoaderClient(address) for address in {source.address for source in sources}}
        self._in_hand: list[_Receipt] = []
        self._copy: tuple[DataLoader[Any], Receipts] | None = None
        self._batches: Iterator[Any] = iter(())

    def read(self, loader: DataLoader[Any], repeated: Source | None) -> Iterator[Any]:
        """Yield the loader's batches. Go through it again if other consumers give back rows of `repeated`."""
        self.is_reusable = False
        try:
            yield from self._read_once(loader)
            while repeated is not None and self._rows_came_back(repeated):
                self._copy = None
                yield from self._read_once(loader)
            # Workers that still have receipts, such as those of `drop_last`, must not send them in the next epoch.
            left = sum(client.release_all() for client in self._clients.values())
            self.is_reusable = loader.persistent_workers and not left
        except Exception:  # it is not known which rows a worker failed on
            for client in self._clients.values():
                client.fail()
            raise
        finally:
            if not self.is_reusable:
                self.close()

    def close(self) -> None:
        """Offer all the rows again. Only those of the batch that the loop had in hand count a failure."""
        for receipt in self._in_hand:
            self._clients[receipt.address].give_back(receipt.meta)
        for client in self._clients.values():
            client.close()
        # Dropping torch's iterator waits for the workers, whose waits for rows have only just been ended.
        self._in_hand, self._copy, self._batches = [], None, iter(())

    def _read_once(self, loader: DataLoader[Any]) -> Iterator[Any]:
        if self._copy is None:
            receipts = Receipts(loader, {address: client.id for address, client in self._clients.items()})
            self._copy = copy.copy(loader), receipts
            # In order, the loop could wait for one worker while another's batches took all the queue's room.
            changes = {"collate_fn": receipts.collate, "worker_init_fn": receipts.init_worker, "in_order": False}
            vars(self._copy[0]).update(changes)
        own, receipts = self._copy
        self._batches = _torch_iter(own)
        while True:
            with contextlib.ExitStack() as stack:
                stack.callback(_receipts.reset, _receipts.set(receipts))  # for a loader with no workers
                for client in self._clients.values():
                    stack.enter_context(client.awaiting_helpers())
                if (collated := next(self._batches, None)) is None:
                    return
            batch, self._in_hand = collated
            yield batch
            if self._copy is None:
                raise UsageError("This iterator has ended, because its loader's workers have begun another epoch.")
            done, self._in_hand = self._in_hand, []
            for receipt in done:
                self._clients[receipt.address].finish(receipt.meta, clear=receipt.clear)

    def _rows_came_back(self, source: Source) -> bool:
        """Wait for the rows that other consumers hold. The workers could not, since this process held rows itself."""
        client = self._clients[source.address]
        status = client.task_status(*source.request[2:4])
        if status.sealed and not status.finished:
            with contextlib.suppress(EndOfPartition):
                client.release(source.take(client), failed=False)
                return True
        return False


_persistent: weakref.WeakKeyDictionary[DataLoader[Any], _Reader] = weakref.WeakKeyDictionary()


def wrap_data_loaders(queue_dataset: type[IterableDataset[Any]]) -> None:
    def read(loader: DataLoader[Any], sources: list[Source]) -> Iterator[Any]:
        if (reader := _persistent.get(loader)) is None or not reader.is_reusable:
            if reader is not None:  # as in torch, a new epoch of persistent workers ends the last
                reader.close()
            reader = _Reader(loader, sources)
        if loader.persistent_workers:
            _persistent[loader] = reader
        # A dataset of the user's may yield other things too, which must not come twice.
        is_plain = getattr(type(loader.dataset), "__iter__", None) is queue_dataset.__iter__
        yield from reader.read(loader, sources[0] if is_plain else None)

    @functools.wraps(_torch_iter)
    def iterate(loader: DataLoader[Any]) -> Iterator[Any]:
        reads_ahead = loader.num_workers > 0 or loader.batch_size is not None
        sources = list(_sources_in(loader.dataset, _DEPTH)) if reads_ahead else []
        return read(loader, sources) if sources else _torch_iter(loader)

    DataLoader.__iter__ = iterate  # type: ignore[method-assign, assignment]


def _sources_in(value: object, depth: int) -> Iterator[Source]:
    if isinstance(value, Source):
        yield value
    elif isinstance(value, IterableDataset) and depth:
        for inner in getattr(value, "__dict__", {}).values():
            yield from _sources_in(inner, depth - 1)
    elif isinstance(value, list | tuple | dict) and depth:
        items = value.values() if isinstance(value, dict) else value
        for inner in itertools.islice(items, _ITEMS):
            if isinstance(inner, IterableDataset):
                yield from _sources_in(inner, depth - 1)
