"""Plain connections, for what ZeroMQ hides: a peer's death, and bytes that go straight to their place.

Both ends prove a secret by answering each other's challenge, before anything else is read. After that come
frames: a length, then a msgpack message. Raw bytes may follow a message that announces them. A connection that
leaves its host is encrypted: its frames always, and its raw bytes unless the end that dialled says otherwise.
"""

import asyncio
import contextlib
import enum
import hmac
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
from shoal.wire._cipher import Cipher

_MAX_FRAME_BYTES = 1 << 28

Endpoint = tuple[str, int] | str
"""A host and a port, or the name of a Unix socket."""

_LENGTH = struct.Struct("<I")
_TOKEN_BYTES = 32
_GREETING_BYTES = 2 * _TOKEN_BYTES + 1
_HANDSHAKE_S = 20.0
_BUFFERS_A_CALL = 512

_Message = TypeVar("_Message")


class _Privacy(enum.IntEnum):
    NONE = 0
    FRAMES = 1
    ALL = 2


def frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    if len(body) > _MAX_FRAME_BYTES:
        raise UsageError(
            f"A message of {len(body):,} bytes is over the limit of {_MAX_FRAME_BYTES:,}. Send fewer rows."
        )
    return _LENGTH.pack(len(body)) + body


class Stream:
    """A blocking connection. Every fault of the peer's, a malformed message included, is an `OSError`."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._privacy = _Privacy.NONE
        self._cipher: Cipher | None = None
        self._opened = memoryview(b"")  # the unread part of the last record
        _tune(connection)
        _open.add(connection)

    @property
    def encrypted(self) -> bool:
        return self._cipher is not None

    @classmethod
    def connect(cls, endpoint: Endpoint, secret: str, *, encrypt_bulk: bool = True) -> Self:
        stream = cls.dial(endpoint)
        stream.greet(secret, encrypt_bulk=encrypt_bulk)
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

    def greet(self, secret: str, *, encrypt_bulk: bool = True) -> None:
        with self._handshake():
            cipher = Cipher() if _leaves_host(self.socket) else None
            privacy = _Privacy.NONE if cipher is None else _Privacy.ALL if encrypt_bulk else _Privacy.FRAMES
            ours = bytes([privacy]) + _token(cipher)
            self.send_bytes([_proof(secret, b"client", self._read(_TOKEN_BYTES) + ours) + ours])
            answer = self._read(2 * _TOKEN_BYTES)
            theirs = bytes(answer[_TOKEN_BYTES:])
            _verify(answer[:_TOKEN_BYTES], secret, b"server", ours + theirs)
            if cipher is not None:
                cipher.agree(theirs, secret)
            self._privacy, self._cipher = privacy, cipher

    @classmethod
    def accept(cls, connection: socket.socket, secret: str) -> Self:
        stream, ours = cls(connection), os.urandom(_TOKEN_BYTES)
        with stream._handshake():
            stream.send_bytes([ours])
            answer, privacy, cipher = _answer(stream._read(_GREETING_BYTES), secret, ours)
            stream.send_bytes([answer])
        stream._privacy, stream._cipher = privacy, cipher
        return stream

    def send(self, message: object, buffers: Iterable[Any] = ()) -> None:
        if self._privacy is _Privacy.FRAMES:
            self.send_frame(frame(message))
            self.send_bytes(buffers)
        else:
            self.send_bytes([frame(message), *buffers])

    def send_frame(self, data: bytes) -> None:
        """Send what one or more calls of `frame` returned."""
        self._send([data], self._cipher)

    def receive(self, decoder: msgspec.msgpack.Decoder[_Message]) -> _Message:
        return _decode(decoder, self._read(_length(self._read(_LENGTH.size, self._cipher)), self._cipher))

    def send_bytes(self, buffers: Iterable[Any]) -> None:
        self._send(buffers, self._cipher if self._privacy is _Privacy.ALL else None)

    def receive_bytes(self, buffers: Iterable[Any]) -> None:
        self._receive(buffers, self._cipher if self._privacy is _Privacy.ALL else None)

    def wait(self, seconds: float) -> bool:
        """Whether there is something to receive, or the connection has ended, within that time."""
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(self._opened or poll.poll(seconds * 1000))

    def interrupt(self) -> None:
        """End the connection, and with it any other thread's wait on it."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()

    def _send(self, buffers: Iterable[Any], cipher: Cipher | None) -> None:
        for some in [buffers] if cipher is None else cipher.seal(map(memoryview, buffers)):
            _transfer(some, lambda views: self.socket.sendmsg(views, (), socket.MSG_NOSIGNAL))

    def _receive(self, buffers: Iterable[Any], cipher: Cipher | None) -> None:
        if cipher is None:
            _transfer(buffers, lambda views: self.socket.recvmsg_into(views, 0, socket.MSG_WAITALL)[0])
            return
        for buffer in buffers:
            view = memoryview(buffer)
            while view:
                opened = self._opened or cipher.open(self._read(cipher.length(self._read(_LENGTH.size))))
                size = min(len(view), len(opened))
                view[:size] = opened[:size]
                view, self._opened = view[size:], opened[size:]

    def _read(self, size: int, cipher: Cipher | None = None) -> bytearray:
        buffer = bytearray(size)
        self._receive([buffer], cipher)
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
    """The same connection, for an event loop and for frames alone. Sending never blocks."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._cipher: Cipher | None = None
        self._opened = bytearray()
        _tune(writer.get_extra_info("socket"))

    @classmethod
    async def adopt(cls, stream: Stream) -> Self:
        adopted = cls(*await asyncio.open_connection(sock=stream.socket))
        adopted._cipher = stream._cipher
        return adopted

    async def accept(self, secret: str) -> None:
        self._writer.write(ours := os.urandom(_TOKEN_BYTES))
        async with asyncio.timeout(_HANDSHAKE_S):
            answer, _, self._cipher = _answer(await self._read(_GREETING_BYTES), secret, ours)
            self._writer.write(answer)

    def send(self, message: object) -> None:
        if self._writer.is_closing():
            return
        if self._cipher is None:
            self._writer.write(frame(message))
        else:
            self._writer.write(b"".join(map(b"".join, self._cipher.seal([memoryview(frame(message))]))))

    async def receive(self, decoder: msgspec.msgpack.Decoder[_Message]) -> _Message:
        read = self._read if self._cipher is None else self._read_sealed
        return _decode(decoder, await read(_length(await read(_LENGTH.size))))

    def close(self) -> None:
        self._writer.close()

    async def _read(self, size: int) -> bytes:
        try:
            return await self._reader.readexactly(size)
        except asyncio.IncompleteReadError:
            raise ConnectionError("the connection was closed") from None

    async def _read_sealed(self, size: int) -> bytes:
        assert self._cipher is not None
        while len(self._opened) < size:
            self._opened += self._cipher.open(await self._read(self._cipher.length(await self._read(_LENGTH.size))))
        data = bytes(self._opened[:size])
        del self._opened[:size]
        return data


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
    if length > _MAX_FRAME_BYTES:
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


def _token(cipher: Cipher | None) -> bytes:
    return os.urandom(_TOKEN_BYTES) if cipher is None else cipher.public


def _answer(greeting: bytes | bytearray, secret: str, challenge: bytes) -> tuple[bytes, _Privacy, Cipher | None]:
    """Check a greeting: a proof, the privacy that it asks for, and a token that is a key if that needs one."""
    proof, theirs = greeting[:_TOKEN_BYTES], bytes(greeting[_TOKEN_BYTES:])
    _verify(proof, secret, b"client", challenge + theirs)
    privacy = _Privacy(min(theirs[0], _Privacy.ALL))
    cipher = Cipher() if privacy else None
    if cipher is not None:
        cipher.agree(theirs[1:], secret)
    ours = _token(cipher)
    return _proof(secret, b"server", theirs + ours) + ours, privacy, cipher


def _leaves_host(connection: socket.socket) -> bool:
    if connection.family == socket.AF_UNIX:
        return False
    peer = connection.getpeername()[0]
    return peer != connection.getsockname()[0] and not ipaddress.ip_address(peer).is_loopback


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
