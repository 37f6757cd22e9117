"""Aborting a gloo group, which gloo itself cannot do.

A gloo collective whose peer is frozen, or dead but not a neighbour, blocks until its timeout, and so does
destroying the group. But gloo fails every pending operation as soon as a connection closes. Each group has
one event loop, and Linux lists the sockets that an epoll descriptor watches, so they can be shut down.
"""

import contextlib
import os
import re
import socket
from collections.abc import Iterable
from pathlib import Path

_WATCHED = re.compile(r"^tfd:\s*(\d+) .* ino:([0-9a-f]+)", re.MULTILINE)


def event_loops() -> set[int]:
    """This process's epoll descriptors."""
    found = set()
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if "eventpoll" in str(entry.readlink()):
                found.add(int(entry.name))
    return found


def cut_connections(loops: Iterable[int]) -> None:
    for loop in loops:
        with contextlib.suppress(OSError):
            for descriptor, inode in _WATCHED.findall(Path(f"/proc/self/fdinfo/{loop}").read_text()):
                with contextlib.suppress(OSError):  # not a socket, not connected, or closed meanwhile
                    _cut(int(descriptor), int(inode, 16))


def _cut(descriptor: int, inode: int) -> None:
    copy = os.dup(descriptor)
    try:
        if os.fstat(copy).st_ino == inode:  # else the number has been reused
            connection = socket.socket(fileno=copy)
            try:
                connection.getpeername()  # raises for the listener, whose shutdown would abort the process
                connection.shutdown(socket.SHUT_RDWR)
            finally:
                connection.detach()
    finally:
        os.close(copy)
