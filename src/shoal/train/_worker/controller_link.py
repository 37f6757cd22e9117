"""A worker's link to the controller. A thread of its own beats, and breaks off whatever the worker waits for."""

import itertools
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Literal, TypeVar

from shoal._base import catch_sigterm, fault_point
from shoal._step import GroupBroken
from shoal._supervision import Boot
from shoal.train import _messages as m
from shoal.wire import Connection

_Found = TypeVar("_Found")


class Interrupted(BaseException):
    """Unwinds the function. It is no `Exception`, so that users' handlers let it pass."""


class Session:
    def __init__(self, boot: Boot) -> None:
        self.name = boot.name
        self.generation: int | None = None
        self.on_abort: Callable[[], None] = lambda: None
        """Called in the link's thread, once `aborted` is true."""
        self.interrupted = False
        self.exiting = self.stopping = False
        self.headcount = 1
        self.looping = self.loop_ended = False
        self._interval = boot.beat_interval_s
        self._connection: Connection[m.ToWorker] = Connection(boot.address, m.ToWorker, boot.name)
        self._changed = threading.Condition()
        self._inbox: deque[m.Message] = deque()
        self._replies: dict[int, bytes] = {}
        self._requests = itertools.count()
        self._aborted_through = 0
        self._progress = 0
        self._notice_due = False
        self.send(m.Hello())
        threading.Thread(target=self._listen, name="shoal-link", daemon=True).start()
        catch_sigterm(self._on_sigterm)

    @property
    def aborted(self) -> bool:
        """Whether the present generation is over."""
        ended = self.loop_ended and self.looping  # one that has left the loop by itself may be using the group
        return self.interrupted or ended or 0 < (self.generation or 0) <= self._aborted_through

    def send(self, message: m.Message) -> None:
        self._connection.send(message)

    def mark_progress(self) -> None:
        self._progress += 1

    def next_call(self) -> m.Job | m.Enter | m.Save | None:
        """Between calls of the function: wait for what comes next. None means exit."""
        with self._changed:
            while not self.exiting:
                while self._inbox:
                    if isinstance(message := self._inbox.popleft(), m.Job | m.Enter | m.Save):
                        return message
                self._changed.wait()
        return None

    def has(self, kind: type[m.Message]) -> bool:
        """Whether such a message is waiting."""
        with self._changed:
            return any(isinstance(message, kind) for message in self._inbox)

    def expect(self, *kinds: type[_Found], unless: Callable[[], bool] = lambda: False) -> _Found | None:
        """Wait for a message, or return None once `unless` is true."""

        def find() -> _Found | None:
            for message in self._inbox:
                if isinstance(message, kinds):
                    self._inbox.remove(message)
                    return message
            return None

        with self._changed:
            while not self.interrupted:
                # A commit that was sent before an abort stands: the other members have applied it.
                if (found := find()) is not None or unless():
                    return found
                self._changed.wait()
        raise Interrupted

    def ask_store(
        self, generation: int, operation: Literal["set", "get", "add", "check"], key: str, value: bytes = b""
    ) -> bytes:
        request = next(self._requests)
        self.send(m.StoreRequest(generation, request, operation, key, value))
        if operation == "set":
            return b""
        with self._changed:
            self._changed.wait_for(lambda: request in self._replies or self.aborted or self.generation != generation)
            if request not in self._replies:
                raise GroupBroken("the group was given up while it was connecting")
            return self._replies.pop(request)

    def _listen(self) -> None:
        beat_at = 0.0
        while True:
            for message in self._connection.receive(beat_at - time.monotonic()):
                fault_point("receiving", message)
                self._on_message(message)
            if self._notice_due:
                self._notice_due = False
                self.send(m.Notice())
            if time.monotonic() >= beat_at:
                beat_at = time.monotonic() + self._interval
                self.send(m.Beat(self._progress))

    def _on_message(self, message: m.ToWorker) -> None:
        if isinstance(message, m.Probe):
            self.send(m.Beat(self._progress, message.number, _main_stack() if message.stack else ""))
            return
        with self._changed:
            match message:
                case m.Abort(generation, stopping):
                    self._aborted_through, self.stopping = generation, stopping
                case m.Headcount(count):
                    self.headcount = count
                case m.Interrupt():
                    self.interrupted = True
                case m.Exit():
                    self.interrupted = self.exiting = True
                case m.EndLoop():
                    self.loop_ended = True
                case m.StoreReply(request, value):
                    self._replies[request] = value
                case m.Enter():
                    self.interrupted = self.loop_ended = False
                    self._inbox.append(message)
                case _:
                    self._inbox.append(message)
            self._changed.notify_all()
        if isinstance(message, m.Abort | m.Interrupt | m.Exit | m.EndLoop):
            self.on_abort()

    def _on_sigterm(self, *_: object) -> None:
        self._notice_due = True
        self._connection.wake()


def _main_stack() -> str:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    stack = "".join(traceback.format_stack(frame))
    print(f"The run makes no progress. This worker is at:\n{stack}", file=sys.stderr)
    return stack
