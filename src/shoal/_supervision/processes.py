"""A run's worker processes, as the cluster sees them: their slots, logs, numbers and ends."""

import functools
import itertools
import queue
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from shoal._supervision.child_link import Boot
from shoal._supervision.failure_budget import Failure
from shoal._supervision.process_log import Log, next_number
from shoal.cluster import Exited, Node, ProcessEvent, ProcessSpec, Resources, Runtime, Slot, Started
from shoal.errors import ClusterError

ENTRY_MODULE = "shoal.train._worker.main"


@dataclass
class Process:
    slot: Slot
    log: Log
    pid: int = 0


class WorkerProcesses:
    def __init__(
        self,
        runtime: Runtime,
        resources: Resources,
        boot: Boot,
        preload: tuple[str, ...],
        logs: Path,
        *,
        role: str = "worker",
        echo: bool,
        wake: Callable[[], None],
    ) -> None:
        self._runtime, self.resources, self._boot, self._preload = runtime, resources, boot, preload
        self.claim = runtime.claim(resources)
        runtime.warm_up(preload)
        self._logs, self._role, self._echo, self._wake = logs, role, echo, wake
        self._events: queue.SimpleQueue[tuple[str, ProcessEvent]] = queue.SimpleQueue()
        self._numbers = itertools.count(next_number(logs, role))
        self.nodes: dict[str, Node] = {}
        """Of every worker that there has been."""
        self.processes: dict[str, Process] = {}

    def threads(self, name: str) -> int:
        return self._runtime.threads(self.processes[name].slot)

    def hire(self, at_least: int, at_most: int) -> dict[str, str]:
        """Reserve and start workers, all or nothing. Returns their nodes by name."""
        slots = self.claim.reserve(at_least, at_most)
        hired = {f"{self._role}-{next(self._numbers)}": slot for slot in slots}
        try:
            for name, slot in hired.items():
                log = self._logs / f"{name}.log"
                boot = msgspec.msgpack.encode(msgspec.structs.replace(self._boot, name=name))
                spec = ProcessSpec(f"{ENTRY_MODULE}:main", boot, log, self._preload)
                self._runtime.start(slot, spec, functools.partial(self._notify, name))
                self.processes[name] = Process(slot, Log(log, name, echo=self._echo))
                self.nodes[name] = slot.node
        finally:
            for name in hired.keys() - self.processes.keys():
                self._runtime.stop(hired[name])
        return {name: slot.node.id for name, slot in hired.items()}

    def kill(self, name: str) -> None:
        if name in self.processes:
            self._runtime.stop(self.processes[name].slot)

    def events(self) -> Iterator[tuple[str, ProcessEvent]]:
        while not self._events.empty():
            name, event = self._events.get()
            if isinstance(event, Started):
                self.processes[name].pid = event.pid
            elif isinstance(event, Exited):
                event = self.processes.pop(name).log.ended(event)
            yield name, event

    def echo(self) -> None:
        for process in self.processes.values():
            process.log.echo()

    def _notify(self, name: str, event: ProcessEvent) -> None:
        self._events.put((name, event))
        self._wake()


def failure_of(exited: Exited, memory_advice: str) -> Failure | None:
    """How a worker's end reads, after its name. None for a preemption."""
    if exited.cause == "cannot_start":
        raise ClusterError(f"Workers cannot start. {exited.detail}")
    if exited.cause == "node_lost":
        return Failure("node_lost", f"was lost: {exited.detail}")
    if exited.cause == "out_of_memory":
        return Failure(
            "killed",
            f"was killed because its host ran out of memory. {memory_advice.rstrip('.')}",
            out_of_memory=True,
        )
    if exited.code == -signal.SIGTERM:  # it had no time to set its handler
        return None
    if exited.code >= 0:
        return Failure("crashed", f"exited with status {exited.code}{exited.detail}")
    names = {number.value: number.name for number in signal.Signals}
    text = f"was killed by {names.get(-exited.code, f'signal {-exited.code}')}{exited.detail}"
    return Failure("killed" if exited.code == -signal.SIGKILL else "crashed", text)
