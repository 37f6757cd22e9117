"""A `Claim` on Slurm. The nodes are the run's own already, so slots come straight from what is free on them."""

from dataclasses import dataclass, field
from typing import Protocol

from shoal.cluster._local import Pool
from shoal.cluster._resources import Node, Resources, room_on, why_no_node_fits
from shoal.cluster._runtime import Slot

GROW = "Its Slurm jobs have no more room now. A further job with the same command would join it"


@dataclass(eq=False)
class Machine:
    """What one job has on one node, and how much of that is free."""

    node: Node
    job: str
    devices: tuple[str, ...]
    cards_without_bfloat16: tuple[str, ...]
    pool: Pool = field(default_factory=Pool)

    def __post_init__(self) -> None:
        self.pool.add(self.node)

    @property
    def load(self) -> float:
        return sum(slot.resources.get("CPU", 0) for slot in self.pool.slots) / self.node.cpus


class Allocation(Protocol):
    """What a claim needs of its runtime."""

    def machines(self) -> list[Machine]: ...

    def take(self, machine: Machine, resources: Resources) -> Slot | None: ...

    def is_gathering(self) -> bool: ...

    def check_can_hold(self, resources: Resources, minimum: int) -> None: ...


class SlurmClaim:
    def __init__(self, allocation: Allocation, resources: Resources) -> None:
        self._allocation, self._resources = allocation, dict(resources)
        self._minimum = 0
        self._barred = self._last_resort = frozenset[str]()
        self._begun = False

    def want(self, at_least: int, at_most: int, *, minimum: int = 0, unit: int = 1) -> None:
        self._minimum = minimum

    def avoid(self, barred: frozenset[str], last_resort: frozenset[str]) -> None:
        self._barred, self._last_resort = barred, last_resort

    def room(self) -> int:
        if not self._begun:
            self._allocation.check_can_hold(self._resources, self._minimum)
        return sum(machine.pool.room(self._resources) for machine in self._with_room())

    def reserve(self, at_least: int, at_most: int) -> list[Slot]:
        slots: list[Slot] = []
        if self.room() >= at_least:
            while len(slots) < at_most and (machines := self._with_room()):
                if (slot := self._allocation.take(min(machines, key=self._preference), self._resources)) is None:
                    break
                slots.append(slot)
        self._begun |= bool(slots)
        return slots

    def arriving(self) -> bool:
        return self._allocation.is_gathering()

    def obstacle(self) -> str | None:
        nodes = [machine.node for machine in self._allocation.machines()]
        if why := why_no_node_fits(self._resources, nodes):
            return why
        if self._minimum > room_on(nodes, self._resources):
            return GROW
        return None

    def close(self) -> None:
        pass

    def _with_room(self) -> list[Machine]:
        machines = self._allocation.machines()
        return [one for one in machines if one.node.id not in self._barred and one.pool.room(self._resources)]

    def _preference(self, machine: Machine) -> tuple[bool, float]:
        """GPUs talk faster within a node, so their workers are packed. Others are spread, to use every node's cores."""
        return machine.node.id in self._last_resort, 0 if self._resources.get("GPU") else machine.load
