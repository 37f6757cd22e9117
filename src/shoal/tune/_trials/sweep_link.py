"""A trial's link to its sweep, over which it can ask a question and wait for the answer."""

import itertools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import msgspec

from shoal._supervision import Boot, ChildLink
from shoal.errors import ClusterError
from shoal.tune import _messages as m


class SweepLink(ChildLink):
    def __init__(self, boot: Boot) -> None:
        super().__init__(boot, m.ToTrial)
        self.listeners: list[Callable[[m.Message], None]] = []
        """The link's thread calls them with each message that is not an answer."""
        self._numbers = itertools.count(1)
        self._answers: dict[int, Future[m.Answer]] = {}
        self.listen(self._on_message, m.Beat)

    def ask(self, question: m.Question, kind: Any = None) -> Any:
        """Wait for the answer, which is of that type. If the sweep has gone, this process is about to be killed."""
        question.asked = next(self._numbers)
        answer = self._answers[question.asked] = Future()
        self.send(question)
        if (error := answer.result().error) is not None:
            raise ClusterError(error)
        return msgspec.msgpack.decode(answer.result().value, type=kind)

    def _on_message(self, message: m.ToTrial) -> None:
        if isinstance(message, m.Answer):
            self._answers.pop(message.asked).set_result(message)
        else:
            for listener in self.listeners:
                listener(message)
