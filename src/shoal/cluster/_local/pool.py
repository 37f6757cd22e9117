"""Counts what is free on each node, and decides which reservations fit. It starts nothing and takes no locks."""

import math
from collections.abc import Container

from shoal.cluster._resources import Node, Resources
from shoal.cluster._runtime import Slot

_UNITS = 10_000  # amounts are counted in whole ten-thousandths, so that thirds and tenths add up exactly


def _units(amount: float) -> int:
    return max(int(amount * _UNITS + 1e-6), 1) if amount else 0


def _weight(slot: Slot) -> int:
    """Weigh a slot's claim to the cores. One that reserves nothing, such as a queue's shard, has almost none."""
    return _units(max(slot.resources.get("CPU", 0), 1)) * 100 if slot.resources else 1


class _Account:
    """What is free on one node."""

    def __init__(self, node: Node, shares_cpus: bool) -> None:
        self.node = node
        self.shares_cpus = shares_cpus
        self.open = True
        self.free = {name: _units(amount) for name, amount in {**node.resources, "CPU": node.cpus}.items()}
        self.free_gpus = [_UNITS] * node.gpus

    def room(self, resources: Resources, *, overbook: bool = False) -> int:
        limits = [1 << 20 if self.open else 0]
        for name, amount in resources.items():
            if not amount or (name == "CPU" and overbook and self.shares_cpus):
                continue
            if name != "GPU":
                limits.append(max(self.free.get(name, 0), 0) // _units(amount))
            elif amount < 1:
                limits.append(sum(free // _units(amount) for free in self.free_gpus))
            else:
                limits.append(self.free_gpus.count(_UNITS) // int(amount))
        return min(limits)

    def take(self, resources: Resources) -> Slot:
        wanted = resources.get("GPU", 0)
        fitting = [gpu for gpu, free in enumerate(self.free_gpus) if free >= _units(min(wanted, 1))]
        fitting.sort(key=self.free_gpus.__getitem__)  # fractions fill one GPU before they start on another
        slot = Slot(self.node, dict(resources), tuple(fitting[: math.ceil(wanted)]))
        self.book(slot, -1)
        return slot

    def book(self, slot: Slot, sign: int) -> None:
        for name, amount in slot.resources.items():
            if name == "GPU":
                for gpu in slot.gpu:
                    self.free_gpus[gpu] += sign * _units(min(amount, 1))
            elif amount:
                self.free[name] += sign * _units(amount)


class Pool:
    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}
        self.slots: set[Slot] = set()
        self._weight = 0

    @property
    def nodes(self) -> list[Node]:
        """The nodes that take new work."""
        return [account.node for account in self._accounts.values() if account.open]

    def add(self, node: Node, *, shares_cpus: bool = False) -> None:
        """Add a node. One that shares its CPUs grants any request's minimum, however busy they are."""
        self._accounts[node.id] = _Account(node, shares_cpus)

    def close(self, node: str) -> None:
        """Grant nothing more on a node."""
        self._accounts[node].open = False

    def room(self, resources: Resources, barred: Container[str] = (), *, overbook: bool = False) -> int:
        return sum(one.room(resources, overbook=overbook) for node, one in self._accounts.items() if node not in barred)

    def reserve(
        self,
        resources: Resources,
        at_least: int,
        at_most: int,
        barred: Container[str] = (),
        last_resort: Container[str] = (),
    ) -> list[Slot]:
        """Reserve up to `at_most` slots, packed onto few nodes. Reserve none if fewer than `at_least` fit."""
        if self.room(resources, barred, overbook=True) < at_least:
            return []
        accounts = [account for node, account in self._accounts.items() if node not in barred]
        accounts.sort(key=lambda account: account.node.id in last_resort)
        slots: list[Slot] = []
        for overbook, wanted in ((False, at_most), (True, at_least)):
            for account in accounts:
                count = min(wanted - len(slots), account.room(resources, overbook=overbook))
                slots += [account.take(resources) for _ in range(count)]
        return self.admit(slots)

    def admit(self, slots: list[Slot]) -> list[Slot]:
        """Record these slots as in use. Their resources, if they have any, must already have been subtracted."""
        self.slots.update(slots)
        self._weight += sum(map(_weight, slots))
        return slots

    def share(self, slot: Slot) -> float:
        """Return the slot's fraction of the machine's cores."""
        return _weight(slot) / (self._weight + (0 if slot in self.slots else _weight(slot)))

    def release(self, slot: Slot) -> None:
        if slot in self.slots:
            self.slots.remove(slot)
            self._weight -= _weight(slot)
            self._accounts[slot.node.id].book(slot, +1)
