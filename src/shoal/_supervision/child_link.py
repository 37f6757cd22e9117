"""A supervised process's connection to its supervisor."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from shoal._base import this_process
from shoal._supervision.pulse import Pulse, PulseTaker
from shoal.wire import Address, Connection


class Boot(msgspec.Struct):
    """What a supervised process is started with."""

    address: Address
    name: str
    beat_interval_s: float


class ChildLink:
    """Any thread may send. After `listen`, a thread of the link's own sends heartbeats and passes on what arrives."""

    def __init__(self, boot: Boot, incoming: Any) -> None:
        """`incoming` is the type of the messages that the supervisor sends."""
        self._interval = boot.beat_interval_s
        self._connection: Connection[Any] = Connection(boot.address, incoming, boot.name)
        self._from_handlers: deque[msgspec.Struct] = deque()
        self.pulse = PulseTaker()
        this_process.mark_progress, this_process.known_work = self.mark_progress, self.pulse.known_work

    def mark_progress(self) -> None:
        self.pulse.marks += 1

    def send(self, message: msgspec.Struct) -> None:
        self._connection.send(message)

    def send_from_signal_handler(self, message: msgspec.Struct) -> None:
        """The link's thread sends it, since the signal may have interrupted a `send` that holds the socket's lock."""
        self._from_handlers.append(message)
        self._connection.wake()

    def listen(self, on_message: Callable[[Any], None], heartbeat: Callable[[Pulse], msgspec.Struct]) -> None:
        """Start the thread. It calls both functions, and runs until the process ends."""

        def run() -> None:
            beat_at = time.monotonic() + self._interval
            while True:
                for message in self._connection.receive(beat_at - time.monotonic()):
                    on_message(message)
                while self._from_handlers:
                    self.send(self._from_handlers.popleft())
                if time.monotonic() >= beat_at:
                    beat_at = time.monotonic() + self._interval
                    self.send(heartbeat(self.pulse.take()))

        threading.Thread(target=run, name="shoal-link", daemon=True).start()
