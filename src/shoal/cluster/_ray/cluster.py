"""Many machines, through Ray Core. Ray itself is imported only when a `RayCluster` is made.

Ray reserves: each slot is an idle actor that holds its resources. Shoal starts: an agent on each node in use
forks the processes from a warm server. Both are owned by the driver, so Ray ends them if it dies.
"""

import functools
import os
from typing import TYPE_CHECKING

from shoal._base import install_line
from shoal.cluster._runtime import Cluster
from shoal.errors import ClusterError, ConfigError

if TYPE_CHECKING:
    from shoal.cluster._ray.runtime import RayRuntime


class RayCluster(Cluster):
    """A running Ray cluster. Thread-safe.

    Args:
        address: Its head, as "HOST:PORT". "auto" is the cluster that this process has joined, else the one at
            `RAY_ADDRESS`, else the one that this machine is a node of. Only "local" starts a new one, on loopback.
        interface: The network interface for control, collectives, state hand-over and the queue: a name such as
            "eth0", or a network such as "10.0.0.0/16". By default `SHOAL_INTERFACE`, else the one that Ray uses.
        encrypt_bulk: Whether the queue's values, and files on their way to and from workers, are encrypted
            between hosts. Shoal's messages always are.
    """

    _runtime: "RayRuntime"

    def __init__(self, address: str = "auto", *, interface: str | None = None, encrypt_bulk: bool = True) -> None:
        for name, value in (("address", address), ("interface", "lo" if interface is None else interface)):
            if not isinstance(value, str) or not value:
                raise ConfigError(f"RayCluster's {name} must be text, not {value!r}.")
        if not isinstance(encrypt_bulk, bool):
            raise ConfigError(f"encrypt_bulk must be True or False, not {encrypt_bulk!r}.")
        try:
            from shoal.cluster._ray.joining import join, leave
            from shoal.cluster._ray.runtime import RayRuntime
        except ModuleNotFoundError as error:
            if error.name != "ray":
                raise
            raise ClusterError(f"Ray is not installed. {install_line('ray')}") from None
        interface = interface or os.environ.get("SHOAL_INTERFACE") or ("lo" if address == "local" else None)
        join(address, self)
        self._leave = functools.partial(leave, self)
        try:
            self._runtime = RayRuntime(interface, encrypt_bulk)
        except BaseException:
            self._leave()
            raise

    def close(self) -> None:
        """End all that Shoal runs on the cluster, and leave Ray if this object joined it."""
        self._runtime.close()
        self._leave()
