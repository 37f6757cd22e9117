"""Authenticated, typed messages between Shoal's processes. Nothing here is public."""

from shoal.wire._sockets import MAX_MESSAGE_BYTES, Address, Connection, Listener

__all__ = ["MAX_MESSAGE_BYTES", "Address", "Connection", "Listener"]
