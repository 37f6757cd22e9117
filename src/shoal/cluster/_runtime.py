"""The interface between a cluster and the packages above it. Each kind of cluster implements `Runtime` and `Claim`.

A caller opens a `Claim` for some resources, reserves `Slot`s through it, and starts one process in each slot.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, Self, runtime_checkable

from shoal.cluster._autoscaler import Autoscaler
from shoal.cluster._resources import Node, Resources

CLOSED = "The cluster is closed. Keep its `with` block open until the run has ended."


@dataclass(frozen=True, eq=False)
class Slot:
    """The resources that are reserved for one process on one node."""

    node: Node
    resources: Resources
    gpu: tuple[int, ...] = ()  # the indices of the node's GPUs that it holds, in whole or in part
    host: str = "127.0.0.1"  # where every node can reach a listener that the process opens


@dataclass(frozen=True)
class ProcessSpec:
    entry: str  # "module:function". The function is called with `payload`, and the process ends when it returns.
    payload: bytes = field(repr=False)
    log: Path  # the file on the caller's machine that gets its output, which is complete by the time of `Exited`
    preload: tuple[str, ...] = ()  # modules to import before the fork; they must not touch CUDA or start threads


class Started(NamedTuple):  # not a dataclass, so that msgspec can tell it from `Exited`
    pid: int


@dataclass(frozen=True)
class Draining:
    """The process's node will go away in `seconds`."""

    seconds: float


@dataclass(frozen=True)
class Exited:
    """The last event of every process. Its slot is free again."""

    cause: Literal["exit", "out_of_memory", "node_lost", "cannot_start"]
    code: int = 0  # the exit status, or minus the signal's number
    detail: str = ""


ProcessEvent = Started | Draining | Exited
Notify = Callable[[ProcessEvent], None]


class Claim(Protocol):
    """A standing request for slots that all have the same resources. No call waits for another machine."""

    def want(self, at_least: int, at_most: int, *, minimum: int = 0, unit: int = 1) -> None:
        """Ask for up to `at_most` more slots. Fewer than `at_least` more would be of no use.

        `minimum` is the smallest total with which the caller can work. A sweep may take back the slots beyond it,
        `unit` at a time. A minimum of 0 means that the caller is about to free them all.
        """

    def avoid(self, barred: frozenset[str], last_resort: frozenset[str]) -> None:
        """Keep new slots off the nodes with these ids, until the next call. A call that changes nothing is free.

        `room` and `reserve` leave out the barred nodes, and take one of the last resort only if no other has room.
        """

    def room(self) -> int:
        """Return how many more slots could be reserved now."""

    def reserve(self, at_least: int, at_most: int) -> list[Slot]:
        """Reserve as many slots as are free, up to `at_most`. Reserve none if fewer than `at_least` are free."""

    def arriving(self) -> bool:
        """Return whether slots for which the cluster had room are still being set up, and so will come soon."""

    def obstacle(self) -> str | None:
        """Explain why no slot would come even if other jobs finished. Return None if waiting may help."""

    def close(self) -> None:
        """Withdraw the request. Slots in use stay reserved until their processes end."""


class Runtime(Protocol):
    """Reserves slots, and starts, watches and stops processes. Any thread may call it."""

    host: str  # where every node can reach a listener that this process opens
    spans_machines: bool  # whether a process may be unable to see this one's files
    encrypts_bulk: bool  # whether files and the queue's values are encrypted between hosts

    def nodes(self) -> list[Node]:
        """Return the nodes that take new work, with this process's own node first."""

    def autoscaler(self) -> Autoscaler | None:
        """Return what adds nodes to the cluster on demand, if anything does."""

    def cards_without_bfloat16(self) -> list[str]:
        """Return the GPU models that a worker might get and that are known to have no bfloat16."""

    def claim(self, resources: Resources) -> Claim: ...

    def place(self, nodes: Sequence[Node | None]) -> list[Slot]:
        """Return a slot that reserves nothing on each of these nodes. None stands for this process's own node."""

    def start(self, slot: Slot, spec: ProcessSpec, notify: Notify) -> None:
        """Start a process in `slot` without waiting. Any thread may call `notify`, which must not block."""

    def stop(self, slot: Slot) -> None:
        """SIGKILL the slot's process and its children, or free a slot that has no process."""

    def threads(self, slot: Slot) -> int:
        """Return how many compute threads the slot's process should run, given its share of the machine now."""

    def warm_up(self, modules: tuple[str, ...]) -> None:
        """Import these modules in the background, because processes that need them will soon be started."""


@runtime_checkable
class ShareableRuntime(Runtime, Protocol):
    """The runtime of a whole cluster, which a sweep can share among trials. A trial's own runtime is not one."""

    shares_cpus: bool  # whether a request's minimum is granted however busy the CPUs are
    lag_s: float  # how long freed resources may take to show up in a claim that wants them

    def unreserve(self, slot: Slot) -> None:
        """Let others have a slot's resources, while its process keeps running."""


class Cluster:
    """The base class of what `cluster=` accepts. Use a `LocalCluster`, `RayCluster` or `SlurmCluster` in a `with`."""

    _runtime: Runtime

    @property
    def runtime(self) -> Runtime:
        """The interface through which Shoal's own packages start processes here. It may change in any release."""
        return self._runtime

    @property
    def nodes(self) -> list[Node]:
        """The nodes that take new work, which leaves out those that are draining."""
        return self.runtime.nodes()

    def close(self) -> None:
        """End every process that Shoal runs on the cluster. A run that still needs the cluster fails."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
