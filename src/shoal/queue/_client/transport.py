"""Moves bytes between a client and the shards: through their memory if that is on this host, else over TCP."""

import contextlib
import functools
import itertools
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

from shoal._base import fault_point
from shoal.cluster import usable_cores
from shoal.errors import CheckpointError
from shoal.queue import _protocol as p
from shoal.queue._client import memory_mapping
from shoal.queue._client.controller_link import ControllerLink
from shoal.queue._client.memory_mapping import Bytes
from shoal.wire import Stream

_DONE = msgspec.msgpack.Decoder(p.Done)
_COPY_THREADS = 8  # more threads get no more memory bandwidth
_COPY_BYTES = 8 << 20  # how much one thread copies at a time
_IDLE_PIN_BYTES = 2 << 20  # a smaller read is unpinned with the next message, which saves a tenth of its time
_ALIGNMENT = 16
_ATTEMPTS = 5  # at one transfer, since a shard's process may be replaced in the middle of it

Job = Callable[[], None]


class Transfer(NamedTuple):
    offset: int
    buffer: Bytes


class ShardGone(Exception):
    """A shard was lost during a transfer, and the controller knows it. The caller should repeat its request."""


class _Arena:
    """A shard's memory, mapped into this process."""

    def __init__(self, file: int) -> None:
        self.file = os.fdopen(file, "r+b", 0)
        self.bytes = np.frombuffer(mmap.mmap(file, 0), np.uint8)
        self.written: set[int] = set()  # the regions of `_COPY_BYTES` whose pages are all set up in this process

    def __del__(self) -> None:
        self.file.close()


class Transport:
    """One process's connections to a queue: `link` to the controller, and as many as it needs to the shards."""

    def __init__(self, address: str, *, local: bool) -> None:
        self.link, self.pid, self._local = ControllerLink(address), os.getpid(), local
        self._lock = threading.Lock()
        self._arenas: dict[int, _Arena | None] = {}
        self._idle: defaultdict[int, list[Stream]] = defaultdict(list)
        self._busy: dict[Stream, int] = {}
        self._threads = ThreadPoolExecutor(4 * (self.link.settings.shards + _COPY_THREADS), "shoal-queue-transfer")
        self.link.on_loss = self._on_loss

    def put(self, request: p.Reserve, buffers: list[Bytes]) -> p.Batch:
        """Reserve room, write the bytes, and commit. If a shard is lost meanwhile, try again on the others."""
        room, answer = f"room in the queue for a put to {request.partition!r}", list[p.Destination]
        while True:
            number, destinations = self.link.request(request, answer, room)
            batch: p.Batch | None = None
            try:
                with contextlib.suppress(ShardGone):
                    self.write(buffers, destinations)
                    batch = self.link.call(p.Commit(number), p.Batch | None)
            finally:
                if batch is None:  # A commit ends the reservation, and a needless message would delay the next call.
                    self.link.post(p.Cancel(number))
            if batch is not None:
                return batch

    def get(self, request: p.Locate) -> tuple[p.Located, list[Bytes]]:
        """Pin the values, and read them. If a shard is lost meanwhile, try again on the others."""
        link = self.link
        while True:
            number, located = link.request(request, p.Located, "the queue")
            large = sum(segment.size for segments in located.segments for segment in segments) >= _IDLE_PIN_BYTES

            def unpin(columns: list[int], number: int = number, large: bool = large) -> None:
                link.post(p.Cancel(number, columns), urgent=large)

            try:
                return located, self.read(located.segments, located.lent, unpin)
            except BaseException as error:
                link.post(p.Cancel(number))
                if not isinstance(error, ShardGone):
                    raise

    def write(self, columns: Sequence[Bytes], destinations: list[p.Destination]) -> None:
        """Write a put's bytes. Once this has returned or raised, none of them is still on its way."""
        transfers = defaultdict(list)
        for part in destinations:
            for shard, offset in part.copies if part.size else ():
                transfers[shard].append(Transfer(offset, columns[part.column][part.start : part.start + part.size]))
        self._move(transfers, writing=True)

    def read(self, sources: list[list[p.Segment]], may_map: bool, unpin: Callable[[list[int]], None]) -> list[Bytes]:
        """Return each column's bytes. `unpin` is called at once for copied columns, and later for each mapped one."""
        transfers: defaultdict[int, list[Transfer]] = defaultdict(list)
        jobs: list[Job] = []
        columns, borrowed = [], set()
        for index, segments in enumerate(sources):
            parts = list(self._lay_out(segments))
            mappable = [part for part in parts if may_map and self._is_mappable(*part[1:])]
            # A segment can be mapped only if it starts at the same point of a page in the shard and in the column.
            phase = next(((offset - start) % p.PAGE for start, _, _, offset in mappable), 0)
            phase *= phase % min(segments[0].kind.itemsize, _ALIGNMENT) == 0
            columns.append(column := memory_mapping.allocate(sum(segment.size for segment in segments), phase))
            aligned = {start for start, _, _, offset in mappable if (offset - start) % p.PAGE == phase}
            for start, size, shard, offset in parts:
                target = column[start : start + size]
                if start in aligned:
                    jobs.append(functools.partial(self._map, target, shard, offset))
                    borrowed.add(index)
                else:
                    transfers[shard].append(Transfer(offset, target))
        self._move(transfers, writing=False, others=jobs)
        for index in borrowed:
            memory_mapping.track_borrowed(columns[index], functools.partial(unpin, [index]))
        unpin([index for index in range(len(columns)) if index not in borrowed])
        return columns

    def _lay_out(self, segments: list[p.Segment]) -> Iterator[tuple[int, int, int, int]]:
        """Yield each segment's start in its column, its size, and the shard and offset to read it from."""
        start = 0
        for segment in segments:
            if segment.size:
                if not segment.copies:  # lost since a snapshot pinned it
                    raise ShardGone
                nearest = (place for place in segment.copies if self._arena(place[0]) is not None)
                yield start, segment.size, *next(nearest, segment.copies[0])
            start += segment.size

    def _is_mappable(self, size: int, shard: int, offset: int) -> bool:
        return memory_mapping.CAN_MAP and size >= p.MAPPED_BYTES and offset < p.DISK and self._arena(shard) is not None

    def _map(self, target: Bytes, shard: int, offset: int) -> None:
        """Map a segment's whole pages. Its two ends share their pages with other rows, so they are copied."""
        if (arena := self._arena(shard)) is None:
            raise ShardGone
        source = arena.bytes[offset : offset + len(target)]
        first = -offset % p.PAGE
        last = first + (len(target) - first) // p.PAGE * p.PAGE
        if memory_mapping.overlay(target[first:last], arena.file.fileno(), offset + first):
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
                    copies += (functools.partial(_copy, arena, part, writing) for part in _split(one))
        threads = min(usable_cores(), _COPY_THREADS, copied // (_COPY_BYTES // 2) + 1) if copies else 0
        self._run_in_parallel([*exchanges, *[functools.partial(_run_all, iter(copies))] * threads])

    def _run_in_parallel(self, jobs: list[Job]) -> None:
        if len(jobs) < 2:
            _run_all(iter(jobs))
            return
        futures: list[Future[None]] = []
        ours, go = jobs[:1], Future[bool]()  # no job starts until it is certain that we will wait for it
        try:
            for job in jobs[1:]:
                try:
                    futures.append(self._threads.submit(_run_if, go, job))
                except RuntimeError:  # the interpreter is shutting down
                    ours.append(job)
            go.set_result(True)
            for job in ours:
                job()
        finally:
            if not go.done():
                go.set_result(False)
            _uninterrupted(lambda: wait(futures))
        for future in futures:
            future.result()

    def _exchange(self, shard: int, transfers: list[Transfer], writing: bool) -> None:
        transfers = sorted(transfers, key=lambda one: one.offset >= p.DISK)
        extents, buffers = [(one.offset, len(one.buffer)) for one in transfers], [one.buffer for one in transfers]
        for attempt in itertools.count(1):
            try:
                with self._stream(shard) as stream:
                    stream.send(*((p.Write(extents), buffers) if writing else (p.Read(extents), ())))
                    done = stream.receive(_DONE)
                    stream.receive_bytes(() if writing else buffers)
                break
            except OSError as error:
                if attempt == _ATTEMPTS or shard in self.link.lost or not isinstance(error, ConnectionError):
                    self.link.confirm_loss(shard, error)
                    raise ShardGone from None
                with self._lock:
                    self._close_idle(shard)
        if done.error is not None:
            raise CheckpointError(done.error)

    @contextlib.contextmanager
    def _stream(self, shard: int) -> Iterator[Stream]:
        with self._lock:
            stream = self._idle[shard].pop() if self._idle[shard] else None
        address = self.link.shards[shard]
        stream = stream or self._connect(shard, (address.host, address.port))
        with self._watched(shard, stream):
            try:
                yield stream
            except BaseException:
                _uninterrupted(functools.partial(_drain, stream))
                raise
        with self._lock:
            self._idle[shard].append(stream)

    @contextlib.contextmanager
    def _watched(self, shard: int, stream: Stream) -> Iterator[None]:
        """During the block, losing the shard or the controller interrupts the stream. Any error closes it."""
        try:
            with self._lock:
                self._busy[stream] = shard
            self.link.check()
            if shard in self.link.lost:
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
            # If the shard is on another host, or its memory cannot be mapped, this stays None and TCP is used.
            self._arenas[shard] = None
            with (
                contextlib.suppress(OSError),
                contextlib.closing(self._connect(shard, self.link.shards[shard].local)) as link,
                self._watched(shard, link),
            ):
                for file in socket.recv_fds(link.socket, 1, 1, socket.MSG_CMSG_CLOEXEC)[1]:
                    self._arenas[shard] = _Arena(file)
        return self._arenas.get(shard)

    def _connect(self, shard: int, endpoint: tuple[str, int] | str) -> Stream:
        stream = Stream.dial(endpoint)
        with self._watched(shard, stream):
            stream.greet(self.link.secret, encrypt_bulk=self.link.settings.encrypt_bulk)
            stream.send(p.Hello(self.link.client))
            stream.receive(_DONE)
        return stream

    def _close_idle(self, shard: int) -> None:
        while self._idle[shard]:
            self._idle[shard].pop().close()

    def _on_loss(self, lost: int | None) -> None:
        if lost is None:
            self.link.on_loss = lambda shard: None  # breaks a reference cycle
        with self._lock:
            for shard in self.link.shards if lost is None else [lost]:
                self._arenas[shard] = None
                self._close_idle(shard)
            for stream, shard in self._busy.items():
                if lost in (None, shard):
                    stream.interrupt()


def _split(transfer: Transfer) -> Iterator[Transfer]:
    """Split a transfer where the shard's offsets are multiples of `_COPY_BYTES`."""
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
        fault_point("queue.copying_into_new_pages")
        memory_mapping.populate(theirs)
        if len(ours) == _COPY_BYTES:
            arena.written.add(offset // _COPY_BYTES)
    theirs[:] = ours


def _run_if(go: Future[bool], job: Job) -> None:
    if go.result():
        job()


def _run_all(jobs: Iterator[Job]) -> None:
    for job in jobs:
        job()


def _drain(stream: Stream) -> None:
    """Wait until the shard has finished with all that was sent."""
    with contextlib.suppress(OSError):
        stream.socket.shutdown(socket.SHUT_WR)
        while stream.socket.recv(1 << 20):
            pass


def _uninterrupted(wait: Callable[[], object]) -> None:
    """Delay Ctrl-C until `wait` returns. Otherwise memory might be reused while it is still being written."""
    try:
        wait()
    except BaseException:
        _uninterrupted(wait)
        raise
