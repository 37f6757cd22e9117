"""Sends a client's messages in order, and beats when there are none.

A thread does the sending, so that neither a finalizer nor Ctrl-C can come in the middle of a message. Waking it
takes a tenth of a small call, so a message that one system call can send goes straight out if nothing is before it.
"""

import contextlib
import queue
import threading
from collections import deque

from shoal.wire import Stream

_SHORT_BYTES = 4096


class Outbox:
    def __init__(self, stream: Stream, beat: bytes, interval_s: float) -> None:
        self._stream, self._beat, self._interval_s = stream, beat, interval_s
        self._sending = threading.RLock()  # re-entrant, since a signal handler may make a call
        self._queued: deque[bytes] = deque()
        self._riders: deque[bytes] = deque()
        self._bell: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="shoal-queue-send", daemon=True)
        self._thread.start()

    def send(self, message: bytes) -> None:
        if len(message) <= _SHORT_BYTES and not self._stream.encrypted and not self._queued:
            with self._sending, contextlib.suppress(OSError):  # the listener finds out too
                self._write(message)
        else:
            self.post(message)

    def post(self, message: bytes) -> None:
        """Safe in a finalizer."""
        self._queued.append(message)
        self._bell.put(True)

    def post_with_next(self, message: bytes) -> None:
        """For a short message that can wait for the next, or for a beat."""
        self._riders.append(message)

    def close(self) -> None:
        self._stream.interrupt()
        self._bell.put(False)
        self._thread.join()
        with self._sending:
            self._stream.close()

    def _work(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                try:
                    if not self._bell.get(timeout=self._interval_s):
                        return
                except queue.Empty:
                    self._queued.append(self._beat)
                with self._sending:
                    self._write(self._queued.popleft())

    def _write(self, message: bytes) -> None:
        riders = [self._riders.popleft() for _ in range(len(self._riders))]
        self._stream.send_frame(b"".join([*riders, message]))
