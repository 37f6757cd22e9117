"""Sends a client's messages in order, and heartbeats when there are none.

A thread does the sending, so that neither a finalizer nor Ctrl-C can interrupt a message halfway. But waking that
thread costs a tenth of a small call. So a message that fits one system call is sent directly, if none is queued.
"""

import contextlib
import queue
import threading
from collections import deque

from shoal.wire import Stream

_SHORT_BYTES = 4096


class Outbox:
    def __init__(self, stream: Stream, heartbeat: bytes, interval_s: float) -> None:
        self._stream, self._heartbeat, self._interval_s = stream, heartbeat, interval_s
        self._sending = threading.RLock()  # re-entrant, since a signal handler may make a call
        self._queued: deque[bytes] = deque()
        self._deferred: deque[bytes] = deque()
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="shoal-queue-send", daemon=True)
        self._thread.start()

    def send(self, message: bytes) -> None:
        if len(message) <= _SHORT_BYTES and self._stream.tls is None and not self._queued:
            with self._sending, contextlib.suppress(OSError):  # the receiving thread reports a broken connection
                self._write(message)
        else:
            self.post(message)

    def post(self, message: bytes) -> None:
        """Have the thread send a message. This is safe in a finalizer."""
        self._queued.append(message)
        self._wakeups.put(True)

    def post_with_next(self, message: bytes) -> None:
        """Keep a short message until the next message or heartbeat is sent."""
        self._deferred.append(message)

    def close(self) -> None:
        self._stream.interrupt()
        self._wakeups.put(False)
        self._thread.join()
        with self._sending:
            self._stream.close()

    def _work(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                try:
                    if not self._wakeups.get(timeout=self._interval_s):
                        return
                except queue.Empty:
                    self._queued.append(self._heartbeat)
                with self._sending:
                    self._write(self._queued.popleft())

    def _write(self, message: bytes) -> None:
        deferred = [self._deferred.popleft() for _ in range(len(self._deferred))]
        self._stream.send_frame(b"".join([*deferred, message]))
