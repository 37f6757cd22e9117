"""Authenticated, typed messages between Shoal's processes. Nothing here is public.

`Listener` and `Connection` carry control messages over ZeroMQ. `Stream` carries the queue's traffic and files over TCP.
"""

from shoal.wire._sockets import MAX_MESSAGE_BYTES, Address, Connection, Listener
from shoal.wire._streams import AsyncStream, Stream, frame
