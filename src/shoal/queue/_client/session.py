"""One process's connections to a queue, and the operations that take more than one request."""

import contextlib
import logging
import os
import time
from typing import Any

from shoal.errors import EndOfPartition, QueueTimeoutError, UsageError
from shoal.queue import _protocol as p
from shoal.queue._client.batch_meta import Key, meta_of
from shoal.queue._client.controller_link import ControllerLink
from shoal.queue._client.memory_mapping import Bytes
from shoal.queue._client.samplers import Chooser
from shoal.queue._client.transport import ShardGone, Transport

_WINDOW_ROWS, _WINDOW_BATCHES = 256, 4
_IDLE_PIN_BYTES = 2 << 20  # a smaller read is unpinned with the next message, which saves a tenth of its time
_log = logging.getLogger("shoal")


class Session:
    def __init__(self, address: str, *, local: bool) -> None:
        self.pid = os.getpid()
        self.link = ControllerLink(address)
        self.transport = Transport(self.link, local=local)

    def put(self, request: p.Reserve, buffers: list[Bytes]) -> p.Batch:
        """Reserve room, write the bytes, and commit. If a shard is lost meanwhile, try again on the others."""
        room, answer = f"room in the queue for a put to {request.partition!r}", list[p.Destination]
        while True:
            with contextlib.suppress(ShardGone), self.link.holding(request, answer, room) as (number, destinations):
                self.transport.write(buffers, destinations)
                batch: p.Batch | None = self.link.call(p.Commit(number), p.Batch | None)
                if batch is not None:
                    return batch

    def read(self, request: p.Locate) -> tuple[p.Located, list[Bytes]]:
        link = self.link
        while True:
            number, located = link.request(request, p.Located, "the queue")
            large = sum(segment.size for segments in located.segments for segment in segments) >= _IDLE_PIN_BYTES

            def unpin(columns: list[int], number: int = number, large: bool = large) -> None:
                link.post(p.Unpin(number, columns), urgent=large)

            try:
                return located, self.transport.read(located, unpin)
            except BaseException as error:
                link.post(p.Cancel(number))
                if not isinstance(error, ShardGone):
                    raise

    def take(self, query: p.Query, count: int, timeout: float | None) -> p.Batch:
        return _log_warnings(self._await_rows(p.Take(query, count, timeout), p.Batch, count))

    def choose(self, query: p.Query, count: int, timeout: float | None, chooser: Chooser, fields: list[Key]) -> p.Batch:
        """Let the user's sampler pick rows. If another client leases some of them first, let it pick again."""
        deadline, seen = None if timeout is None else time.monotonic() + timeout, -1
        window = max(_WINDOW_BATCHES * count, _WINDOW_ROWS // query.group_size * query.group_size)
        while True:
            left = None if deadline is None else max(deadline - time.monotonic(), 0)
            found: p.Candidates = self._await_rows(p.Peek(query, window, left, seen), p.Candidates, count)
            ready = meta_of(found.batch, fields)
            picked = chooser(ready, min(count, len(ready)) if found.final else count)
            ids = [] if picked is None else ready[list(picked)].row_ids
            if len(set(ids)) < len(ids):
                raise UsageError("The sampler chose a row twice.")
            if ids and (batch := self.link.call(p.TakeChosen(query, ids), p.Batch | None)):
                return _log_warnings(batch)
            if not ids and len(ready) == window and window < p.MAX_ROWS:
                window, seen = 2 * window, -1  # the sampler may want rows beyond those that it saw
            elif not ids and found.final:
                raise EndOfPartition(f"{query.partition!r} is sealed, and the sampler wants none of its last rows.")
            elif not ids and left == 0:  # in a busy partition, `Peek` itself never times out
                raise QueueTimeoutError(f"The sampler chose none of {len(ready):,} ready rows in {timeout:g} s.")
            else:
                seen = found.version

    def _await_rows(self, request: p.Take | p.Peek, kind: type, count: int) -> Any:
        try:
            return self.link.call(request, kind, _describe_wait(request.query, count))
        except EndOfPartition as end:
            if p.SET_ASIDE in str(end):  # callers rarely read this exception's text
                _log.warning("%s", end)
            raise


def _describe_wait(query: p.Query, count: int) -> str:
    fields = ", ".join("/".join(name) for name in query.fields)
    return f"{count} rows with {fields} for {query.task!r} in the queue's partition {query.partition!r}"


def _log_warnings(batch: p.Batch) -> p.Batch:
    for warning in batch.warnings:
        _log.warning("Task %r in %r: %s", batch.rows.task, batch.rows.partition, warning)
    return batch
