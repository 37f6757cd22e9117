"""The agent's own process. It starts what the driver asks for, and sends back each process's output and exit."""

import os
import queue
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import msgspec

from shoal.cluster import _messages as m
from shoal.cluster._cpus import usable_cores
from shoal.cluster._environment import find_interface, worker_environment
from shoal.cluster._fork_server import fork_server_for
from shoal.cluster._runtime import Exited, ProcessSpec, Started
from shoal.wire import Address, Connection

_HEARTBEAT_S = 0.5
_POLL_S = 0.1
_OUTPUT_BYTES = 1 << 20  # the most that is sent of one process's output at each poll


class AgentSettings(msgspec.Struct):
    driver: Address
    name: str
    interface: str | None


def run_agent(payload: bytes, node_address: str) -> None:
    """Serve the driver until it says to quit. `payload` is the encoded `AgentSettings`."""
    settings = msgspec.msgpack.decode(payload, type=AgentSettings)
    interface, address = find_interface(settings.interface, node_address)
    environment = worker_environment(interface, override=settings.interface is not None)
    with Connection[m.ToAgent](settings.driver, m.ToAgent, settings.name) as connection:
        _Agent(connection, environment).serve(m.Heartbeat(address, usable_cores()))


class _Agent:
    def __init__(self, connection: Connection[m.ToAgent], environment: dict[str, str]) -> None:
        self._connection, self._environment = connection, environment
        self._logs: dict[int, BinaryIO] = {}
        self._kills: dict[int, Callable[[], None]] = {}
        self._events: queue.SimpleQueue[m.Event] = queue.SimpleQueue()

    def serve(self, heartbeat: m.Heartbeat) -> None:
        next_heartbeat = 0.0
        while True:
            if time.monotonic() >= next_heartbeat:
                next_heartbeat = time.monotonic() + _HEARTBEAT_S
                self._connection.send(heartbeat)
            for message in self._connection.receive(_POLL_S):
                match message:
                    case m.Preload(modules):
                        fork_server_for(self._environment).preload(modules)
                    case m.Start():
                        self._start(message)
                    case m.Kill(key) if key in self._kills:
                        self._kills[key]()
                    case m.Quit():
                        return  # the fork server then kills its children
            while not self._events.empty():
                self._forward(self._events.get())
            for key in self._logs:
                self._send_output(key)

    def _start(self, start: m.Start) -> None:
        # The log file has no name, so a killed agent leaves nothing behind.
        log = self._logs[start.key] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        spec = ProcessSpec(start.entry, start.payload, Path(f"/proc/{os.getpid()}/fd/{log.fileno()}"), start.preload)
        environment = {**self._environment, "CUDA_VISIBLE_DEVICES": ",".join(start.devices)}

        def notify(event: Started | Exited) -> None:
            self._events.put(m.Event(start.key, event))
            self._connection.wake()

        self._kills[start.key] = fork_server_for(self._environment).spawn(spec, environment, notify)

    def _forward(self, message: m.Event) -> None:
        """Send an event to the driver. An exit is sent after the last of the process's output."""
        if isinstance(message.event, Exited):
            while self._send_output(message.key) == _OUTPUT_BYTES:
                pass
            self._logs.pop(message.key).close()
            del self._kills[message.key]
        self._connection.send(message)

    def _send_output(self, key: int) -> int:
        if data := self._logs[key].read(_OUTPUT_BYTES):
            self._connection.send(m.Output(key, data))
        return len(data)
