"""A trial's link to its sweep. A thread of its own beats, and passes on what arrives."""

import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import msgspec

from shoal._supervision import Boot
from shoal.errors import ClusterError
from shoal.tune import _messages as m
from shoal.wire import Connection


class Link:
    def __init__(self, boot: Boot) -> None:
        self.listeners: list[Callable[[m.Message], None]] = []
        """Called in the link's thread, with each message that is no answer."""
        self._connection: Connection[m.ToTrial] = Connection(boot.address, m.ToTrial, boot.name)
        self._numbers = itertools.count(1)
        self._answers: dict[int, Future[m.Answer]] = {}
        threading.Thread(target=self._listen, args=[boot.beat_interval_s], name="shoal-link", daemon=True).start()

    def send(self, message: m.Message) -> None:
        self._connection.send(message)

    def ask(self, question: m.Question, kind: Any = None) -> Any:
        """Wait for the answer, which is of that type. If the sweep has gone, this process is about to be killed."""
        question.asked = next(self._numbers)
        answer = self._answers[question.asked] = Future()
        self.send(question)
        if (error := answer.result().error) is not None:
            raise ClusterError(error)
        return msgspec.msgpack.decode(answer.result().value, type=kind)

    def _listen(self, interval: float) -> None:
        beat_at = time.monotonic() + interval
        while True:
            for message in self._connection.receive(beat_at - time.monotonic()):
                if isinstance(message, m.Answer):
                    self._answers.pop(message.asked).set_result(message)
                else:
                    for listener in self.listeners:
                        listener(message)
            if time.monotonic() >= beat_at:
                beat_at = time.monotonic() + interval
                self.send(m.Beat())
