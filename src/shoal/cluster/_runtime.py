"""What the layers above ask of a cluster. Each kind of cluster implements `Runtime`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

Resources = Mapping[str, float]
"""Amounts by name: "CPU", "GPU" and the user's own."""


@dataclass(frozen=True, eq=False)
class Slot:
    """Reserved room for one process."""

    node: str
    resources: Resources
    gpu: tuple[int, ...] = ()
    """Which of the node's GPUs it holds, in whole or in part."""


@dataclass(frozen=True)
class ProcessSpec:
    entry: str
    """`module:function`. The function is called with `payload`, and the process ends when it returns."""
    payload: bytes = field(repr=False)
    log: Path
    preload: tuple[str, ...] = ()
    """Modules to import ahead of time. They must not touch CUDA or start a thread pool."""


@dataclass(frozen=True)
class Started:
    pid: int


@dataclass(frozen=True)
class Draining:
    """The process's node goes away in `seconds`."""

    seconds: float


@dataclass(frozen=True)
class Exited:
    """The last event of every process. Its slot is free again."""

    cause: Literal["exit", "out_of_memory", "node_lost", "cannot_start"]
    code: int = 0
    """The exit status, or minus the signal's number."""
    detail: str = ""


ProcessEvent = Started | Draining | Exited


class Runtime(Protocol):
    """Reserves, starts, watches and stops processes. Any thread may call it."""

    host: str
    """The address on which a listener in this process can be reached from every node."""

    def room(self, resources: Resources) -> int:
        """How many more slots of this size are free now."""

    def reserve(self, resources: Resources, at_least: int, at_most: int) -> list[Slot]:
        """As many slots as are free, up to `at_most`; or none, if fewer than `at_least` are."""

    def start(self, slot: Slot, spec: ProcessSpec, notify: Callable[[ProcessEvent], None]) -> None:
        """Start a process in `slot` without waiting. `notify` must not block; any thread may call it."""

    def stop(self, slot: Slot) -> None:
        """SIGKILL the slot's process and its children, or free a slot that has no process."""

    def threads(self, slot: Slot) -> int:
        """The slot's present share of its machine's cores."""


class Cluster:
    """What `cluster=` accepts. Make a `LocalCluster`."""

    _runtime: Runtime


def runtime_of(cluster: Cluster) -> Runtime:
    return cluster._runtime
