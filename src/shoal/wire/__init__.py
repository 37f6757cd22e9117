"""Authenticated, typed messages between Shoal's processes. Nothing here is public."""

from shoal.wire._sockets import MAX_MESSAGE_BYTES, Address, Connection, Listener
from shoal.wire._streams import AsyncStream, Stream, frame

__all__ = ["MAX_MESSAGE_BYTES", "Address", "AsyncStream", "Connection", "Listener", "Stream", "frame"]
