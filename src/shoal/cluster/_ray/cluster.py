"""`RayCluster`, and the connection to Ray that such objects share."""

import threading
from importlib.util import find_spec
from typing import TYPE_CHECKING

from shoal._base import install_line
from shoal.cluster._agents import checked_network
from shoal.cluster._runtime import Cluster
from shoal.errors import ClusterError, ConfigError

if TYPE_CHECKING:
    from shoal.cluster._ray.runtime import RayRuntime

_lock = threading.Lock()
_connected: list[Cluster] = []


class RayCluster(Cluster):
    """A Ray cluster that is already running. Any thread may use it.

    Args:
        address: The cluster's head, as "HOST:PORT". "auto" means the cluster that this process has joined, else the
            one at `RAY_ADDRESS`, else the one that this machine is a node of. "local" starts a new Ray on loopback.
        interface: The network interface for control messages, collectives, copies of the state, and the queue. Give a
            name such as "eth0", or a network such as "10.0.0.0/16". The default is `SHOAL_INTERFACE`, else the
            interface that Ray uses.
        encrypt_bulk: Whether to encrypt the queue's values, and files on their way to and from workers, between
            hosts. Shoal's control messages are always encrypted.
    """

    _runtime: "RayRuntime"

    def __init__(self, address: str = "auto", *, interface: str | None = None, encrypt_bulk: bool = True) -> None:
        if not isinstance(address, str) or not address:
            raise ConfigError(f"RayCluster's address must be text, not {address!r}.")
        interface = checked_network("RayCluster", interface, encrypt_bulk) or ("lo" if address == "local" else None)
        if find_spec("ray") is None:
            raise ClusterError(f"Ray is not installed. {install_line('ray')}")
        from shoal.cluster._ray.joining import join_ray
        from shoal.cluster._ray.runtime import RayRuntime

        with _lock:
            if join_ray(address):
                _connected[:] = [self]
            elif _connected:
                _connected.append(self)
        try:
            self._runtime = RayRuntime(interface, encrypt_bulk)
        except BaseException:
            self._leave()
            raise

    def close(self) -> None:
        """End every process that Shoal runs on the cluster, and leave Ray if only this object had joined it."""
        self._runtime.close()
        self._leave()

    def _leave(self) -> None:
        import ray

        with _lock:
            if self in _connected:
                _connected.remove(self)
                if not _connected:
                    ray.shutdown()


def connected_clusters() -> list[Cluster]:
    """Return the open clusters that share Shoal's connection to Ray. There are none if the user called `ray.init`."""
    with _lock:
        return list(_connected)
