"""Reserves room for the processes of one role, such as "worker", and starts them."""

import itertools
from pathlib import Path

from shoal._supervision import Process, Supervisor, next_number
from shoal.cluster import Node, Resources
from shoal.train._driver.work import WORKER_MODULE
from shoal.train._messages import ToController


class ProcessPool:
    def __init__(
        self,
        supervisor: Supervisor[ToController],
        role: str,
        resources: Resources,
        preload: tuple[str, ...],
        logs: Path,
    ) -> None:
        self.supervisor, self.resources = supervisor, resources
        self.claim = supervisor.runtime.claim(resources)
        supervisor.runtime.warm_up(preload)
        self.nodes: dict[str, Node] = {}
        """The node of every process that it has started."""
        self._preload, self._logs = preload, logs
        self._names = (f"{role}-{number}" for number in itertools.count(next_number(logs, role)))

    def start(self, at_least: int, at_most: int) -> list[Process]:
        """Start as many as there is room for, or none if that is fewer than `at_least`."""
        slots, started = self.claim.reserve(at_least, at_most), []
        try:
            for slot, name in zip(slots, self._names, strict=False):
                log = self._logs / f"{name}.log"
                started.append(self.supervisor.start(name, slot, WORKER_MODULE, self._preload, log, name))
                self.nodes[name] = slot.node
        finally:
            for unused in slots[len(started) :]:
                self.supervisor.runtime.stop(unused)
        return started
