"""Moves bytes between a client and the shards: through their memory if that is on this host, else over TCP."""

import contextlib
import functools
import mmap
import os
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import msgspec
import numpy as np

from shoal.cluster import usable_cores
from shoal.errors import CheckpointError
from shoal.queue import _protocol as p
from shoal.queue._client import pages as _pages
from shoal.queue._client.controller_link import Link
from shoal.queue._client.pages import Bytes
from shoal.wire import Stream

_DONE = msgspec.msgpack.Decoder(p.Done)
_COPY_THREADS = 8  # more do not find more memory bandwidth
_COPY_BYTES = 8 << 20  # for a thread at a time
_ALIGNMENT = 16

Job = Callable[[], None]


class Transfer(NamedTuple):
    offset: int
    buffer: Bytes


class ShardGone(Exception):
    """A shard was lost during a transfer, and the controller knows it. Ask again."""


class _Arena:
    """A shard's memory, mapped."""

    def __init__(self, file: int) -> None:
        self.file = os.fdopen(file, "r+b", 0)
        self.bytes = np.frombuffer(mmap.mmap(file, 0), np.uint8)
        self.written: set[int] = set()
        """The stretches of `_COPY_BYTES` that this process has had all the pages of."""

    def __del__(self) -> None:
        self.file.close()


class Transport:
    def __init__(self, link: Link, *, local: bool) -> None:
        self._link, self._local = link, local
        self._lock = threading.Lock()
        self._arenas: dict[int, _Arena | None] = {}
        self._idle: defaultdict[int, list[Stream]] = defaultdict(list)
        self._busy: dict[Stream, int] = {}
        self._threads = ThreadPoolExecutor(4 * (len(link.shards) + _COPY_THREADS), "shoal-queue-transfer")
        link.on_loss = self._forget

    def write(self, columns: Sequence[Bytes], pieces: list[p.Piece]) -> None:
        """When this returns or raises, nothing more of it will be written."""
        transfers = defaultdict(list)
        for piece in pieces:
            if not piece.size:
                continue
            for shard, offset in piece.copies:
                transfers[shard].append(Transfer(offset, columns[piece.column][piece.start : piece.start + piece.size]))
        self._move(transfers, writing=True)

    def read(self, located: p.Located, unpin: Callable[[list[int]], None]) -> list[Bytes]:
        """Each column's bytes. `unpin` is called with the columns that need their pins no more, now or later."""
        transfers: defaultdict[int, list[Transfer]] = defaultdict(list)
        jobs: list[Job] = []
        columns, borrowed = [], set()
        for index, runs in enumerate(located.runs):
            parts = list(self._lay_out(runs))
            mappable = [part for part in parts if located.lent and self._is_mappable(part[1], part[2], part[3])]
            phase = next(((offset - start) % p.PAGE for start, _, _, offset in mappable), 0)
            phase *= phase % min(runs[0].kind.itemsize, _ALIGNMENT) == 0
            columns.append(column := _pages.allocate(sum(run.size for run in runs), phase))
            in_step = {start for start, _, _, offset in mappable if (offset - start) % p.PAGE == phase}
            for start, size, shard, offset in parts:
                target = column[start : start + size]
                if start in in_step:
                    jobs.append(functools.partial(self._map, target, shard, offset))
                    borrowed.add(index)
                else:
                    transfers[shard].append(Transfer(offset, target))
        self._move(transfers, writing=False, others=jobs)
        for index in borrowed:
            _pages.lend(columns[index], functools.partial(unpin, [index]))
        unpin([index for index in range(len(columns)) if index not in borrowed])
        return columns

    def _lay_out(self, runs: list[p.Run]) -> Iterator[tuple[int, int, int, int]]:
        """Each run's start in its column and its size, and the shard and offset to read it from."""
        start = 0
        for run in runs:
            if run.size:
                if not run.copies:  # lost since a snapshot pinned it
                    raise ShardGone
                nearest = (place for place in run.copies if self._arena(place[0]) is not None)
                yield start, run.size, *next(nearest, run.copies[0])
            start += run.size

    def _is_mappable(self, size: int, shard: int, offset: int) -> bool:
        return _pages.CAN_MAP and size >= p.MAPPED_BYTES and offset < p.DISK and self._arena(shard) is not None

    def _map(self, target: Bytes, shard: int, offset: int) -> None:
        """Whole pages are mapped. The two ends share theirs with other rows, and are copied."""
        if (arena := self._arena(shard)) is None:
            raise ShardGone
        source = arena.bytes[offset : offset + len(target)]
        first = -offset % p.PAGE
        last = first + (len(target) - first) // p.PAGE * p.PAGE
        if _pages.overlay(target[first:last], arena.file.fileno(), offset + first):
            target[:first], target[last:] = source[:first], source[last:]
        else:
            target[:] = source

    def _move(self, transfers: dict[int, list[Transfer]], *, writing: bool, others: Sequence[Job] = ()) -> None:
        exchanges: list[Job] = []
        copies, copied = list(others), len(others) * _COPY_BYTES
        for shard, some in transfers.items():
            arena = self._arena(shard)
            if remote := [one for one in some if arena is None or one.offset >= p.DISK]:
                exchanges.append(functools.partial(self._exchange, shard, remote, writing))
            for one in some:
                if arena is not None and one.offset < p.DISK:
                    copied += len(one.buffer)
                    copies += (functools.partial(_copy, arena, part, writing) for part in _stretches(one))
        threads = min(usable_cores(), _COPY_THREADS, copied // (_COPY_BYTES // 2) + 1) if copies else 0
        self._run([*exchanges, *[functools.partial(_work_through, iter(copies))] * threads])

    def _run(self, jobs: list[Job]) -> None:
        futures: list[Future[None]] = []
        ours, counted = jobs[:1], Future[bool]()  # no job starts before it is sure to be waited for
        try:
            for job in jobs[1:]:
                try:
                    futures.append(self._threads.submit(_once_told, counted, job))
                except RuntimeError:  # the interpreter is shutting down
                    ours.append(job)
            counted.set_result(True)
            for job in ours:
                job()
        finally:
            if not counted.done():
                counted.set_result(False)
            _wait_out(lambda: wait(futures))
        for future in futures:
            future.result()

    def _exchange(self, shard: int, transfers: list[Transfer], writing: bool) -> None:
        transfers = sorted(transfers, key=lambda one: one.offset >= p.DISK)
        extents, buffers = [(one.offset, len(one.buffer)) for one in transfers], [one.buffer for one in transfers]
        try:
            with self._stream(shard) as stream:
                stream.send(*((p.Write(extents), buffers) if writing else (p.Read(extents), ())))
                done = stream.receive(_DONE)
                stream.receive_bytes(() if writing else buffers)
        except OSError as error:
            self._link.confirm_loss(shard, error)
            raise ShardGone from None
        if done.error is not None:
            raise CheckpointError(done.error)

    @contextlib.contextmanager
    def _stream(self, shard: int) -> Iterator[Stream]:
        with self._lock:
            stream = self._idle[shard].pop() if self._idle[shard] else None
        address = self._link.shards[shard]
        stream = stream or self._connect(shard, (address.host, address.port))
        with self._watched(shard, stream):
            try:
                yield stream
            except BaseException:
                _wait_out(functools.partial(_drain, stream))
                raise
        with self._lock:
            self._idle[shard].append(stream)

    @contextlib.contextmanager
    def _watched(self, shard: int, stream: Stream) -> Iterator[None]:
        """Within this, the loss of the shard or of the link interrupts the stream. Any error closes it."""
        try:
            with self._lock:
                self._busy[stream] = shard
            self._link.check()
            if shard in self._link.lost:
                raise ConnectionError("the shard is lost")
            yield
        except BaseException:
            stream.close()
            raise
        finally:
            with self._lock:
                self._busy.pop(stream, None)

    def _arena(self, shard: int) -> _Arena | None:
        if self._local and shard not in self._arenas:
            # If its socket is on another host, or its memory cannot be mapped, TCP does.
            self._arenas[shard] = None
            with (
                contextlib.suppress(OSError),
                contextlib.closing(self._connect(shard, self._link.shards[shard].local)) as link,
                self._watched(shard, link),
            ):
                for file in socket.recv_fds(link.socket, 1, 1, socket.MSG_CMSG_CLOEXEC)[1]:
                    self._arenas[shard] = _Arena(file)
        return self._arenas.get(shard)

    def _connect(self, shard: int, endpoint: tuple[str, int] | str) -> Stream:
        stream = Stream.dial(endpoint)
        with self._watched(shard, stream):
            stream.greet(self._link.secret, encrypt_bulk=self._link.settings.encrypt_bulk)
            stream.send(p.Hello(self._link.client))
            stream.receive(_DONE)
        return stream

    def _forget(self, lost: int | None) -> None:
        if lost is None:
            self._link.on_loss = lambda shard: None  # which was a reference cycle
        with self._lock:
            for shard in range(len(self._link.shards)) if lost is None else [lost]:
                self._arenas[shard] = None
                while self._idle[shard]:
                    self._idle[shard].pop().close()
            for stream, shard in self._busy.items():
                if lost in (None, shard):
                    stream.interrupt()


def _stretches(transfer: Transfer) -> Iterator[Transfer]:
    """Cut where the shard's offsets are multiples of `_COPY_BYTES`."""
    offset, rest = transfer
    while len(rest) > (room := _COPY_BYTES - offset % _COPY_BYTES):
        yield Transfer(offset, rest[:room])
        offset, rest = offset + room, rest[room:]
    yield Transfer(offset, rest)


def _copy(arena: _Arena, transfer: Transfer, writing: bool) -> None:
    offset, ours = transfer
    theirs = arena.bytes[offset : offset + len(ours)]
    if not writing:
        ours[:] = theirs
        return
    if len(ours) >= p.MAPPED_BYTES and offset // _COPY_BYTES not in arena.written:
        _pages.populate(theirs)
        if len(ours) == _COPY_BYTES:
            arena.written.add(offset // _COPY_BYTES)
    theirs[:] = ours


def _once_told(go: Future[bool], job: Job) -> None:
    if go.result():
        job()


def _work_through(jobs: Iterator[Job]) -> None:
    for job in jobs:
        job()


def _drain(stream: Stream) -> None:
    """Wait until the shard has finished with all that was sent."""
    with contextlib.suppress(OSError):
        stream.socket.shutdown(socket.SHUT_WR)
        while stream.socket.recv(1 << 20):
            pass


def _wait_out(wait: Callable[[], object]) -> None:
    """Put Ctrl-C off until `wait` returns. Otherwise memory might be reused while it is still being written."""
    try:
        wait()
    except BaseException:
        _wait_out(wait)
        raise
