"""The driver's record of one agent: whether it can be heard, and which processes it runs."""

import contextlib
import functools
import itertools
import signal
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import BinaryIO

from shoal.cluster import _messages as m
from shoal.cluster._resources import Node
from shoal.cluster._runtime import Draining, Exited, Notify, ProcessSpec, Slot

_SILENT_S = 5.0


@dataclass
class _Process:
    slot: Slot
    log: BinaryIO
    notify: Notify | None  # None once its exit has been reported
    started: bool = False
    stopped: bool = False
    out_of_memory: bool = False


class AgentHandle:
    def __init__(
        self, node: Node, send: Callable[[str, m.Message], None], free: Callable[[Slot], None], name: str | None = None
    ) -> None:
        """`free` is called with a slot once its process is known to have ended."""
        self.node, self.name = node, name or uuid.uuid4().hex
        self.launched = False  # the scheduler has started the agent, so heartbeats are due
        self.heartbeat: m.Heartbeat | None = None  # the latest one
        self.silent_s = self.idle_s = 0.0
        self.drain_deadline: float | None = None
        self.why_lost: str | None = None
        self.send, self._free = functools.partial(send, self.name), free
        self._keys = itertools.count()
        self._processes: dict[int, _Process] = {}
        self._preloaded: set[str] = set()

    @property
    def silent(self) -> bool:
        return self.silent_s >= _SILENT_S

    @property
    def takes_work(self) -> bool:
        return self.drain_deadline is None and self.why_lost is None and not (self.heartbeat and self.silent)

    def preload(self, modules: Iterable[str]) -> None:
        if new := tuple(name for name in modules if name not in self._preloaded):
            self._preloaded.update(new)
            self.send(m.Preload(new))

    def start(self, slot: Slot, spec: ProcessSpec, devices: tuple[str, ...], notify: Notify) -> None:
        key = next(self._keys)
        self._processes[key] = _Process(slot, spec.log.open("ab", buffering=0), notify)
        if self.why_lost is not None:
            self.lose(self.why_lost)
            return
        if self.drain_deadline is not None:
            notify(Draining(self.drain_deadline - time.monotonic()))
        self.send(m.Start(key, spec.entry, spec.payload, spec.preload, devices))

    def stop(self, slot: Slot, *, out_of_memory: bool) -> bool:
        """Kill the slot's process. Return False if the slot has none."""
        for key, process in self._processes.items():
            if process.slot is slot:
                process.stopped = True
                process.out_of_memory |= out_of_memory
                self.send(m.Kill(key))
                self.advance(0)
                return True
        return False

    def on_message(self, message: m.FromAgent) -> None:
        self.silent_s = 0
        match message:
            case m.Heartbeat():
                self.heartbeat = message
            case m.Output(key, data):
                with contextlib.suppress(OSError):  # a full disk must not end the run
                    self._processes[key].log.write(data)
            case m.Event(key, Exited() as exited):
                self._end(key, exited)
            case m.Event(key, started) if (notify := self._processes[key].notify) is not None:
                self._processes[key].started = True
                notify(started)

    def advance(self, seconds: float) -> None:
        """Let time pass. While the agent is silent, a process that is starting or stopping is reported as lost."""
        self.silent_s += seconds * self.launched
        for key, process in self._processes.items() if self.silent else ():
            if process.notify is not None and (process.stopped or not process.started):
                self.send(m.Kill(key))  # its slot stays reserved until the agent confirms this
                notify, process.notify = process.notify, None
                notify(Exited("node_lost", detail=f"{self.node} cannot be reached"))

    def drain(self, seconds: float) -> None:
        """Tell the processes that the node will go away, unless they already know of a deadline as early."""
        if self.drain_deadline is None or time.monotonic() + seconds < self.drain_deadline - 1:
            self.drain_deadline = time.monotonic() + seconds
            for process in self._processes.values():
                if process.notify is not None:
                    process.notify(Draining(seconds))

    def lose(self, why: str, *, out_of_memory: bool = False) -> None:
        self.why_lost = why
        for key, process in list(self._processes.items()):
            process.out_of_memory |= out_of_memory
            self._end(key, Exited("node_lost", detail=why))

    def _end(self, key: int, event: Exited) -> None:
        process = self._processes.pop(key)
        process.log.close()
        self._free(process.slot)
        if process.notify is not None:
            process.notify(Exited("out_of_memory", -signal.SIGKILL) if process.out_of_memory else event)
