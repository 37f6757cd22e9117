"""Starting and ending a queue's processes."""

import contextlib
import logging
import os
import secrets
import tempfile
import threading
import time
from pathlib import Path
from typing import BinaryIO, Self

import msgspec
import psutil

from shoal.cluster import Cluster, Exited, Node, ProcessEvent, ProcessSpec, Runtime, Slot, default_cluster, runtime_of
from shoal.errors import ClusterError, ConfigError
from shoal.queue import _protocol as p
from shoal.queue._client import Session, checked_count, checked_seconds, connect, format_address, restore_snapshot
from shoal.queue._server import spill_file
from shoal.wire import Listener

_MAX_SHARDS = 256
_MAX_CAPACITY = 1 << 40
_START_S, _STOP_S = 300.0, 30.0
_NEVER_S = 1e9
_log = logging.getLogger("shoal")


class SampleQueue:
    """A running queue. Make one with `start`. It ends with its `with` block, or with the process that started it.

    Attributes:
        address: What `connect` takes. It holds the queue's secret.
    """

    address: str

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._pid = runtime, os.getpid()
        self._logs = contextlib.ExitStack()
        self._changed = threading.Condition()
        self._running: dict[str, Slot] = {}
        self._failure: str | None = None
        self._closing = False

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
        """Start a controller and its shards. They reserve no CPU.

        Args:
            capacity_bytes: How much the queue holds, counting replicas once. By default, a quarter of this
                machine's memory. Memory is taken only as it is needed.
            cluster: By default Ray if this process has joined it, else this machine.
            node: The one node for every shard, or its id or IP address. By default they are spread over the nodes.
            replicas: How many shards hold each value. They are on different nodes where that is possible.
            spill_dir: Where puts go while memory is full, instead of waiting. Each shard uses its own node's.
            restore: A snapshot to start from, whatever its number of shards.
            lease_timeout_s: A client that is frozen for this long loses its leases. A busy one keeps them.
            heartbeat_timeout_s: A shard or the controller that is silent for this long counts as dead.
            max_attempts: A row that has failed this often in a task is set aside. None offers it for ever.
        """
        shards = checked_count("shards", shards, _MAX_SHARDS)
        capacity = psutil.virtual_memory().total // 4 if capacity_bytes is None else capacity_bytes
        settings = p.Settings(
            shards=shards,
            capacity=checked_count("capacity_bytes", capacity, _MAX_CAPACITY),
            replicas=checked_count(f"With {shards} shards, replicas", replicas, shards),
            spill_dir=None if spill_dir is None else str(Path(spill_dir).expanduser().absolute()),
            lease_timeout_s=checked_seconds("lease_timeout_s", lease_timeout_s, 0.5) or _NEVER_S,
            heartbeat_timeout_s=checked_seconds("heartbeat_timeout_s", heartbeat_timeout_s, 2) or _NEVER_S,
            max_attempts=1 << 62 if max_attempts is None else checked_count("max_attempts", max_attempts),
        )
        if cluster is not None and not isinstance(cluster, Cluster):
            raise ConfigError(f"cluster must be a cluster, not {cluster!r}.")
        runtime = runtime_of(cluster or default_cluster())
        if settings.spill_dir is not None and not runtime.spans_machines:
            spill_file(settings.spill_dir).close()
        homes = _homes(runtime.nodes(), node, shards)
        settings.nodes, settings.encrypt_bulk = [home.id for home in homes], runtime.encrypts_bulk
        with contextlib.ExitStack() as stack:
            stack.push(queue := cls(runtime))
            queue._launch(settings, homes)
            if restore is not None:
                session = Session(queue.address, local=True)
                stack.callback(session.link.post, p.Bye(failed=False))
                restore_snapshot(session, Path(restore).expanduser())
                session.link.call(p.Bye(failed=False))
            stack.pop_all()
        return queue

    @property
    def failure(self) -> str | None:
        """How the controller or a shard last died, or None if none has. With replicas, the queue may still work."""
        return self._failure

    def snapshot(self, path: str | os.PathLike[str]) -> None:
        """Write the queue into one file, for `start(restore=path)`."""
        with connect(self.address) as client:
            client.snapshot(path)

    def close(self) -> None:
        """End the queue's processes. Tensors that have been read stay valid."""
        if self._pid != os.getpid():
            return
        with self._changed:
            self._closing, slots = True, list(self._running.values())
        for slot in reversed(slots):  # the controller first, so that clients hear of no lost shard
            self._runtime.stop(slot)
        with self._changed:
            self._changed.wait_for(lambda: not self._running, _STOP_S)
        self._logs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _launch(self, settings: p.Settings, homes: list[Node]) -> None:
        with contextlib.ExitStack() as stack:
            *slots, beside_us = self._runtime.place([*homes, None])
            stack.callback(self._free_unused, [*slots, beside_us])
            listener: Listener[p.ShardAddress] = stack.enter_context(Listener(p.ShardAddress, self._runtime.host))
            # The logs outlive their folder as open files, so that a killed owner leaves nothing behind.
            logs = stack.enter_context(tempfile.TemporaryDirectory())
            boot = p.Boot(listener.address, "", "", secrets.token_hex(16), settings)
            shards = {f"shard {number}": slot for number, slot in enumerate(slots)}
            boot.shards = self._start(listener, logs, "shard", shards, boot)
            (controller,) = self._start(listener, logs, "controller", {"controller": beside_us}, boot)
        self.address = format_address(controller.host, controller.port, boot.secret)

    def _free_unused(self, slots: list[Slot]) -> None:
        for slot in set(slots) - set(self._running.copy().values()):
            self._runtime.stop(slot)

    def _start(
        self, listener: Listener[p.ShardAddress], logs: str, module: str, slots: dict[str, Slot], boot: p.Boot
    ) -> list[p.ShardAddress]:
        for name, slot in slots.items():
            path = Path(logs, name)
            payload = msgspec.msgpack.encode(msgspec.structs.replace(boot, name=name, host=slot.host))
            log = self._logs.enter_context(path.open("w+b"))

            def notify(event: ProcessEvent, name: str = name, log: BinaryIO = log) -> None:
                if isinstance(event, Exited):
                    self._on_exit(name, event, log)
                    listener.wake()

            self._running[name] = slot
            self._runtime.start(slot, ProcessSpec(f"shoal.queue._server.{module}:main", payload, path), notify)
        heard: dict[str, p.ShardAddress] = {}
        deadline = time.monotonic() + _START_S
        while len(heard) < len(slots):
            if self._failure or time.monotonic() > deadline:
                raise ClusterError(self._failure or f"The queue's processes did not start in {_START_S:g} s.")
            for name, address in listener.receive(1):
                heard[name] = address
                listener.send(name, address)
        return [heard[name] for name in slots]

    def _on_exit(self, name: str, event: Exited, log: BinaryIO) -> None:
        if not self._closing:
            hows = {"out_of_memory": "ran out of memory", "node_lost": "was lost"}
            how = hows.get(event.cause, f"ended with status {event.code}")
            where = f" on {self._running[name].node}" if self._runtime.spans_machines else ""
            words = log.read()[-2000:].decode(errors="replace")
            self._failure = f"The queue's {name}{where} {how}. {event.detail}{words}".strip()
            _log.warning("%s", self._failure)
        with self._changed:
            del self._running[name]
            self._changed.notify_all()


def _homes(nodes: list[Node], pinned: Node | str | None, shards: int) -> list[Node]:
    """Each shard's node. A node with nothing to compute on, such as a small head, is passed over."""
    if not nodes:
        raise ClusterError("The cluster has no node for the queue to run on. Add one first.")
    if pinned is None:
        nodes = [node for node in nodes if node.cpus or node.gpus] or nodes
        return [nodes[shard % len(nodes)] for shard in range(shards)]
    for node in nodes:
        if pinned in (node, node.id, node.address):
            return [node] * shards
    raise ClusterError(f"The cluster has no node {str(pinned)!r}. It has {', '.join(map(str, nodes))}.")
