"""How the loop's process learns which of the queue's batches it is done with, when a `DataLoader` reads ahead.

Each *item* that the loader collates comes with the receipts of the batches in it. A dataset of the user's may split a
batch over several items. Its worker then says how many there were, once the dataset asks for the next batch. That
count goes through a pipe, since the next item may not come until the batch has been acknowledged.
"""

import collections
import contextlib
import contextvars
import multiprocessing
import threading
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from torch.utils.data import DataLoader

from shoal.errors import ShoalError
from shoal.queue._client import BatchMeta

_POLL_S = 0.02


@dataclass(frozen=True)
class Receipt:
    """For one batch of the queue. Its copies in other processes are equal to it."""

    address: str = field(compare=False)
    meta: BatchMeta = field(compare=False)
    clear: bool = field(compare=False)
    id: uuid.UUID = field(default_factory=uuid.uuid4)


class Receipts:
    """In a worker, collects the receipts for the next item. It stands in for the loader's two functions.

    Args:
        holders: By address, the client that is to hold the leases.
        pipe: Where to say how many items each batch is in. None if the dataset never splits a batch.
    """

    def __init__(self, loader: DataLoader[Any], holders: dict[str, int], pipe: "Connection | None") -> None:
        self.holders, self._pipe = holders, pipe
        self._collate, self._init_worker = loader.collate_fn, loader.worker_init_fn
        self._joins = loader.batch_size is not None
        self._pending: list[Receipt] = []
        self._lent: dict[Receipt, int] = {}  # the batches that the dataset is still on, and the items so far of each
        self._may_leave_rest = False  # The loader joins parts, so a batch's last ones may be in the next item.

    @contextlib.contextmanager
    def lending(self, receipt: Receipt) -> Iterator[None]:
        """The block lasts until the dataset asks for the next batch."""
        self._pending.append(receipt)
        if self._pipe is None:
            yield
            return
        self._lent[receipt] = 0
        try:
            yield
        finally:
            items = self._lent.pop(receipt)
        if items and self._may_leave_rest:
            self._pending.append(receipt)
        self._pipe.send((receipt.id, items + (receipt in self._pending)))

    def init_worker(self, worker: int) -> None:
        current_receipts.set(self)
        if self._init_worker is not None:
            self._init_worker(worker)

    def collate(self, data: Any) -> tuple[Any, list[Receipt]]:
        self._may_leave_rest |= self._joins and len(data) > len(self._pending)
        receipts, self._pending = list(dict.fromkeys([*self._pending, *self._lent])), []
        self._lent = {receipt: items + 1 for receipt, items in self._lent.items()}
        return self._collate(data), receipts


current_receipts: contextvars.ContextVar[Receipts | None] = contextvars.ContextVar("receipts", default=None)


class SplitBatches:
    """In the loop's process, calls `finish` with a batch's receipt once the loop is done with all of its items."""

    def __init__(self, finish: Callable[[Receipt], None]) -> None:
        self._finish, self._lock = finish, threading.Lock()
        self._inbox, self.pipe = multiprocessing.Pipe(duplex=False)
        self._done = collections.Counter[Receipt]()
        self._totals: dict[uuid.UUID, int] = {}

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """During the block, a batch is also finished while the loop waits for its next item."""
        stop = threading.Event()

        def listen() -> None:
            while not stop.wait(_POLL_S):
                with contextlib.suppress(ShoalError):  # The rows are offered again, or the loop gets that error too.
                    self.count([])

        threading.Thread(target=listen, name="shoal-receipts", daemon=True).start()
        try:
            yield
        finally:
            stop.set()

    def count(self, receipts: list[Receipt]) -> None:
        """The loop is done with an item that had these receipts."""
        with self._lock:
            self._done.update(receipts)
            while self._inbox.poll():
                self._totals.update([self._inbox.recv()])
            for receipt in [one for one, items in self._done.items() if items == self._totals.get(one.id)]:
                del self._done[receipt], self._totals[receipt.id]
                self._finish(receipt)

    def finish_rest(self) -> int:
        """After the last item, finish the batches that were expected in another. Returns how many there were."""
        self.count([])
        with self._lock:
            rest, self._done = list(self._done), collections.Counter()
        for receipt in rest:
            self._finish(receipt)
        return len(rest)
