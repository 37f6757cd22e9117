"""The agent's own process. It starts what the driver asks for, and sends back each process's output and exit."""

import contextlib
import os
import queue
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, Self

import msgspec

from shoal.cluster import _messages as m
from shoal.cluster._cpus import usable_cores
from shoal.cluster._environment import find_interface, worker_environment
from shoal.cluster._fork_server import fork_server_for
from shoal.cluster._runtime import Exited, ProcessSpec
from shoal.wire import Address, Connection

_HEARTBEAT_S = 0.5
_POLL_S = 0.1
_LOOK_S = 3.0  # for how long a shared disk may take to show a new file
_OUTPUT_BYTES = 1 << 20  # the most that is sent of one process's output at each poll


class AgentSettings(msgspec.Struct):
    driver: Address
    name: str
    interface: str | None


def run_agent(payload: bytes, node_address: str) -> None:
    """Serve the driver until it says to quit. `payload` is the encoded `AgentSettings`."""
    with Agent(msgspec.msgpack.decode(payload, type=AgentSettings), node_address) as agent:
        agent.serve()


class Agent:
    def __init__(self, settings: AgentSettings, node_address: str) -> None:
        interface, self.address = find_interface(settings.interface, node_address)
        self._environment = worker_environment(interface, override=settings.interface is not None)
        self._connection: Connection[m.ToAgent] = Connection(settings.driver, m.ToAgent, settings.name)
        self._logs: dict[int, BinaryIO] = {}
        self._kills: dict[int, Callable[[], None]] = {}
        self._posted: queue.SimpleQueue[m.Event | m.Leaving | m.Seen | m.Quit] = queue.SimpleQueue()
        self._has_quit = False

    def introduce(self, introduction: m.Introduction, patience_s: float) -> bool:
        """Return whether the driver answered in time."""
        self._connection.send(introduction)
        deadline = time.monotonic() + patience_s
        while not (self._turn() or self._has_quit):
            if time.monotonic() > deadline:
                return False
        return True

    def serve(self) -> None:
        """Returns when told to quit. The fork server then kills its children."""
        next_heartbeat, heartbeat = 0.0, m.Heartbeat(self.address, usable_cores())
        while not self._has_quit:
            if time.monotonic() >= next_heartbeat:
                next_heartbeat = time.monotonic() + _HEARTBEAT_S
                self._connection.send(heartbeat)
            self._turn()

    def post(self, message: m.Event | m.Leaving | m.Seen | m.Quit) -> None:
        """Send a message to the driver, or `Quit` to this agent. Safe in any thread, and in a signal handler."""
        self._posted.put(message)
        self._connection.wake()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def _turn(self) -> bool:
        """Do what is due. Return whether the driver has said anything."""
        for message in (received := self._connection.receive(_POLL_S)):
            match message:
                case m.Preload(modules) if modules:
                    fork_server_for(self._environment).preload(modules)
                case m.Start():
                    self._start(message)
                case m.Kill(key) if key in self._kills:
                    self._kills[key]()
                case m.Look():
                    threading.Thread(target=self._look, args=(message,), daemon=True).start()
                case m.Quit():
                    self._has_quit = True
        while not self._posted.empty():
            match posted := self._posted.get():
                case m.Event():
                    self._forward(posted)
                case m.Quit():
                    self._has_quit = True
                case _:
                    self._connection.send(posted)
        for key in self._logs:
            self._send_output(key)
        return bool(received)

    def _look(self, look: m.Look) -> None:
        path, deadline = Path(look.path), time.monotonic() + _LOOK_S
        while time.monotonic() < deadline:
            for folder in reversed(path.parents):  # NFS forgets that a name was missing when its folder is opened.
                with contextlib.suppress(OSError):
                    os.close(os.open(folder, os.O_RDONLY))
            with contextlib.suppress(OSError):
                if path.read_bytes() == look.content:
                    return self.post(m.Seen(True))
            time.sleep(_POLL_S)
        return self.post(m.Seen(False))

    def _start(self, start: m.Start) -> None:
        # The log file has no name, so a killed agent leaves nothing behind.
        log = self._logs[start.key] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        spec = ProcessSpec(start.entry, start.payload, Path(f"/proc/{os.getpid()}/fd/{log.fileno()}"), start.preload)
        environment = {**self._environment, "CUDA_VISIBLE_DEVICES": ",".join(start.devices)}
        self._kills[start.key] = fork_server_for(self._environment).spawn(
            spec, environment, lambda event: self.post(m.Event(start.key, event))
        )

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
