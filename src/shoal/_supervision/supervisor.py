"""Starts processes, exchanges messages with them, and watches them: a run's workers and stages, or a sweep's trials."""

import math
import queue
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from shoal._base import SilenceClock
from shoal._supervision.child_link import Boot
from shoal._supervision.failure_budget import Failure
from shoal._supervision.process_log import Log
from shoal._supervision.watchdog import Watchdog
from shoal.cluster import Exited, ProcessEvent, ProcessSpec, Runtime, Slot, Started
from shoal.wire import Listener

TICK_S = 0.1
"""How often an idle event loop looks at its deadlines."""
KILL_WAIT_S = 30.0
"""How long to wait for killed processes to exit."""

_Incoming = TypeVar("_Incoming")


def as_sentence(text: str, then: str = "") -> str:
    """End a failure's text with a full stop and `then`."""
    return f"{text.rstrip('.')}. {then}".rstrip()


class Timeouts(Protocol):
    """The part of a `FailureConfig` that says how often processes send heartbeats, and when one has frozen."""

    @property
    def heartbeat_timeout_s(self) -> float: ...

    @property
    def health_check_interval_s(self) -> float: ...

    @property
    def step_timeout_s(self) -> float | None: ...


@dataclass
class Process:
    name: str
    slot: Slot
    log: Log
    watchdog: Watchdog
    started_at: float
    pid: int = 0
    """0 until the cluster says that it runs."""

    def fault_fields(self, failure: Failure, lost_s: float) -> dict[str, Any]:
        """The fields of the event that records its failure."""
        return {**failure.fields, "node": self.slot.node.id, "lost_s": round(lost_s, 3)}


class Supervisor(Generic[_Incoming]):
    """It does the I/O and keeps each process's `Watchdog` up to date. Its owner decides what to do about them."""

    def __init__(self, runtime: Runtime, incoming: Any, timeouts: Timeouts, *, echo: bool) -> None:
        """`incoming` is the type of the processes' messages. With `echo`, their logs are copied to standard error."""
        self.runtime, self._timeout, self._echo = runtime, timeouts.heartbeat_timeout_s, echo
        shortest_s = min(self._timeout, timeouts.step_timeout_s or math.inf)
        self._beat_interval = min(timeouts.health_check_interval_s, shortest_s / 4)
        self.listener: Listener[_Incoming] = Listener(incoming, runtime.host)
        self.send, self.wake = self.listener.send, self.listener.wake
        self.processes: dict[str, Process] = {}
        """Those that have not exited, by name."""
        self.now, self._clock = 0.0, SilenceClock()
        self._events: queue.SimpleQueue[tuple[Process, ProcessEvent]] = queue.SimpleQueue()

    def start(self, name: str, slot: Slot, module: str, preload: tuple[str, ...], log: Path, label: str) -> Process:
        """Run the module's `main` with an encoded `Boot`. `label` goes before each line that is echoed."""
        process = Process(name, slot, Log(log, label, echo=self._echo), Watchdog(self._timeout), self.now)

        def notify(event: ProcessEvent) -> None:
            self._events.put((process, event))
            self.wake()

        boot = msgspec.msgpack.encode(Boot(self.listener.address, name, self._beat_interval))
        self.runtime.start(slot, ProcessSpec(f"{module}:main", boot, log, preload), notify)
        self.processes[name] = process
        return process

    def receive(self, wait_s: float) -> list[tuple[str, _Incoming]]:
        """The messages that have arrived, with their senders' names. This also advances `now`."""
        messages = self.listener.receive(wait_s)
        self.now += self._clock.tick()
        for name, _ in messages:
            if (process := self.processes.get(name)) is not None:
                process.watchdog.heard(self.now)
        return messages

    def events(self) -> Iterator[tuple[Process, ProcessEvent]]:
        """What the cluster has said about the processes since the last call."""
        while not self._events.empty():
            process, event = self._events.get()
            if isinstance(event, Started):
                process.pid = event.pid
                process.watchdog.started(self.now)
            elif isinstance(event, Exited):
                event = self.processes.pop(process.name).log.ended(event)
            yield process, event

    def kill(self, name: str) -> None:
        if name in self.processes:
            self.runtime.stop(self.processes[name].slot)

    def echo(self) -> None:
        for process in self.processes.values():
            process.log.echo()
