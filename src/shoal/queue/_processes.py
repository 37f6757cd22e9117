"""In the process that owns a queue: starts its controller and shards, replaces lost shards, and stops them all."""

import contextlib
import functools
import logging
import os
import secrets
import threading
import time
from collections import Counter
from concurrent.futures import Future, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, NamedTuple

import msgspec

from shoal.cluster import Exited, Node, ProcessEvent, ProcessSpec, Runtime, Slot
from shoal.errors import ClusterError
from shoal.queue import _protocol as p
from shoal.queue._client import format_address
from shoal.wire import Listener, Stream

_START_S, _STOP_S, _RETRY_S = 300.0, 30.0, 1.0
_CONTROLLER = "controller"
_MESSAGES: msgspec.msgpack.Decoder[p.ToOwner] = msgspec.msgpack.Decoder(p.ToOwner)
_log = logging.getLogger("shoal")


class _Process(NamedTuple):
    slot: Slot
    ended: Future[str]  # how it ended


class QueueProcesses:
    def __init__(self, runtime: Runtime, settings: p.Settings, pinned: Node | str | None) -> None:
        self.failure: str | None = None
        self._runtime, self._settings, self._pinned = runtime, settings, pinned
        self._secret, self._pid = secrets.token_hex(16), os.getpid()
        self._lock, self._closed = threading.Lock(), False
        self._processes: dict[str, _Process] = {}  # the latest of each name
        self._nodes = dict(enumerate(settings.nodes))  # of the shards that are not lost, by id
        self._failures: Counter[str] = Counter()  # how many shards each node has lost or failed to start

    def launch(self, nodes: list[Node]) -> str:
        """Start a shard on each of these nodes, and the controller on this one. Return the queue's address."""
        *slots, own_slot = self._runtime.place([*nodes, None])
        try:
            shards = self._start("shard", {self._name(shard): slot for shard, slot in enumerate(slots)}, [])
        except BaseException:
            self._runtime.stop(own_slot)
            raise
        self._warn_if_copies_do_not_fit(shards)
        (controller,) = self._start("controller", {_CONTROLLER: own_slot}, shards)
        try:
            stream = Stream.connect((controller.host, controller.port), self._secret)
            stream.receive(_MESSAGES)
        except OSError as error:
            raise ClusterError(self.failure or f"Cannot connect to the queue's controller: {error}.") from None
        threading.Thread(target=self._watch, args=[stream], name="shoal-queue-owner", daemon=True).start()
        return format_address(controller.host, controller.port, self._secret)

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        with self._lock:
            self._closed = True
        # The controller goes first, so that it cannot tell clients that shards were lost.
        for name in sorted(self._processes, key=lambda name: name != _CONTROLLER):
            self._stop(name)
        wait([process.ended for process in self._processes.values()], _STOP_S)

    def _warn_if_copies_do_not_fit(self, shards: list[p.ShardAddress]) -> None:
        settings, room = self._settings, sum({shard.node: shard.node_bytes for shard in shards}.values())
        if settings.replicas > 1 and settings.replicas * settings.capacity > room:
            _log.warning(
                f"The queue keeps {settings.replicas} copies of up to {settings.capacity:,} bytes, and its nodes have "
                f"{room:,} bytes of memory. Lower capacity_bytes, add nodes and shards, or pass replicas=1."
            )

    def _watch(self, controller: Stream) -> None:
        """Replace the shards that the controller reports as lost, until the controller has gone."""
        missing: dict[int, str] = {}  # the ids of the shards to start, each with the last reason why it could not be
        with contextlib.suppress(OSError), contextlib.closing(controller):
            while True:
                if not missing or controller.wait(0):
                    match controller.receive(_MESSAGES):
                        case p.Notice(text):
                            _log.warning("%s", text)
                        case p.ShardLost(shard):
                            self._failures[self._nodes.pop(shard)] += 1
                            self._stop(self._name(shard))
                            missing[self._settings.replacement_of(shard)] = ""
                    continue
                for shard, told in list(missing.items()):
                    try:
                        controller.send(p.ShardReplaced(shard, self._replace(shard)))
                        del missing[shard]
                    except ClusterError as error:
                        missing[shard] = str(error)
                        if told != str(error) and not self._closed:
                            _log.warning("The queue's %s is not replaced yet. %s", self._name(shard), error)
                controller.wait(_RETRY_S if missing else 0)

    def _replace(self, shard: int) -> p.ShardAddress | None:
        """Start an empty shard. Return None if the node to which the shards are pinned has gone."""
        nodes, used = self._runtime.nodes(), Counter(self._nodes.values())
        if not (nodes := _usable(nodes, self._pinned)) and self._pinned is not None:
            return None
        if self._settings.copies_apart and len(used) < self._settings.replicas:
            nodes = [node for node in nodes if node.id not in used]
        if not nodes:
            raise ClusterError("It needs a node that has no shard of this queue. Add one.")
        # The cluster may not know yet that a node is dead, so those that have failed come last.
        node = min(nodes, key=lambda node: (self._failures[node.id], used[node.id]))
        try:
            (address,) = self._start("shard", {self._name(shard): self._runtime.place([node])[0]}, [])
        except BaseException:
            self._failures[node.id] += 1
            self._stop(self._name(shard))
            raise
        self._nodes[shard] = node.id
        return address

    def _start(self, module: str, slots: dict[str, Slot], shards: list[p.ShardAddress]) -> list[p.ShardAddress]:
        """Start a process in each slot, and wait until each has announced its address."""
        addresses: dict[str, p.ShardAddress] = {}
        # The folder is deleted while the logs are still open, so that a killed owner leaves nothing behind.
        with Listener[p.ShardAddress](p.ShardAddress, self._runtime.host) as listener, TemporaryDirectory() as logs:
            for name, slot in slots.items():
                boot = p.Boot(listener.address, name, slot.host, slot.node.id, self._secret, self._settings, shards)
                spec = ProcessSpec(f"shoal.queue._server.{module}:main", msgspec.msgpack.encode(boot), Path(logs, name))
                self._spawn(name, slot, spec).add_done_callback(lambda _: listener.wake())
            deadline = time.monotonic() + _START_S
            while len(addresses) < len(slots):
                if ended := [one.ended for one in map(self._processes.__getitem__, slots) if one.ended.done()]:
                    raise ClusterError(ended[0].result())
                if time.monotonic() > deadline:
                    raise ClusterError(f"The queue's processes did not start in {_START_S:g} s.")
                for name, address in listener.receive(1):
                    addresses[name] = address
                    listener.send(name, address)
        return [addresses[name] for name in slots]

    def _spawn(self, name: str, slot: Slot, spec: ProcessSpec) -> Future[str]:
        with self._lock:
            if self._closed:
                self._runtime.stop(slot)
                raise ClusterError("The queue has been closed.")
            process = _Process(slot, Future())
            self._runtime.start(slot, spec, functools.partial(self._on_event, name, process, spec.log.open("w+b")))
            self._processes[name] = process
        return process.ended

    def _stop(self, name: str) -> None:
        if not (process := self._processes[name]).ended.done():
            self._runtime.stop(process.slot)

    def _on_event(self, name: str, process: _Process, log: BinaryIO, event: ProcessEvent) -> None:
        if not isinstance(event, Exited):
            return
        causes = {"out_of_memory": "ran out of memory", "node_lost": "was lost"}
        how = causes.get(event.cause, f"ended with status {event.code}")
        where = f" on {process.slot.node}" if self._runtime.spans_machines else ""
        with log:
            output = log.read()[-2000:].decode(errors="replace")
        text = f"The queue's {name}{where} {how}. {event.detail}{output}".strip()
        # Shards exit cleanly once the controller has died, which must not hide that cause.
        if not self._closed and not (self.failure and event == Exited("exit", 0)):
            self.failure = text
            _log.warning("%s", text)
        process.ended.set_result(text)

    def _name(self, shard: int) -> str:
        return f"shard {self._settings.number_of(shard)}"


def shard_nodes(nodes: list[Node], pinned: Node | str | None, shards: int) -> list[Node]:
    """Choose the node on which each shard starts."""
    if not nodes:
        raise ClusterError("The cluster has no node for the queue to run on. Add one first.")
    if not (usable := _usable(nodes, pinned)):
        raise ClusterError(f"The cluster has no node {str(pinned)!r}. It has {', '.join(map(str, nodes))}.")
    return [usable[shard % len(usable)] for shard in range(shards)]


def _usable(nodes: list[Node], pinned: Node | str | None) -> list[Node]:
    """Nodes with no CPU and no GPU, such as a small head, are used only if all are such."""
    if pinned is None:
        return [node for node in nodes if node.cpus or node.gpus] or nodes
    return [node for node in nodes if pinned in (node, node.id, node.address)][:1]
