"""A worker's link to the controller. Its thread sends heartbeats, and on an abort ends the worker's waits."""

import itertools
import threading
from collections import deque
from collections.abc import Callable
from typing import Literal, TypeVar

from shoal._base import catch_sigterm, fault_point
from shoal._step import GroupBroken
from shoal._supervision import Boot, ChildLink
from shoal.train import _messages as m

_Found = TypeVar("_Found")


class Interrupted(BaseException):
    """Unwinds the function. It is no `Exception`, so that users' handlers let it pass."""


class ControllerLink(ChildLink):
    job: m.Job  # It arrives before the first `Enter`.

    def __init__(self, boot: Boot) -> None:
        super().__init__(boot, m.ToWorker)
        self.name = boot.name
        self.stage_size = 1  # for a process of a stage, how many processes the stage has
        self.generation: int | None = None  # of the group that this worker is in; None for a newcomer
        self.on_abort: Callable[[], None] = lambda: None  # called in the link's thread when `aborted` may be true
        self.on_save: Callable[[], None] = lambda: None  # called in the link's thread when a `Save` has arrived
        self.interrupted = self._exiting = False  # The controller has told the training function to unwind.
        self.stopping = False  # The last abort was because the run is stopping.
        self.looping = False  # The function is iterating its `ElasticLoop`.
        self.loop_ended = False  # Another worker has broken out of the loop.
        self._changed = threading.Condition()
        self._inbox: deque[m.Message] = deque()
        self._replies: dict[int, bytes] = {}
        self._requests = itertools.count()
        self._aborted_through = self._differed_in = 0
        self.send(m.Hello())
        self.listen(self._on_message, m.Beat)
        catch_sigterm(lambda *_: self.send_from_signal_handler(m.Notice()))

    @property
    def aborted(self) -> bool:
        """Whether the present generation is over."""
        ended = self.loop_ended and self.looping  # a worker that has left the loop may still use the group
        return self.interrupted or ended or 0 < (self.generation or 0) <= self._aborted_through

    @property
    def has_differed(self) -> bool:
        """Whether it is over because the replicas differ."""
        return self._differed_in == self.generation

    def check_interrupted(self) -> None:
        if self.interrupted:
            raise Interrupted

    def next_call(self) -> m.Enter | m.Save | None:
        """Between calls of the function: wait for what comes next. None means exit."""
        with self._changed:
            while not self._exiting:
                while self._inbox:
                    if isinstance(message := self._inbox.popleft(), m.Enter | m.Save):
                        return message
                self._changed.wait()
        return None

    def has(self, kind: type[m.Message]) -> bool:
        """Whether such a message is waiting."""
        with self._changed:
            return any(isinstance(message, kind) for message in self._inbox)

    def take(self, *kinds: type[_Found]) -> _Found | None:
        """Such a message, if one is waiting."""
        with self._changed:
            for message in self._inbox:
                if isinstance(message, kinds):
                    self._inbox.remove(message)
                    return message
        return None

    def expect(self, *kinds: type[_Found], unless: Callable[[], bool] = lambda: False) -> _Found | None:
        """Wait for a message, or return None once `unless` is true."""
        with self._changed:
            while not self.interrupted:
                # A commit that was sent before an abort stands, since others have applied it.
                if (message := self.take(*kinds)) is not None:
                    return message
                if unless():
                    return None
                self._changed.wait()
        raise Interrupted

    def ask_store(
        self, generation: int, operation: Literal["set", "get", "add", "check"], key: str, value: bytes = b""
    ) -> bytes:
        """Call the controller's key-value store, through which the workers of a generation find each other."""
        request = next(self._requests)
        self.send(m.StoreRequest(generation, request, operation, key, value))
        if operation == "set":
            return b""
        with self._changed:
            self._changed.wait_for(lambda: request in self._replies or self.aborted or self.generation != generation)
            if request not in self._replies:
                raise GroupBroken("the group was given up while it was connecting")
            return self._replies.pop(request)

    def _on_message(self, message: m.ToWorker) -> None:
        fault_point("receiving", message)
        if isinstance(message, m.Probe):
            self.send(m.Alive(message.number))
            return
        with self._changed:
            match message:
                case m.Job():
                    self.job = message
                case m.Abort(generation, stopping, differs):
                    self._aborted_through, self.stopping = generation, stopping
                    self._differed_in = generation if differs else self._differed_in
                case m.Headcount(count):
                    self.stage_size = count
                case m.Interrupt():
                    self.interrupted = True
                case m.Exit():
                    self.interrupted = self._exiting = True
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
        elif isinstance(message, m.Save):
            self.on_save()
