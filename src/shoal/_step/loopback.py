"""Keeping torch's sockets on loopback when all of a group's processes are on one machine.

gloo, NCCL and torch's store ask for no secret, and by default they listen where the network can reach them.
"""

import contextlib
import errno
import ipaddress
import os
import socket
from collections.abc import Iterator

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore
from torch.distributed.constants import default_pg_timeout

from shoal.errors import ConfigError


def on_one_machine(size: int) -> bool:
    """Whether all `size` processes are on this machine, by the variables that a trainer or torchrun sets."""
    if size == 1:
        return True
    if "LOCAL_WORLD_SIZE" in os.environ:
        return os.environ["LOCAL_WORLD_SIZE"] == str(size)
    return _loopback_address(os.environ.get("MASTER_ADDR", "")) is not None


def gloo_on_loopback(size: int) -> contextlib.AbstractContextManager[None]:
    """For the gloo groups that are made within this, if `on_one_machine`. gloo reads its variable for each group."""
    return environment_variable("GLOO_SOCKET_IFNAME", "lo") if on_one_machine(size) else contextlib.nullcontext()


@contextlib.contextmanager
def environment_variable(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before


def store_on_loopback(rank: int, size: int) -> Store:
    """The store at `MASTER_PORT`. Unless it is given a socket, torch's listens on every interface."""
    host, port = _loopback_address(os.environ["MASTER_ADDR"]) or "127.0.0.1", os.environ["MASTER_PORT"]
    if not port.isdecimal() or not 0 < int(port) < 1 << 16:
        raise ConfigError(f"MASTER_PORT is {port!r}. Set it to a free port, the same for every process.")
    descriptor = None
    if rank == 0:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            descriptor = socket.create_server((host, int(port)), family=family, backlog=1024).detach()
        except OSError as error:
            if error.errno != errno.EADDRINUSE:  # torch shares a store that this process still has, or else fails
                raise
    store = TCPStore(
        host, int(port), size, rank == 0, default_pg_timeout, multi_tenant=True, master_listen_fd=descriptor
    )
    return PrefixStore("default_pg", store)


def _loopback_address(host: str) -> str | None:
    with contextlib.suppress(ValueError):
        return host if ipaddress.ip_address(host).is_loopback else None
    return "127.0.0.1" if host == "localhost" else None
