"""A node's agent. It forks what the driver asks for, and sends back their output and their ends."""

import contextlib
import functools
import os
import queue
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec
import psutil

from shoal.cluster._agents import messages as m
from shoal.cluster._environment import usable_cores, worker_environment
from shoal.cluster._fork_server import spawner_for
from shoal.cluster._network import find_interface
from shoal.cluster._runtime import Exited, ProcessSpec, Started
from shoal.wire import Connection

_LOOK_S = 0.1
_OUTPUT_BYTES = 1 << 20  # of each process, at each look


def serve(payload: bytes, node_address: str) -> None:
    boot = msgspec.msgpack.decode(payload, type=m.Boot)
    interface = find_interface(boot.interface, node_address)
    environment = worker_environment(interface.name, override=boot.interface is not None)
    # Ray sets this for an actor unless the user has, and it would hold every worker to one thread.
    if "OMP_NUM_THREADS" not in psutil.Process().environ():
        environment.pop("OMP_NUM_THREADS", None)
    connection: Connection[m.ToAgent]
    with Connection(boot.driver, m.ToAgent, boot.name) as connection:
        _Agent(connection, environment).serve(m.Beat(interface.address, usable_cores()))


@dataclass
class _Child:
    log: BinaryIO
    kill: Callable[[], None]


class _Agent:
    def __init__(self, connection: Connection[m.ToAgent], environment: dict[str, str]) -> None:
        self._connection, self._environment = connection, environment
        self._children: dict[int, _Child] = {}
        self._events: queue.SimpleQueue[tuple[int, Started | Exited]] = queue.SimpleQueue()

    def serve(self, beat: m.Beat) -> None:
        beat_at = 0.0
        while True:
            if time.monotonic() >= beat_at:
                beat_at = time.monotonic() + m.BEAT_S
                self._connection.send(beat)
            for message in self._connection.receive(_LOOK_S):
                match message:
                    case m.Warm(modules):
                        spawner_for(self._environment).preload(modules)
                    case m.Start():
                        self._start(message)
                    case m.Kill(key) if key in self._children:
                        self._children[key].kill()
                    case m.Quit():
                        return  # the fork server takes its children with it
            while not self._events.empty():
                self._pass_on(*self._events.get())
            for key in self._children:
                self._send_output(key)

    def _start(self, start: m.Start) -> None:
        # The log has no name, so that a killed agent leaves nothing behind.
        log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        spec = ProcessSpec(start.entry, start.payload, Path(f"/proc/{os.getpid()}/fd/{log.fileno()}"), start.preload)
        environment = {**self._environment, "CUDA_VISIBLE_DEVICES": ",".join(start.devices)}
        kill = spawner_for(self._environment).spawn(spec, environment, functools.partial(self._notify, start.key))
        self._children[start.key] = _Child(log, kill)

    def _notify(self, key: int, event: Started | Exited) -> None:
        self._events.put((key, event))
        self._connection.wake()

    def _pass_on(self, key: int, event: Started | Exited) -> None:
        if isinstance(event, Started):
            self._connection.send(m.Forked(key, event.pid))
            return
        with contextlib.closing(self._children[key].log):
            while self._send_output(key) == _OUTPUT_BYTES:
                pass
        del self._children[key]
        self._connection.send(m.Reaped(key, event.cause, event.code, event.detail))

    def _send_output(self, key: int) -> int:
        if data := self._children[key].log.read(_OUTPUT_BYTES):
            self._connection.send(m.Output(key, data))
        return len(data)
