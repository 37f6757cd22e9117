"""Connections over plain sockets. Unlike ZeroMQ, they show a peer's death at once, and receive bytes without a copy.

Both ends prove that they know a secret in a TLS handshake, before anything else is read. Then come frames, each a
length and a msgpack message. Raw ("bulk") bytes may follow a message that announces them.

Between hosts, frames are always encrypted, and bulk bytes are too unless the connecting end says otherwise. Within one
host nobody can listen in, so nothing after the handshake is encrypted.
"""

import asyncio
import contextlib
import ipaddress
import os
import select
import socket
import struct
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

import msgspec

from shoal.errors import UsageError
from shoal.wire._tls import BLOCK_BYTES, Encrypts, Tls

_MAX_FRAME_BYTES = 1 << 28

Endpoint = tuple[str, int] | str  # a host and a port, or the name of a Unix socket

_LENGTH = struct.Struct("<I")
_TLS_HEADER = struct.Struct("!xBxH")  # the major version, and the length
_HANDSHAKE_S = 20.0
_BUFFERS_PER_CALL = 512

_Message = TypeVar("_Message")


def frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    if len(body) > _MAX_FRAME_BYTES:
        raise UsageError(
            f"A message of {len(body):,} bytes is over the limit of {_MAX_FRAME_BYTES:,}. Send fewer rows."
        )
    return _LENGTH.pack(len(body)) + body


class Stream:
    """A blocking connection. Whatever the peer does wrong raises an `OSError`, even a malformed message."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.tls: Tls | None = None  # None if nothing is encrypted
        _set_options(connection)
        _open_sockets.add(connection)

    @classmethod
    def connect(cls, endpoint: Endpoint, secret: str, *, encrypt_bulk: bool = True) -> Self:
        stream = cls.dial(endpoint)
        stream.greet(secret, encrypt_bulk=encrypt_bulk)
        return stream

    @classmethod
    def dial(cls, endpoint: Endpoint) -> Self:
        """Open the socket only. Another thread can then `interrupt` the handshake, which `greet` makes."""
        if not isinstance(endpoint, str):
            return cls(socket.create_connection(endpoint, _HANDSHAKE_S))
        stream = cls(socket.socket(socket.AF_UNIX))
        with stream._handshake():
            stream.socket.connect(endpoint)
        return stream

    def greet(self, secret: str, *, encrypt_bulk: bool = True) -> None:
        with self._handshake():
            between_hosts = Encrypts.ALL if encrypt_bulk else Encrypts.FRAMES
            self._start_tls(Tls(secret, between_hosts if _leaves_host(self.socket) else Encrypts.NOTHING))

    @classmethod
    def accept(cls, connection: socket.socket, secret: str) -> Self:
        stream = cls(connection)
        with stream._handshake():
            stream._start_tls(Tls(secret))
        return stream

    def send(self, message: object, buffers: Iterable[Any] = ()) -> None:
        if self.tls is self._bulk_tls:
            self.send_bytes([frame(message), *buffers])
        else:
            self.send_frame(frame(message))
            self.send_bytes(buffers)

    def send_frame(self, data: bytes) -> None:
        """Send what one or more calls of `frame` returned."""
        self._send([data], self.tls)

    def receive(self, decoder: msgspec.msgpack.Decoder[_Message]) -> _Message:
        return _decode(decoder, self._read(_length(self._read(_LENGTH.size, self.tls)), self.tls))

    def send_bytes(self, buffers: Iterable[Any]) -> None:
        self._send(buffers, self._bulk_tls)

    def receive_bytes(self, buffers: Iterable[Any]) -> None:
        self._receive(buffers, self._bulk_tls)

    def wait(self, seconds: float) -> bool:
        """Wait until there is something to receive or the connection has ended. Return False on a timeout."""
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool((self.tls and self.tls.has_unread) or poll.poll(seconds * 1000))

    def interrupt(self) -> None:
        """End the connection, and with it any other thread's wait on it."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()

    @property
    def _bulk_tls(self) -> Tls | None:
        return self.tls if self.tls and self.tls.encrypts is Encrypts.ALL else None

    def _start_tls(self, tls: Tls) -> None:
        self._send([tls.handshake()], None)
        while tls.encrypts is None:
            self._feed(tls)
            self._send([tls.handshake()], None)
        self.tls = None if tls.encrypts is Encrypts.NOTHING else tls

    def _send(self, buffers: Iterable[Any], tls: Tls | None) -> None:
        for some in [buffers] if tls is None else ([records] for records in tls.encrypt(buffers)):
            _transfer(some, lambda views: self.socket.sendmsg(views, (), socket.MSG_NOSIGNAL))

    def _receive(self, buffers: Iterable[Any], tls: Tls | None) -> None:
        if tls is None:
            _transfer(buffers, lambda views: self.socket.recvmsg_into(views, 0, socket.MSG_WAITALL)[0])
            return
        for view in (memoryview(buffer) for buffer in buffers):
            while view := tls.decrypt_into(view):
                self._feed(tls)

    def _feed(self, tls: Tls) -> None:
        if tls.encrypts is Encrypts.ALL:
            tls.feed(self.socket.recv(BLOCK_BYTES))
        else:  # exactly one record, since raw bytes may follow it
            header = self._read(_TLS_HEADER.size)
            tls.feed(header + self._read(_record_length(header)))

    def _read(self, size: int, tls: Tls | None = None) -> bytearray:
        buffer = bytearray(size)
        self._receive([buffer], tls)
        return buffer

    @contextlib.contextmanager
    def _handshake(self) -> Any:
        self.socket.settimeout(_HANDSHAKE_S)
        try:
            yield
        except BaseException:
            self.close()
            raise
        self.socket.settimeout(None)


class AsyncStream:
    """A `Stream` for an event loop. It carries only frames, and sending never blocks."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.tls: Tls | None = None
        _set_options(writer.get_extra_info("socket"))

    @classmethod
    async def adopt(cls, stream: Stream) -> Self:
        adopted = cls(*await asyncio.open_connection(sock=stream.socket))
        adopted.tls = stream.tls
        return adopted

    async def accept(self, secret: str) -> None:
        tls = Tls(secret)
        async with asyncio.timeout(_HANDSHAKE_S):
            while tls.encrypts is None:  # a record at a time, since plain bytes may follow the last
                header = await self._read(_TLS_HEADER.size)
                tls.feed(header + await self._read(_record_length(header)))
                self._writer.write(tls.handshake())
        self.tls = None if tls.encrypts is Encrypts.NOTHING else tls

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message) if self.tls is None else b"".join(self.tls.encrypt([frame(message)])))

    async def receive(self, decoder: msgspec.msgpack.Decoder[_Message]) -> _Message:
        return _decode(decoder, await self._read(_length(await self._read(_LENGTH.size))))

    def close(self) -> None:
        self._writer.close()

    async def _read(self, size: int) -> bytes | bytearray:
        if self.tls is not None:
            view = memoryview(buffer := bytearray(size))
            while view := self.tls.decrypt_into(view):
                self.tls.feed(await self._reader.read(BLOCK_BYTES))
            return buffer
        try:
            return await self._reader.readexactly(size)
        except asyncio.IncompleteReadError:
            raise ConnectionError("the connection was closed") from None


def _transfer(buffers: Iterable[Any], move: Callable[[list[memoryview]], int]) -> None:
    """Call `move`, a send or a receive that returns its count of bytes, until it has been through every buffer."""
    views = [view for buffer in buffers if len(view := memoryview(buffer))]
    done = 0
    while done < len(views):
        if not (moved := move(views[done : done + _BUFFERS_PER_CALL])):
            raise ConnectionError("the connection was closed")
        while moved and moved >= len(views[done]):
            moved -= len(views[done])
            done += 1
        if moved:
            views[done] = views[done][moved:]


def _length(header: bytes | bytearray) -> int:
    (length,) = _LENGTH.unpack(header)
    if length > _MAX_FRAME_BYTES:
        raise ConnectionError(f"a message of {length:,} bytes is over the limit")
    return int(length)


def _record_length(header: bytes | bytearray) -> int:
    version, length = _TLS_HEADER.unpack(header)
    if version != 3:
        raise ConnectionError("the peer does not speak TLS")
    return int(length)


def _decode(decoder: msgspec.msgpack.Decoder[_Message], body: bytes | bytearray) -> _Message:
    try:
        return decoder.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ConnectionError(f"a message was malformed: {error}") from None


def _leaves_host(connection: socket.socket) -> bool:
    if connection.family == socket.AF_UNIX:
        return False
    peer = connection.getpeername()[0]
    return peer != connection.getsockname()[0] and not ipaddress.ip_address(peer).is_loopback


def _set_options(connection: Any) -> None:
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def _close_inherited() -> None:
    """Close the parent's connections in a forked child. Left open, they would hide the parent's death from peers."""
    for connection in list(_open_sockets):
        connection.close()


_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_inherited)
