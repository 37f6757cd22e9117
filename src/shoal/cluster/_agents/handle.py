"""The driver's view of one node: its agent, whether that can be heard, and the processes that it runs."""

import contextlib
import itertools
import signal
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

from shoal.cluster._agents import messages as m
from shoal.cluster._runtime import Draining, Exited, Node, ProcessEvent, ProcessSpec, Slot, Started

_SILENT_S = 5.0


@dataclass
class _Process:
    slot: Slot
    log: BinaryIO
    notify: Callable[[ProcessEvent], None] | None
    """None once its end has been told."""
    started: bool = False
    stopped: bool = False
    out_of_memory: bool = False


class AgentHandle:
    def __init__(self, node: Node, send: Callable[[str, m.Message], None], free: Callable[[Slot], None]) -> None:
        """`free` is called when a slot's process is known to have gone."""
        self.node, self.name = node, uuid.uuid4().hex
        self.beat: m.Beat | None = None
        self.running = False
        """Its agent has been found fit, and should now be heard."""
        self.silent_s = self.idle_s = 0.0
        self.leaves_at: float | None = None
        self.gone: str | None = None
        self._send, self._free = send, free
        self._keys = itertools.count()
        self._processes: dict[int, _Process] = {}
        self._warmed: set[str] = set()

    @property
    def silent(self) -> bool:
        return self.silent_s >= _SILENT_S

    @property
    def takes_work(self) -> bool:
        return self.leaves_at is None and self.gone is None and not (self.beat and self.silent)

    def send(self, message: m.Message) -> None:
        self._send(self.name, message)

    def warm(self, modules: dict[str, None]) -> None:
        if fresh := tuple(name for name in modules if name not in self._warmed):
            self._warmed.update(fresh)
            self.send(m.Warm(fresh))

    def start(
        self, slot: Slot, spec: ProcessSpec, devices: tuple[str, ...], notify: Callable[[ProcessEvent], None]
    ) -> None:
        key = next(self._keys)
        self._processes[key] = _Process(slot, spec.log.open("ab", buffering=0), notify)
        if self.gone is not None:
            self.lose(self.gone)
            return
        if self.leaves_at is not None:
            notify(Draining(self.leaves_at - time.monotonic()))
        self.send(m.Start(key, spec.entry, spec.payload, spec.preload, devices))

    def stop(self, slot: Slot, *, out_of_memory: bool) -> bool:
        """False if the slot has no process."""
        for key, process in self._processes.items():
            if process.slot is slot:
                process.stopped = True
                process.out_of_memory |= out_of_memory
                self.send(m.Kill(key))
                self.wait(0)
                return True
        return False

    def heard(self, message: m.ToDriver) -> None:
        self.silent_s = 0
        if isinstance(message, m.Beat):
            self.beat = message
            return
        process = self._processes[message.key]
        match message:
            case m.Forked(_, pid) if process.notify is not None:
                process.started = True
                process.notify(Started(pid))
            case m.Output(_, data):
                with contextlib.suppress(OSError):  # a full disk must not end the run
                    process.log.write(data)
            case m.Reaped(key, cause, code, detail):
                self._end(key, Exited(cause, code, detail))

    def wait(self, seconds: float) -> None:
        """Time has passed. While the node is silent, nobody is kept waiting for its word on a start or a stop."""
        self.silent_s += seconds * self.running
        for key, process in self._processes.items() if self.silent else ():
            if process.notify is not None and (process.stopped or not process.started):
                self.send(m.Kill(key))  # its slot stays reserved until that arrives
                notify, process.notify = process.notify, None
                notify(Exited("node_lost", detail=f"{self.node} cannot be reached"))

    def drain(self, seconds: float) -> None:
        if self.leaves_at is None or time.monotonic() + seconds < self.leaves_at - 1:
            self.leaves_at = time.monotonic() + seconds
            for process in self._processes.values():
                if process.notify is not None:
                    process.notify(Draining(seconds))

    def lose(self, why: str, *, out_of_memory: bool = False) -> None:
        self.gone = why
        for key, process in list(self._processes.items()):
            process.out_of_memory |= out_of_memory
            self._end(key, Exited("node_lost", detail=why))

    def _end(self, key: int, event: Exited) -> None:
        process = self._processes.pop(key)
        process.log.close()
        self._free(process.slot)
        if process.notify is not None:
            process.notify(Exited("out_of_memory", -signal.SIGKILL) if process.out_of_memory else event)
