"""Control messages: msgspec structs sent over ZeroMQ between one listener and many connections.

The listener makes a CURVE key pair, and uses the *public* key as the secret in its address. The CURVE handshake never
sends that key, and cannot start without it. So ZeroMQ drops a peer that lacks the secret before any of its bytes reach
Python. Everything after the handshake is encrypted.
"""

import contextlib
import logging
import os
import select
import threading
import uuid
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

import msgspec
import zmq

from shoal.errors import UsageError

MAX_MESSAGE_BYTES = 1 << 30
_NEVER_MS = 1 << 29
# These are plain numbers, since arithmetic on pyzmq's enums takes longer than sending does.
_EVENTS, _POLLIN, _MORE, _NO_WAIT = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.SNDMORE), int(zmq.DONTWAIT)

_Incoming = TypeVar("_Incoming")
_log = logging.getLogger("shoal")


@dataclass(frozen=True)
class Address:
    """Where a listener is, and the secret that it asks for."""

    endpoint: str
    secret: str = field(repr=False)


class _Endpoint(Generic[_Incoming]):
    """A socket on which any thread may send while one thread receives. Sending never blocks."""

    def __init__(self, kind: int, incoming: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[_Incoming] = msgspec.msgpack.Decoder(incoming)
        self._lock = threading.Lock()
        self._context = zmq.Context()
        self._socket = self._context.socket(kind)
        self._socket.sndhwm = self._socket.rcvhwm = 0
        self._socket.maxmsgsize = MAX_MESSAGE_BYTES + 1024  # CURVE's envelope counts too
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._wakeup_lock = threading.RLock()  # re-entrant, since a signal handler may call `wake`
        self._closed = self._receiving = False
        self._routed = kind == zmq.ROUTER
        self._poll = select.poll()
        self._poll.register(self._wakeup, select.POLLIN)
        self._poll.register(self._socket.fileno(), select.POLLIN)

    def wake(self) -> None:
        """End the current or next `receive` early. Safe in any thread, and in a signal handler."""
        with self._wakeup_lock:
            if not self._closed:
                os.eventfd_write(self._wakeup, 1)

    def close(self) -> None:
        """Close the socket. Messages that are still unsent get 200 ms to leave."""
        with self._lock, self._wakeup_lock:
            if not self._closed:
                self._closed = True
                self._context.destroy(linger=200)
                os.close(self._wakeup)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, route: bytes | None, message: msgspec.Struct) -> None:
        body = msgspec.msgpack.encode(message)
        if len(body) > MAX_MESSAGE_BYTES:
            raise UsageError(
                f"A message of {len(body):,} bytes is over the limit of {MAX_MESSAGE_BYTES:,}. "
                "Pass large values through files."
            )
        with self._lock:
            if self._closed:
                return
            if route is not None:
                self._socket.send(route, _MORE)
            self._socket.send(body)
            # ZeroMQ's descriptor is edge-triggered, and a send can swallow the edge of an arrival.
            if self._receiving and int(self._socket.get(_EVENTS)) & _POLLIN:
                self.wake()

    def _receive(self, timeout: float) -> list[tuple[bytes, _Incoming]]:
        self._receiving = True
        if not (arrived := self._drain()):
            self._poll.poll(min(max(timeout, 0) * 1000, _NEVER_MS))
            with contextlib.suppress(BlockingIOError):
                os.eventfd_read(self._wakeup)
            arrived = self._drain()
        self._receiving = False
        messages = []
        for route, body in arrived:
            try:
                messages.append((route, self._decoder.decode(body)))
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                _log.warning("Dropped a malformed message: %s", error)
        return messages

    def _drain(self) -> list[tuple[bytes, bytes]]:
        arrived: list[tuple[bytes, bytes]] = []
        with self._lock, contextlib.suppress(zmq.Again):
            while len(arrived) < 4096:  # so that a busy sender cannot keep the receiver from its other duties
                route = self._socket.recv(_NO_WAIT) if self._routed else b""
                while (frame := self._socket.recv(_NO_WAIT, copy=False)).more:
                    pass
                arrived.append((route, frame.bytes))
        return arrived


class Listener(_Endpoint[_Incoming]):
    """Accepts connections that know `address`, and decodes what they send as `incoming`."""

    def __init__(self, incoming: Any, host: str = "127.0.0.1") -> None:
        super().__init__(zmq.ROUTER, incoming)
        public_key, self._socket.curve_secretkey = zmq.curve_keypair()
        self._socket.curve_server = True
        self._socket.bind(f"tcp://{host}:*")
        self.address = Address(self._socket.getsockopt_string(zmq.LAST_ENDPOINT), public_key.decode())

    def send(self, peer: str, message: msgspec.Struct) -> None:
        """Send to the connection named `peer`. If that has gone, the message is dropped."""
        self._send(peer.encode(), message)

    def receive(self, timeout: float) -> list[tuple[str, _Incoming]]:
        """Return the (peer, message) pairs that have arrived. If there are none, wait up to `timeout` seconds."""
        return [(peer.decode(errors="replace"), message) for peer, message in self._receive(timeout)]


class Connection(_Endpoint[_Incoming]):
    """A connection to a listener, which knows it by `name`. Messages arrive in the order sent.

    A broken connection goes silent and never reconnects, because neither end would notice the messages that were lost.
    """

    def __init__(self, address: Address, incoming: Any, name: str | None = None) -> None:
        super().__init__(zmq.DEALER, incoming)
        self._socket.routing_id = (name or uuid.uuid4().hex).encode()
        self._socket.curve_publickey, self._socket.curve_secretkey = zmq.curve_keypair()
        self._socket.curve_serverkey = address.secret.encode()
        self._socket.reconnect_ivl = _NEVER_MS  # with -1, what had arrived before the break would be dropped
        self._socket.connect(address.endpoint)

    def send(self, message: msgspec.Struct) -> None:
        self._send(None, message)

    def receive(self, timeout: float) -> list[_Incoming]:
        """Return the messages that have arrived. If there are none, wait up to `timeout` seconds."""
        return [message for _, message in self._receive(timeout)]
