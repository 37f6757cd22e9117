"""`SampleQueue`, which starts and stops a queue's controller and shards."""

import contextlib
import functools
import logging
import os
import secrets
import time
from concurrent.futures import Future, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, BinaryIO, Self

import msgspec
import psutil
from msgspec import Meta

from shoal.cluster import Cluster, Exited, Node, ProcessEvent, ProcessSpec, Runtime, Slot, default_cluster
from shoal.errors import ClusterError, ConfigError
from shoal.queue import _protocol as p
from shoal.queue._checks import checked_number, checked_timeout
from shoal.queue._client import connect, format_address, restore_snapshot
from shoal.queue._server import open_spill_file
from shoal.wire import Listener

_Shards = Annotated[int, Meta(ge=1, le=256)]
_Capacity = Annotated[int, Meta(ge=1, le=1 << 40)]
_LeaseTimeout = Annotated[float, Meta(ge=0.5)]
_HeartbeatTimeout = Annotated[float, Meta(ge=2)]
_START_S, _STOP_S = 300.0, 30.0
_NEVER_S = 1e9
_log = logging.getLogger("shoal")


class SampleQueue:
    """A running queue. Make one with `start`. It ends with its `with` block, or with the process that started it.

    Attributes:
        address: The string to pass to `connect`. It contains the queue's secret, so keep it out of logs.
        failure: How the controller or a shard last died, or None if none has. With replicas, the queue may still work.
    """

    address: str
    failure: str | None = None

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._pid = runtime, os.getpid()
        self._logs = contextlib.ExitStack()
        self._slots: list[Slot] = []  # the shards', then the controller's; empty once `close` has begun
        self._exits: list[Future[None]] = []

    @classmethod
    def start(
        cls,
        shards: int = 2,
        capacity_bytes: int | None = None,
        cluster: Cluster | None = None,
        *,
        node: Node | str | None = None,
        replicas: int = 1,
        spill_dir: str | os.PathLike[str] | None = None,
        restore: str | os.PathLike[str] | None = None,
        lease_timeout_s: float | None = 30.0,
        heartbeat_timeout_s: float | None = 30.0,
        max_attempts: int | None = 5,
    ) -> Self:
        """Start a queue: one controller process, which keeps the table, and the shards. They reserve no CPU.

        Args:
            shards: How many processes hold the values.
            capacity_bytes: How many bytes of values the queue holds, not counting replicas. The default is a quarter of
                this machine's memory. Memory is taken only as it is needed.
            cluster: Where to run. The default is Ray if this process has joined it, and otherwise this machine.
            node: Put every shard on this node, given as a `Node`, an id or an IP address. By default they are spread.
            replicas: How many shards hold each value. They are on different nodes where that is possible.
            spill_dir: A folder on each shard's node. While memory is full, puts go there instead of waiting.
            restore: A snapshot file to start from. It may come from a queue with another number of shards.
            lease_timeout_s: A client that is frozen for this long loses its leases. One that is only busy keeps them.
            heartbeat_timeout_s: A shard or the controller that is silent for this long counts as dead.
            max_attempts: A task sets a row aside once it has failed this many times. None offers it for ever.
        """
        shards = checked_number("shards", shards, _Shards)
        capacity = psutil.virtual_memory().total // 4 if capacity_bytes is None else capacity_bytes
        lease_timeout_s = checked_timeout("lease_timeout_s", lease_timeout_s, _LeaseTimeout)
        heartbeat_timeout_s = checked_timeout("heartbeat_timeout_s", heartbeat_timeout_s, _HeartbeatTimeout)
        settings = p.Settings(
            shards=shards,
            capacity=checked_number("capacity_bytes", capacity, _Capacity),
            replicas=checked_number(f"With {shards} shards, replicas", replicas, Annotated[int, Meta(ge=1, le=shards)]),
            spill_dir=None if spill_dir is None else str(Path(spill_dir).expanduser().absolute()),
            lease_timeout_s=lease_timeout_s or _NEVER_S,
            heartbeat_timeout_s=heartbeat_timeout_s or _NEVER_S,
            max_attempts=1 << 62 if max_attempts is None else checked_number("max_attempts", max_attempts, p.Count),
        )
        if cluster is not None and not isinstance(cluster, Cluster):
            raise ConfigError(f"cluster must be a cluster, not {cluster!r}.")
        runtime = (cluster or default_cluster()).runtime
        if settings.spill_dir is not None and not runtime.spans_machines:
            open_spill_file(settings.spill_dir).close()
        nodes = _shard_nodes(runtime.nodes(), node, shards)
        settings.nodes, settings.encrypt_bulk = [one.id for one in nodes], runtime.encrypts_bulk
        with contextlib.ExitStack() as stack:
            stack.push(queue := cls(runtime))
            queue._launch(settings, nodes)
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
        if self._pid != os.getpid():
            return
        slots, self._slots = self._slots, []
        for slot in reversed(slots):  # the controller first, so that it cannot tell clients that shards were lost
            self._runtime.stop(slot)
        wait(self._exits, _STOP_S)
        self._logs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _launch(self, settings: p.Settings, nodes: list[Node]) -> None:
        *slots, own_slot = self._slots = self._runtime.place([*nodes, None])
        # The folder is deleted while the logs are still open, so that a killed owner leaves nothing behind.
        with Listener[p.ShardAddress](p.ShardAddress, self._runtime.host) as listener, TemporaryDirectory() as logs:
            boot = p.Boot(listener.address, "", "", secrets.token_hex(16), settings)
            shards = {f"shard {number}": slot for number, slot in enumerate(slots)}
            boot.shards = self._start(listener, logs, "shard", shards, boot)
            (controller,) = self._start(listener, logs, "controller", {"controller": own_slot}, boot)
        self.address = format_address(controller.host, controller.port, boot.secret)

    def _start(
        self, listener: Listener[p.ShardAddress], logs: str, module: str, slots: dict[str, Slot], boot: p.Boot
    ) -> list[p.ShardAddress]:
        """Start a process in each slot, and wait until each has announced its address."""
        for name, slot in slots.items():
            path = Path(logs, name)
            payload = msgspec.msgpack.encode(msgspec.structs.replace(boot, name=name, host=slot.host))
            log, ended = self._logs.enter_context(path.open("w+b")), Future[None]()
            ended.add_done_callback(lambda _: listener.wake())
            notify = functools.partial(self._on_event, name, slot.node, log, ended)
            self._runtime.start(slot, ProcessSpec(f"shoal.queue._server.{module}:main", payload, path), notify)
            self._exits.append(ended)
        addresses: dict[str, p.ShardAddress] = {}
        deadline = time.monotonic() + _START_S
        while len(addresses) < len(slots):
            if self.failure or time.monotonic() > deadline:
                raise ClusterError(self.failure or f"The queue's processes did not start in {_START_S:g} s.")
            for name, address in listener.receive(1):
                addresses[name] = address
                listener.send(name, address)
        return [addresses[name] for name in slots]

    def _on_event(self, name: str, node: Node, log: BinaryIO, ended: Future[None], event: ProcessEvent) -> None:
        if not isinstance(event, Exited):
            return
        # Shards exit cleanly once the controller has died, which must not hide that cause.
        if self._slots and not (self.failure and event == Exited("exit", 0)):
            causes = {"out_of_memory": "ran out of memory", "node_lost": "was lost"}
            how = causes.get(event.cause, f"ended with status {event.code}")
            where = f" on {node}" if self._runtime.spans_machines else ""
            output = log.read()[-2000:].decode(errors="replace")
            self.failure = f"The queue's {name}{where} {how}. {event.detail}{output}".strip()
            _log.warning("%s", self.failure)
        ended.set_result(None)


def _shard_nodes(nodes: list[Node], pinned: Node | str | None, shards: int) -> list[Node]:
    """Choose each shard's node. Nodes with no CPU and no GPU, such as a small head, are used only if all are such."""
    if not nodes:
        raise ClusterError("The cluster has no node for the queue to run on. Add one first.")
    if pinned is None:
        nodes = [node for node in nodes if node.cpus or node.gpus] or nodes
        return [nodes[shard % len(nodes)] for shard in range(shards)]
    for node in nodes:
        if pinned in (node, node.id, node.address):
            return [node] * shards
    raise ClusterError(f"The cluster has no node {str(pinned)!r}. It has {', '.join(map(str, nodes))}.")
