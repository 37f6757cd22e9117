"""A shard's process. It reads and writes at the offsets that it is given, in memory and in a spill file.

The memory is an anonymous file, which clients on this host map. It is in no file system, so the size of
/dev/shm does not limit it, and it is freed when the last process that uses it ends.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import socket
import tempfile
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from shoal._base import allow_many_open
from shoal.errors import ConfigError
from shoal.queue import _protocol as p
from shoal.queue._server.shard_parent import keep_running
from shoal.wire import Stream

_MESSAGES: msgspec.msgpack.Decoder[p.ToShard] = msgspec.msgpack.Decoder(p.ToShard)
_DONE = msgspec.msgpack.Decoder(p.Done)
_DISK_CHUNK = 1 << 20
_LONGEST_FREEZE_S, _PULL_SILENCE_S = 10.0, 20.0
_PUNCH_HOLE_KEEP_SIZE = 3


def main(payload: bytes) -> None:
    """Open the memory, the spill file and the listeners in the parent, so that they outlive the shard's process."""
    boot = msgspec.msgpack.decode(payload, type=p.Boot)
    allow_many_open()
    memory, name = os.memfd_create("shoal-queue"), f"\0shoal-{uuid.uuid4().hex}"
    os.ftruncate(memory, boot.settings.arena_bytes)
    spill = None if boot.settings.spill_dir is None else open_spill_file(boot.settings.spill_dir)
    remote = socket.create_server((boot.host, 0), backlog=1024)
    local = socket.create_server(name, family=socket.AF_UNIX, backlog=1024)
    boot.announce(remote.getsockname()[1], name)

    def serve() -> threading.Event:
        shard = _Shard(boot, memory, -1 if spill is None else spill.fileno())
        for listener in (remote, local):
            threading.Thread(target=shard.accept, args=[listener], daemon=True).start()
        return shard.controller_gone

    # A frozen process must be replaced before the controller, or a client's handshake, gives up on the shard.
    keep_running(serve, min(boot.settings.heartbeat_timeout_s / 2, _LONGEST_FREEZE_S))


def open_spill_file(folder: str) -> BinaryIO:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=folder)
    except OSError as error:
        raise ConfigError(f"Cannot write in the spill_dir {folder}: {error.strerror}.") from None


class _Shard:
    def __init__(self, boot: p.Boot, memory: int, spill: int) -> None:
        self.controller_gone = threading.Event()
        self._secret, self._settings = boot.secret, boot.settings
        self._file, self._spill_descriptor = memory, spill
        self._memory = memoryview(mmap.mmap(memory, 0))
        self._serving: dict[threading.Thread, tuple[int | None, Stream]] = {}

    def accept(self, listener: socket.socket) -> None:
        while True:
            try:
                threading.Thread(target=self._serve, args=[listener.accept()[0]], daemon=True).start()
            except (OSError, RuntimeError):  # out of descriptors or threads, for now
                self.controller_gone.wait(0.1)

    def _serve(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError), connection:
            stream = Stream.accept(connection, self._secret)
            if not isinstance(hello := stream.receive(_MESSAGES), p.Hello):
                return
            self._serving[threading.current_thread()] = hello.client, stream
            try:
                stream.send(p.Done(pid=os.getpid()))
                if connection.family == socket.AF_UNIX:
                    socket.send_fds(connection, [b"\0"], [self._file])
                while True:
                    self._handle(stream, stream.receive(_MESSAGES))
            finally:
                del self._serving[threading.current_thread()]
                if hello.client is None:
                    self.controller_gone.set()

    def _handle(self, stream: Stream, message: p.ToShard) -> None:
        error = None
        match message:
            case p.Read(extents):
                self._read(stream, extents)
                return
            case p.Write(extents):
                error = self._write(stream, extents)
            case p.Pull():
                error = self._pull(message)
            case p.Fence(client):
                for thread, (owner, theirs) in self._serving.copy().items():
                    if owner == client:
                        theirs.interrupt()
                        thread.join()
            case p.Trim(extents):
                for offset, size in extents:
                    self._trim(offset, size)
        stream.send(p.Done(error, os.fstat(self._file).st_blocks * 512))

    def _read(self, stream: Stream, extents: list[p.Extent]) -> None:
        stream.send(p.Done(), [self._view(*extent) for extent in extents if extent[0] < p.DISK])
        for offset, size in _on_disk(extents):
            if len(data := os.pread(self._spill_descriptor, size, offset)) < size:
                raise OSError(errno.EIO, "the spill file is too short")
            stream.send_bytes([data])

    def _write(self, stream: Stream, extents: list[p.Extent]) -> str | None:
        stream.receive_bytes([self._view(*extent) for extent in extents if extent[0] < p.DISK])
        error = None
        for offset, size in _on_disk(extents):
            stream.receive_bytes([rest := memoryview(bytearray(size))])
            try:
                while rest and error is None:
                    rest = rest[os.pwrite(self._spill_descriptor, rest, offset + size - len(rest)) :]
            except OSError as problem:
                folder = self._settings.spill_dir
                error = f"The queue cannot spill to {folder}: {problem.strerror}. Make room, or clear rows."
        return error

    def _pull(self, pull: p.Pull) -> str | None:
        endpoint, settings = (pull.source.host, pull.source.port), self._settings
        try:
            source = Stream.connect(endpoint, self._secret, encrypt_bulk=settings.encrypt_bulk)
            with contextlib.closing(source):
                source.socket.settimeout(min(settings.heartbeat_timeout_s, _PULL_SILENCE_S))
                for request in (p.Hello(p.REBUILDER), p.Read(pull.theirs)):
                    source.send(request)
                    source.receive(_DONE)
                return self._write(source, pull.ours)
        except OSError as error:
            return f"The shard at {endpoint[0]}:{endpoint[1]} could not be read: {error}."

    def _trim(self, offset: int, size: int) -> None:
        file, offset = (self._file, offset) if offset < p.DISK else (self._spill_descriptor, offset - p.DISK)
        # A file system that cannot do this just keeps the space, for reuse.
        ctypes.CDLL(None).fallocate(file, _PUNCH_HOLE_KEEP_SIZE, ctypes.c_int64(offset), ctypes.c_int64(size))

    def _view(self, offset: int, size: int) -> memoryview:
        if offset + size > len(self._memory):
            raise OSError(errno.EINVAL, "an extent is outside the shard")
        return self._memory[offset : offset + size]


def _on_disk(extents: list[p.Extent]) -> Iterator[p.Extent]:
    """Yield the spilled extents in chunks, as offsets in the file. Their bytes are sent after those in memory."""
    for offset, size in extents:
        if offset >= p.DISK:
            for start in range(0, size, _DISK_CHUNK):
                yield offset - p.DISK + start, min(_DISK_CHUNK, size - start)
