"""What the layers above ask of a cluster. Each kind of cluster implements `Runtime` and `Claim`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol, Self, runtime_checkable

Resources = Mapping[str, float]
"""Amounts by name: "CPU", "GPU" and the user's own."""

CLOSED = "The cluster is closed. Keep its `with` block open until the run has ended."


@dataclass(frozen=True)
class Node:
    """A node's name, its capacity, and the IP address by which the cluster knows it."""

    id: str
    cpus: float
    gpus: int
    resources: Mapping[str, float] = field(default_factory=dict, hash=False)
    address: str = "127.0.0.1"

    def __str__(self) -> str:
        return self.id if len(self.id) < 16 else f"node {self.id[:8]} at {self.address}"

    def amount(self, name: str) -> float:
        return {"CPU": self.cpus, "GPU": self.gpus, **self.resources}.get(name, 0)


@dataclass(frozen=True, eq=False)
class Slot:
    """Reserved room for one process."""

    node: Node
    resources: Resources
    gpu: tuple[int, ...] = ()
    """Which of the node's GPUs it holds, in whole or in part."""
    host: str = "127.0.0.1"
    """The address on which a listener in the process can be reached from every node."""


@dataclass(frozen=True)
class ProcessSpec:
    entry: str
    """`module:function`. The function is called with `payload`, and the process ends when it returns."""
    payload: bytes = field(repr=False)
    log: Path
    """Where its output appears on this machine, all of it by the time of `Exited`."""
    preload: tuple[str, ...] = ()
    """Modules to import ahead of time. They must not touch CUDA or start a thread pool."""


@dataclass(frozen=True)
class Started:
    pid: int


@dataclass(frozen=True)
class Draining:
    """The process's node goes away in `seconds`."""

    seconds: float


ExitCause = Literal["exit", "out_of_memory", "node_lost", "cannot_start"]


@dataclass(frozen=True)
class Exited:
    """The last event of every process. Its slot is free again."""

    cause: ExitCause
    code: int = 0
    """The exit status, or minus the signal's number."""
    detail: str = ""


ProcessEvent = Started | Draining | Exited


class Claim(Protocol):
    """One user's standing request for slots of one size. No call waits for another machine."""

    def want(self, at_least: int, at_most: int, *, minimum: int = 0, unit: int = 1) -> None:
        """Say how many more slots would be of use, and the fewest that would.

        `minimum` is the fewest, in all, with which its user can work. A sweep may give notice to those beyond it,
        `unit` at a time. With 0, the user is about to free them all.
        """

    def room(self) -> int:
        """How many more slots could be reserved now."""

    def reserve(self, at_least: int, at_most: int) -> list[Slot]:
        """As many slots as are free, up to `at_most`; or none, if fewer than `at_least` are."""

    def arriving(self) -> bool:
        """Whether slots that were free when they were wanted are still being made ready."""

    def obstacle(self) -> str | None:
        """Why waiting for others to finish would not help, if that is so."""

    def close(self) -> None:
        """Want nothing more. Slots in use stay reserved until their processes end."""


class Runtime(Protocol):
    """Reserves, starts, watches and stops processes. Any thread may call it."""

    host: str
    """The address on which a listener in this process can be reached from every node."""
    spans_machines: bool
    """Whether a process may be unable to see this one's files."""
    encrypts_bulk: bool

    def nodes(self) -> list[Node]:
        """Those that take new work, the nearest to this process first."""

    def cards_without_bfloat16(self) -> list[str]:
        """The kinds of GPU, among those that a worker might be given, that are known to have no bfloat16."""

    def claim(self, resources: Resources) -> Claim: ...

    def place(self, nodes: Sequence[Node | None]) -> list[Slot]:
        """A slot that reserves nothing on each of these nodes. None stands for the nearest to this process."""

    def start(self, slot: Slot, spec: ProcessSpec, notify: Callable[[ProcessEvent], None]) -> None:
        """Start a process in `slot` without waiting. `notify` must not block; any thread may call it."""

    def stop(self, slot: Slot) -> None:
        """SIGKILL the slot's process and its children, or free a slot that has no process."""

    def threads(self, slot: Slot) -> int:
        """The slot's present share of its machine's cores."""

    def warm_up(self, modules: tuple[str, ...]) -> None:
        """A hint that processes will soon need these modules."""


@runtime_checkable
class ShareableRuntime(Runtime, Protocol):
    """A whole cluster, which a sweep can share out. A trial's share is not one."""

    shares_cpus: bool
    """Whether a request's minimum is granted however busy the CPUs are."""
    lag_s: float
    """How long it may take for free room to show in a claim that wants it."""

    def autoscales(self) -> bool:
        """Whether nodes come when they are wanted."""

    def unreserve(self, slot: Slot) -> None:
        """Let others have a slot's resources. Its process runs on."""


class Cluster:
    """What `cluster=` accepts. Make a `LocalCluster` or a `RayCluster`."""

    _runtime: Runtime

    @property
    def runtime(self) -> Runtime:
        """The interface through which Shoal's own packages start processes here. It may change in any release."""
        return self._runtime

    @property
    def nodes(self) -> list[Node]:
        """The nodes that take new work."""
        return self.runtime.nodes()

    def close(self) -> None:
        """End all that Shoal runs on the cluster. A run that still needs it fails."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def runtime_of(cluster: Cluster) -> Runtime:
    return cluster.runtime


def format_resources(resources: Resources) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in resources.items())


def why_no_node_fits(resources: Resources, nodes: Sequence[Node]) -> str | None:
    """Why none of these nodes could hold such a slot even if it were empty, if that is so."""
    if not nodes or any(all(node.amount(name) >= amount for name, amount in resources.items()) for node in nodes):
        return None
    most = {name: max(node.amount(name) for node in nodes) for name in resources}
    if short := {name: amount for name, amount in most.items() if amount < resources[name]}:
        return f"No node has that much: the most on one is {format_resources(short)}. Ask for less, or add such a node"
    return "No one node has all of these together. Ask for less, or add such a node"


spelled, misfit = format_resources, why_no_node_fits
Divisible = ShareableRuntime
