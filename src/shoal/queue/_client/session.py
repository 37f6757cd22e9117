"""One process's use of a queue: the exchanges that take more than one request."""

import contextlib
import logging
import os
import time
from typing import Any

from shoal.errors import EndOfPartition, QueueTimeoutError, UsageError
from shoal.queue import _protocol as p
from shoal.queue._client.controller_link import Link
from shoal.queue._client.meta import Key, meta_of
from shoal.queue._client.pages import Bytes
from shoal.queue._client.samplers import Chooser
from shoal.queue._client.transport import ShardGone, Transport
from shoal.queue._server import SET_ASIDE

_WINDOW_ROWS, _WINDOW_BATCHES = 256, 4
_IDLE_PIN_BYTES = 2 << 20  # less stays pinned until the next message, which saves a tenth of its get
_log = logging.getLogger("shoal")


class Session:
    def __init__(self, address: str, *, local: bool) -> None:
        self.pid = os.getpid()
        self.link = Link(address)
        self.transport = Transport(self.link, local=local)

    def put(self, request: p.Reserve, buffers: list[Bytes]) -> p.Batch:
        """Reserve, write, commit. Each new try has one shard fewer, so they end."""
        room = f"room in the queue for a put to {request.partition!r}"
        while True:
            with contextlib.suppress(ShardGone), self.link.holding(request, list[p.Piece], room) as (number, pieces):
                self.transport.write(buffers, pieces)
                batch: p.Batch | None = self.link.call(p.Commit(number), p.Batch | None)
                if batch is not None:
                    return batch

    def read(self, request: p.Locate) -> tuple[p.Located, list[Bytes]]:
        link = self.link
        while True:
            number, located = link.request(request, p.Located, "the queue")
            large = sum(run.size for runs in located.runs for run in runs) >= _IDLE_PIN_BYTES

            def unpin(columns: list[int], number: int = number, large: bool = large) -> None:
                link.post(p.Unpin(number, columns), urgent=large)

            try:
                return located, self.transport.read(located, unpin)
            except BaseException as error:
                link.post(p.Cancel(number))
                if not isinstance(error, ShardGone):
                    raise

    def take(self, query: p.Query, count: int, timeout: float | None) -> p.Batch:
        return _noted(self._await_rows(p.Take(query, count, timeout), p.Batch, count))

    def choose(self, query: p.Query, count: int, timeout: float | None, chooser: Chooser, fields: list[Key]) -> p.Batch:
        """Let the user's sampler pick. If another client is quicker to those rows, it picks again."""
        deadline, seen = None if timeout is None else time.monotonic() + timeout, -1
        window = max(_WINDOW_BATCHES * count, _WINDOW_ROWS // query.group_size * query.group_size)
        while True:
            left = None if deadline is None else max(deadline - time.monotonic(), 0)
            offer: p.Offer = self._await_rows(p.Peek(query, window, left, seen), p.Offer, count)
            ready = meta_of(offer.batch, fields)
            picked = chooser(ready, min(count, len(ready)) if offer.final else count)
            ids = [] if picked is None else ready[list(picked)].row_ids
            if len(set(ids)) < len(ids):
                raise UsageError("The sampler chose a row twice.")
            if ids and (batch := self.link.call(p.Claim(query, ids), p.Batch | None)):
                return _noted(batch)
            if not ids and len(ready) == window and window < p.MAX_ROWS:
                window, seen = 2 * window, -1  # what it wants may lie further on
            elif not ids and offer.final:
                raise EndOfPartition(f"{query.partition!r} is sealed, and the sampler wants none of its last rows.")
            elif not ids and left == 0:  # a busy partition always has something new to show
                raise QueueTimeoutError(f"The sampler chose none of {len(ready):,} ready rows in {timeout:g} s.")
            else:
                seen = offer.version

    def _await_rows(self, request: p.Take | p.Peek, kind: type, count: int) -> Any:
        try:
            return self.link.call(request, kind, _awaited(request.query, count))
        except EndOfPartition as end:
            if SET_ASIDE in str(end):  # callers rarely read the end's text
                _log.warning("%s", end)
            raise


def _awaited(query: p.Query, count: int) -> str:
    fields = ", ".join("/".join(name) for name in query.fields)
    return f"{count} rows with {fields} for {query.task!r} in the queue's partition {query.partition!r}"


def _noted(batch: p.Batch) -> p.Batch:
    for note in batch.notes:
        _log.warning("Task %r in %r: %s", batch.rows.task, batch.rows.partition, note)
    return batch
