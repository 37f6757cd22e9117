"""`SampleQueue`, which starts and stops a queue's controller and shards."""

import contextlib
import os
from pathlib import Path
from typing import Annotated, Self

import psutil
from msgspec import Meta

from shoal.cluster import Cluster, Node, default_cluster
from shoal.errors import ConfigError
from shoal.queue import _protocol as p
from shoal.queue._checks import checked_number, checked_timeout
from shoal.queue._client import connect, restore_snapshot
from shoal.queue._processes import QueueProcesses, shard_nodes
from shoal.queue._server import open_spill_file

_Shards = Annotated[int, Meta(ge=1, le=256)]
_Capacity = Annotated[int, Meta(ge=1, le=1 << 40)]
_LeaseTimeout = Annotated[float, Meta(ge=0.5)]
_HeartbeatTimeout = Annotated[float, Meta(ge=2)]
_NEVER_S = 1e9


class SampleQueue:
    """A running queue. Make one with `start`. It ends with its `with` block, or with the process that started it.

    Attributes:
        address: The string to pass to `connect`. It contains the queue's secret, so keep it out of logs.
    """

    address: str

    def __init__(self, processes: QueueProcesses) -> None:
        self._processes = processes

    @property
    def failure(self) -> str | None:
        """How the controller or a shard's memory was last lost, or None. With replicas, the queue may still work."""
        return self._processes.failure

    @classmethod
    def start(
        cls,
        shards: int = 2,
        capacity_bytes: int | None = None,
        cluster: Cluster | None = None,
        *,
        node: Node | str | None = None,
        replicas: int | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
        restore: str | os.PathLike[str] | None = None,
        lease_timeout_s: float | None = 30.0,
        heartbeat_timeout_s: float | None = 30.0,
        max_attempts: int | None = 5,
        max_rows: int | None = None,
    ) -> Self:
        """Start a queue: one controller process, which keeps the table, and the shards. They reserve no CPU.

        Args:
            shards: How many processes hold the values.
            capacity_bytes: How many bytes of values the queue holds, not counting replicas. The controller's memory
                for the rows counts too, beyond 32 MiB or an eighth of the capacity, whichever is more. The default is a
                quarter of this machine's memory. Memory is taken only as it is needed.
            cluster: Where to run. The default is Ray if this process has joined it, and otherwise this machine.
            node: Put every shard on this node, given as a `Node`, an id or an IP address. By default they are spread.
            replicas: How many shards hold each value. They are on different nodes where that is possible. The
                default is 2 if the shards are on several nodes, and otherwise 1.
            spill_dir: A folder on each shard's node. While memory is full, puts go there instead of waiting.
            restore: A snapshot file to start from. It may come from a queue with another number of shards.
            lease_timeout_s: A client that is frozen for this long loses its leases. One that is only busy keeps them.
            heartbeat_timeout_s: A shard or the controller that is silent for this long counts as dead.
            max_attempts: A task sets a row aside once it has failed this many times. None offers it for ever.
            max_rows: A put that would take the queue past this many rows raises `UsageError`, and does not wait.
        """
        shards = checked_number("shards", shards, _Shards)
        capacity = psutil.virtual_memory().total // 4 if capacity_bytes is None else capacity_bytes
        lease_timeout_s = checked_timeout("lease_timeout_s", lease_timeout_s, _LeaseTimeout)
        heartbeat_timeout_s = checked_timeout("heartbeat_timeout_s", heartbeat_timeout_s, _HeartbeatTimeout)
        if replicas is not None:
            replicas = checked_number(
                f"With {shards} shards, replicas", replicas, Annotated[int, Meta(ge=1, le=shards)]
            )
        settings = p.Settings(
            shards=shards,
            capacity=checked_number("capacity_bytes", capacity, _Capacity),
            replicas=1,
            spill_dir=None if spill_dir is None else str(Path(spill_dir).expanduser().absolute()),
            lease_timeout_s=lease_timeout_s or _NEVER_S,
            heartbeat_timeout_s=heartbeat_timeout_s or _NEVER_S,
            max_attempts=1 << 62 if max_attempts is None else checked_number("max_attempts", max_attempts, p.Count),
            max_rows=None if max_rows is None else checked_number("max_rows", max_rows, p.Count),
        )
        if cluster is not None and not isinstance(cluster, Cluster):
            raise ConfigError(f"cluster must be a cluster, not {cluster!r}.")
        runtime = (cluster or default_cluster()).runtime
        if settings.spill_dir is not None and not runtime.spans_machines:
            open_spill_file(settings.spill_dir).close()
        nodes = shard_nodes(runtime.nodes(), node, shards)
        settings.nodes, settings.encrypt_bulk = [one.id for one in nodes], runtime.encrypts_bulk
        settings.replicas = replicas or min(len(set(settings.nodes)), 2)
        with contextlib.ExitStack() as stack:
            stack.push(queue := cls(processes := QueueProcesses(runtime, settings, node)))
            queue.address = processes.launch(nodes)
            if restore is not None:
                restore_snapshot(queue.address, Path(restore).expanduser())
            stack.pop_all()
        return queue

    def snapshot(self, path: str | os.PathLike[str]) -> None:
        """Write the whole queue into one file, from which `start(restore=path)` can make a new queue."""
        with connect(self.address) as client:
            client.snapshot(path)

    def close(self) -> None:
        """Stop the queue's processes. Tensors that have been read stay valid."""
        self._processes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
