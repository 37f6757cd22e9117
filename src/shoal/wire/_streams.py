"""Plain connections, for what ZeroMQ hides: a peer's death, and bytes that go straight to their place.

Both ends prove a secret by answering each other's challenge, before anything else is read. After that come
frames: a length, then a msgpack message. Raw bytes may follow a message that announces them. Nothing is encrypted.
"""

import asyncio
import contextlib
import hmac
import os
import select
import socket
import struct
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

import msgspec

from shoal.errors import UsageError

MAX_FRAME_BYTES = 1 << 28

Endpoint = tuple[str, int] | str
"""A host and a port, or the name of a Unix socket."""

_LENGTH = struct.Struct("<I")
_TOKEN_BYTES = 32
_HANDSHAKE_S = 20.0
_BUFFERS_A_CALL = 512

_Message = TypeVar("_Message")


def frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    if len(body) > MAX_FRAME_BYTES:
        raise UsageError(f"A message of {len(body):,} bytes is over the limit of {MAX_FRAME_BYTES:,}. Send fewer rows.")
    return _LENGTH.pack(len(body)) + body


class Stream:
    """A blocking connection. Every fault of the peer's, a malformed message included, is an `OSError`."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        _tune(connection)
        _open.add(connection)

    @classmethod
    def connect(cls, endpoint: Endpoint, secret: str) -> Self:
        stream = cls.dial(endpoint)
        stream.greet(secret)
        return stream

    @classmethod
    def dial(cls, endpoint: Endpoint) -> Self:
        """The first half of `connect`, for a caller that may have to `interrupt` the second."""
        if not isinstance(endpoint, str):
            return cls(socket.create_connection(endpoint, _HANDSHAKE_S))
        stream = cls(socket.socket(socket.AF_UNIX))
        with stream._handshake():
            stream.socket.connect(endpoint)
        return stream

    def greet(self, secret: str) -> None:
        with self._handshake():
            ours = os.urandom(_TOKEN_BYTES)
            self.send_bytes([_proof(secret, b"client", self._read(_TOKEN_BYTES)) + ours])
            _verify(self._read(_TOKEN_BYTES), secret, b"server", ours)

    @classmethod
    def accept(cls, connection: socket.socket, secret: str) -> Self:
        stream, ours = cls(connection), os.urandom(_TOKEN_BYTES)
        with stream._handshake():
            stream.send_bytes([ours])
            stream.send_bytes([_answer(stream._read(2 * _TOKEN_BYTES), secret, ours)])
        return stream

    def send(self, message: object, buffers: Iterable[Any] = ()) -> None:
        self.send_bytes([frame(message), *buffers])

    def receive(self, decoder: msgspec.msgpack.Decoder[_Message]) -> _Message:
        return _decode(decoder, self._read(_length(self._read(_LENGTH.size))))

    def send_bytes(self, buffers: Iterable[Any]) -> None:
        _transfer(buffers, lambda views: self.socket.sendmsg(views, (), socket.MSG_NOSIGNAL))

    def receive_bytes(self, buffers: Iterable[Any]) -> None:
        _transfer(buffers, lambda views: self.socket.recvmsg_into(views, 0, socket.MSG_WAITALL)[0])

    def wait(self, seconds: float) -> bool:
        """Whether there is something to receive, or the connection has ended, within that time."""
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(seconds * 1000))

    def interrupt(self) -> None:
        """End the connection, and with it any other thread's wait on it."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()

    def _read(self, size: int) -> bytearray:
        buffer = bytearray(size)
        self.receive_bytes([buffer])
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
    """The same connection, for an event loop. Sending never blocks."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        _tune(writer.get_extra_info("socket"))

    @classmethod
    async def adopt(cls, stream: Stream) -> Self:
        return cls(*await asyncio.open_connection(sock=stream.socket))

    async def accept(self, secret: str) -> None:
        self._writer.write(ours := os.urandom(_TOKEN_BYTES))
        async with asyncio.timeout(_HANDSHAKE_S):
            self._writer.write(_answer(await self._read(2 * _TOKEN_BYTES), secret, ours))

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def receive(self, decoder: msgspec.msgpack.Decoder[_Message]) -> _Message:
        return _decode(decoder, await self._read(_length(await self._read(_LENGTH.size))))

    def close(self) -> None:
        self._writer.close()

    async def _read(self, size: int) -> bytes:
        try:
            return await self._reader.readexactly(size)
        except asyncio.IncompleteReadError:
            raise ConnectionError("the connection was closed") from None


def _transfer(buffers: Iterable[Any], move: Callable[[list[memoryview]], int]) -> None:
    views = [view for buffer in buffers if len(view := memoryview(buffer))]
    done = 0
    while done < len(views):
        if not (moved := move(views[done : done + _BUFFERS_A_CALL])):
            raise ConnectionError("the connection was closed")
        while moved and moved >= len(views[done]):
            moved -= len(views[done])
            done += 1
        if moved:
            views[done] = views[done][moved:]


def _length(header: bytes | bytearray) -> int:
    (length,) = _LENGTH.unpack(header)
    if length > MAX_FRAME_BYTES:
        raise ConnectionError(f"a message of {length:,} bytes is over the limit")
    return int(length)


def _decode(decoder: msgspec.msgpack.Decoder[_Message], body: bytes | bytearray) -> _Message:
    try:
        return decoder.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ConnectionError(f"a message was malformed: {error}") from None


def _proof(secret: str, role: bytes, challenge: bytes | bytearray) -> bytes:
    return hmac.digest(secret.encode(), role + challenge, "sha256")


def _verify(proof: bytes | bytearray, secret: str, role: bytes, challenge: bytes) -> None:
    if not hmac.compare_digest(proof, _proof(secret, role, challenge)):
        raise ConnectionError("the secret is wrong")


def _answer(greeting: bytes | bytearray, secret: str, challenge: bytes) -> bytes:
    _verify(greeting[:_TOKEN_BYTES], secret, b"client", challenge)
    return _proof(secret, b"server", greeting[_TOKEN_BYTES:])


def _tune(connection: Any) -> None:
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def _close_inherited() -> None:
    """A forked child that kept its parent's connections open would hide the parent's death."""
    for connection in list(_open):
        connection.close()


_open: weakref.WeakSet[socket.socket] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_inherited)
