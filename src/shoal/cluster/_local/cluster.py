"""`LocalCluster`: logical nodes on this machine, which can be added, drained and removed."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shoal.cluster._cpus import usable_cores, usable_cpus
from shoal.cluster._environment import worker_environment
from shoal.cluster._fork_server import fork_server_for
from shoal.cluster._gpus import visible_cards_without_bfloat16, visible_gpus
from shoal.cluster._local.pool import Pool
from shoal.cluster._resources import Node, Resources, check_resources, why_no_node_fits
from shoal.cluster._runtime import CLOSED, Cluster, Draining, Exited, Notify, ProcessSpec, Slot, Started
from shoal.errors import ClusterError, ConfigError

_REAP_TIMEOUT_S = 30.0
_NODE_REMOVED = Exited("node_lost", detail="its node was removed")


class LocalCluster(Cluster):
    """This machine, as one node or as logical nodes that come and go. Any thread may use it.

    Args:
        nodes: A dict of `add_node`'s arguments for each node to start with. By default there is one node with this
            machine's GPUs and CPUs. That node shares its CPUs, so a run's minimum of workers always starts.
    """

    _runtime: "_LocalRuntime"

    def __init__(self, nodes: Iterable[Mapping[str, Any]] | None = None) -> None:
        self._runtime = _LocalRuntime()
        if nodes is None:
            self._runtime.add(usable_cpus(), len(visible_gpus()), {}, shares_cpus=True)
        for node in nodes or ():
            if not isinstance(node, Mapping) or set(node) - {"cpus", "gpus", "resources"}:
                raise ConfigError(f"A node is a dict of 'cpus', 'gpus' and 'resources', not {node!r}.")
            self.add_node(**node)

    def add_node(self, cpus: float = 1, gpus: int = 0, resources: Resources | None = None) -> Node:
        """Add a logical node, and return it. It gets real GPUs if the machine has that many that no other node has."""
        resources = dict(resources or {})
        if {"CPU", "GPU"} & resources.keys():
            raise ConfigError("add_node: give CPUs and GPUs as cpus= and gpus=, not in resources=.")
        check_resources({"cpus": cpus, "gpus": gpus, **resources}, "add_node")
        if gpus != int(gpus):
            raise ConfigError(f"add_node: gpus must be a whole number, not {gpus!r}.")
        return self._runtime.add(cpus, int(gpus), resources)

    def drain_node(self, node: Node | str, timeout: float = 30.0) -> None:
        """Tell a node's processes to leave, as a spot notice would. Those left after `timeout` seconds are killed."""
        check_resources({"timeout": timeout}, "drain_node")
        self._runtime.drain(node.id if isinstance(node, Node) else node, timeout)

    def remove_node(self, node: Node | str) -> None:
        """Remove a node without notice: SIGKILL its processes, and wait until they have ended."""
        self._runtime.remove([node.id if isinstance(node, Node) else node])

    def close(self) -> None:
        """Remove every node. A run that still needs the cluster fails."""
        self._runtime.close()


@dataclass
class _Process:
    notify: Notify
    kill: Callable[[], None] = lambda: None


class _LocalClaim:
    """Slots come straight from the pool when they are reserved, so there is nothing to ask for in advance."""

    def __init__(self, runtime: "_LocalRuntime", resources: Resources) -> None:
        self._runtime, self._resources = runtime, resources
        self._barred = self._last_resort = frozenset[str]()

    def want(self, at_least: int, at_most: int, *, minimum: int = 0, unit: int = 1) -> None:
        pass

    def avoid(self, barred: frozenset[str], last_resort: frozenset[str]) -> None:
        self._barred, self._last_resort = barred, last_resort

    def room(self) -> int:
        with self._runtime.open_pool() as pool:
            return pool.room(self._resources, self._barred)

    def reserve(self, at_least: int, at_most: int) -> list[Slot]:
        with self._runtime.open_pool() as pool:
            return pool.reserve(self._resources, at_least, at_most, self._barred, self._last_resort)

    def arriving(self) -> bool:
        return False

    def obstacle(self) -> str | None:
        return why_no_node_fits(self._resources, self._runtime.nodes())

    def close(self) -> None:
        pass


class _LocalRuntime:
    host = "127.0.0.1"
    spans_machines = encrypts_bulk = shares_cpus = False
    lag_s = 0.0

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._pool = Pool()
        self._processes: dict[Slot, _Process] = {}
        self._devices: dict[str, list[str]] = {}  # each node's real GPUs
        self._drains: dict[str, tuple[float, threading.Timer]] = {}
        self._removed: set[str] = set()
        self._closed = False

    def nodes(self) -> list[Node]:
        with self._changed:
            return self._pool.nodes

    def cards_without_bfloat16(self) -> list[str]:
        with self._changed:
            devices = {device for node in self._pool.nodes for device in self._devices[node.id]}
        return sorted({name for device, name in visible_cards_without_bfloat16().items() if device in devices})

    def add(self, cpus: float, gpus: int, resources: Resources, *, shares_cpus: bool = False) -> Node:
        with self.open_pool():
            node = Node(f"node-{len(self._devices)}", cpus, gpus, resources)
            in_use = {node.id for node in self._pool.nodes} | {slot.node.id for slot in self._pool.slots}
            claimed = {device for name in in_use for device in self._devices[name]}
            unclaimed = [device for device in visible_gpus() if device not in claimed] if gpus else []
            self._devices[node.id] = unclaimed[:gpus] if gpus <= len(unclaimed) else []
            self._pool.add(node, shares_cpus=shares_cpus)
            self.shares_cpus |= shares_cpus
            return node

    def drain(self, node: str, timeout: float) -> None:
        with self._changed:
            slots = self._close_node(node)
            if node in self._drains or node in self._removed:
                return
            timer = threading.Timer(timeout, self.remove, [[node]])
            timer.daemon = True
            timer.start()
            self._drains[node] = (time.monotonic() + timeout, timer)
            for slot in slots:
                self._processes[slot].notify(Draining(timeout))

    def remove(self, nodes: list[str]) -> None:
        with self._changed:
            slots = [slot for node in nodes for slot in self._close_node(node)]
            self._removed.update(nodes)
            for node in self._drains.keys() & nodes:
                self._drains.pop(node)[1].cancel()
            for slot in slots:
                self._processes[slot].kill()
            self._changed.wait_for(lambda: self._processes.keys().isdisjoint(slots), _REAP_TIMEOUT_S)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self.remove(list(self._devices))

    def claim(self, resources: Resources) -> _LocalClaim:
        return _LocalClaim(self, resources)

    def place(self, nodes: Sequence[Node | None]) -> list[Slot]:
        with self.open_pool():
            if not (present := self._pool.nodes):
                raise ClusterError("The cluster has no node to run on. Add one first.")
            return self._pool.admit([Slot(node or present[0], {}) for node in nodes])

    def start(self, slot: Slot, spec: ProcessSpec, notify: Notify) -> None:
        environment = worker_environment()
        fork_server = fork_server_for(environment)
        with self._changed:
            process = self._processes[slot] = _Process(notify)
            if slot.node.id in self._removed:
                self._on_event(slot, _NODE_REMOVED)
                return
            if slot.node.id in self._drains:
                notify(Draining(self._drains[slot.node.id][0] - time.monotonic()))
            devices = self._devices[slot.node.id]
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(devices[gpu] for gpu in slot.gpu if devices)
            process.kill = fork_server.spawn(spec, environment, functools.partial(self._on_event, slot))

    def stop(self, slot: Slot) -> None:
        with self._changed:
            if slot in self._processes:
                self._processes[slot].kill()
            else:
                self._pool.release(slot)

    def autoscaler(self) -> None:
        return None

    def unreserve(self, slot: Slot) -> None:
        with self._changed:
            self._pool.release(slot)

    def threads(self, slot: Slot) -> int:
        with self._changed:
            return max(int(usable_cores() * self._pool.share(slot) + 0.01), 1)

    def warm_up(self, modules: tuple[str, ...]) -> None:
        fork_server_for(worker_environment()).preload(modules)

    def _on_event(self, slot: Slot, event: Started | Exited) -> None:
        with self._changed:
            process = self._processes[slot]
            if isinstance(event, Exited):
                del self._processes[slot]
                self._pool.release(slot)
                self._changed.notify_all()
                if slot.node.id in self._removed:
                    event = _NODE_REMOVED
            process.notify(event)

    def _close_node(self, node: str) -> list[Slot]:
        """Give the node no more work, and return those of its slots that have a process."""
        if node not in self._devices:
            raise ClusterError(f"This cluster has no node {node!r}. Pass what add_node() returned.")
        self._pool.close(node)
        return [slot for slot in self._processes if slot.node.id == node]

    @contextlib.contextmanager
    def open_pool(self) -> Iterator[Pool]:
        """Hold the lock and yield the pool, or raise if the cluster is closed."""
        with self._changed:
            if self._closed:
                raise ClusterError(CLOSED)
            yield self._pool
