"""Has a `DataLoader` acknowledge a `QueueDataset`'s batches in the process that runs the loop.

A worker cannot tell when the loop is done with a batch, and torch has no hook for that. So a process's first
`QueueDataset` wraps `DataLoader.__iter__`, which changes nothing for other datasets. The loop's process holds the
leases of the rows that the workers take, and each collated batch comes to it with the receipts for its rows.
"""

import contextlib
import copy
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch.utils.data import DataLoader, IterableDataset

from shoal.errors import EndOfPartition, QueueTimeoutError, ShoalError, UsageError
from shoal.queue._client import BatchMeta, Key, LoaderClient, Sampler
from shoal.queue._receipts import Receipt, Receipts, SplitBatches, current_receipts

_ITEMS = 1024  # how far into a dataset's lists a `QueueDataset` is looked for
_READER = "_shoal_reader"  # the attribute in which a loader with persistent workers keeps its `_Reader`

_Iterate = Callable[[DataLoader[Any]], Iterator[Any]]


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


def receipts_here(source: Source) -> Receipts | None:
    """Return where to leave the receipts for this source's batches, if it is read for a `DataLoader`'s loop."""
    receipts = current_receipts.get()
    return receipts if receipts is not None and source.address in receipts.holders else None


class _Reader:
    """In the loop's process: the clients that hold the leases, and a copy of the loader whose workers help them."""

    def __init__(self, torch_iter: _Iterate, sources: list[Source], *, may_split: bool) -> None:
        self.is_reusable = False
        self._torch_iter, self._pid = torch_iter, os.getpid()
        self._clients = {address: LoaderClient(address) for address in {source.address for source in sources}}
        self._finish = functools.partial(_finish, self._clients)
        self._split = SplitBatches(self._finish) if may_split else None
        self._in_hand: list[Receipt] = []
        self._copy: tuple[DataLoader[Any], Receipts] | None = None
        self._batches: Iterator[Any] = iter(())

    def read(self, loader: DataLoader[Any], repeated: Source | None) -> Iterator[Any]:
        """Yield the loader's batches. Go through it again if other consumers give back rows of `repeated`."""
        self.is_reusable = False
        try:
            with self._split.listening() if self._split else contextlib.nullcontext():
                yield from self._read_once(loader)
            while repeated is not None and self._rows_came_back(repeated):
                self._copy = None
                yield from self._read_once(loader)
            # Workers that still have receipts, such as those of `drop_last`, must not send them in the next epoch.
            left = self._split.finish_rest() if self._split else 0
            left += sum(client.release_all() for client in self._clients.values())
            self.is_reusable = loader.persistent_workers and not left
        finally:
            if not self.is_reusable:
                self.close()

    def close(self) -> None:
        """Offer all the rows again. Only those of the batch that the loop had in hand count a failure."""
        self._count_split_batches()
        for receipt in self._in_hand:
            self._clients[receipt.address].give_back(receipt.meta)
        for client in self._clients.values():
            client.close()
        batches, self._batches = self._batches, iter(())
        self._in_hand, self._copy = [], None
        # The workers can stop now that their waits for rows have ended. Dropping torch's iterator is not enough after
        # an error, whose traceback keeps it until a garbage collection, which then stalls for 5 s for each worker.
        if self._pid == os.getpid() and (stop_workers := getattr(batches, "_shutdown_workers", None)):
            stop_workers()

    def _read_once(self, loader: DataLoader[Any]) -> Iterator[Any]:
        if self._copy is None:
            holders = {address: client.id for address, client in self._clients.items()}
            receipts = Receipts(loader, holders, self._split.pipe if self._split else None)
            self._copy = copy.copy(loader), receipts
            # In order, the loop could wait for one worker while another's batches took all the queue's room.
            changes = {"collate_fn": receipts.collate, "worker_init_fn": receipts.init_worker, "in_order": False}
            vars(self._copy[0]).update(changes | {_READER: None})
        own, receipts = self._copy
        self._batches = self._torch_iter(own)
        while (collated := self._next(receipts)) is not None:
            batch, self._in_hand = collated
            yield batch
            if self._copy is None:
                raise UsageError("This iterator has ended, because its loader's workers have begun another epoch.")
            done, self._in_hand = self._in_hand, []
            if self._split is not None:
                self._split.count(done)
            else:
                for receipt in done:
                    self._finish(receipt)

    def _count_split_batches(self) -> None:
        """Before the leases end, acknowledge what the loop is done with."""
        if self._split is not None and self._pid == os.getpid() and not sys.is_finalizing():
            with contextlib.suppress(ShoalError):
                self._split.count([])

    def _next(self, receipts: Receipts) -> tuple[Any, list[Receipt]] | None:
        with contextlib.ExitStack() as stack:
            stack.callback(current_receipts.reset, current_receipts.set(receipts))  # for a loader with no workers
            for client in self._clients.values():
                stack.enter_context(client.awaiting_helpers())
            try:
                return next(self._batches, None)
            except Exception as error:
                self._count_split_batches()
                # It is not known which rows a worker failed on. But a wait that timed out is the fault of none.
                if not isinstance(error, QueueTimeoutError) and not str(error).startswith("DataLoader timed out"):
                    for client in self._clients.values():
                        client.fail()
                raise

    def _rows_came_back(self, source: Source) -> bool:
        """Wait for the rows that other consumers hold. The workers could not, since this process held rows itself."""
        client = self._clients[source.address]
        status = client.task_status(*source.request[2:4])
        if status.sealed and not status.finished:
            with contextlib.suppress(EndOfPartition):
                client.release(source.take(client), failed=False)
                return True
        return False


def _finish(clients: dict[str, LoaderClient], receipt: Receipt) -> None:
    clients[receipt.address].finish(receipt.meta, clear=receipt.clear)


@functools.cache  # so that it is done only once
def wrap_data_loaders(queue_dataset: type[IterableDataset[Any]]) -> None:
    torch_iter = DataLoader.__iter__

    def read(loader: DataLoader[Any], sources: list[Source]) -> Iterator[Any]:
        is_plain = getattr(type(loader.dataset), "__iter__", None) is queue_dataset.__iter__
        if (reader := vars(loader).get(_READER)) is None or not reader.is_reusable:
            if reader is not None:  # as in torch, a new epoch of persistent workers ends the last
                reader.close()
            reader = _Reader(torch_iter, sources, may_split=not is_plain)
        if loader.persistent_workers:
            vars(loader)[_READER] = reader
        # A dataset of the user's may yield other things too, which must not come twice.
        yield from reader.read(loader, sources[0] if is_plain else None)

    @functools.wraps(torch_iter)
    def iterate(loader: DataLoader[Any]) -> Iterator[Any]:
        reads_ahead = loader.num_workers > 0 or loader.batch_size is not None
        sources = _sources_in(loader.dataset) if reads_ahead else []
        return read(loader, sources) if sources else torch_iter(loader)

    DataLoader.__iter__ = iterate  # type: ignore[method-assign, assignment]


def _sources_in(dataset: object) -> list[Source]:
    """Search an iterable dataset's attributes, and those of the datasets that it has. Each is searched only once."""
    sources, seen, left = list[Source](), set[int](), [dataset]
    while left:
        if not isinstance(one := left.pop(), IterableDataset) or id(one) in seen:
            continue
        seen.add(id(one))
        for value in list(getattr(one, "__dict__", {}).values()):
            if isinstance(value, Source):
                sources.append(value)
            elif isinstance(value, list | tuple | dict):
                left += itertools.islice(value.values() if isinstance(value, dict) else value, _ITEMS)
            else:
                left.append(value)
    return sources
