"""Environments with a `step`, and tools. Their arguments say how they misbehave."""

import asyncio
import os
import pathlib
import random
import signal
import time


class Echo:
    """Replies with the next of the row's `replies`, and rewards each turn by its variety."""

    def reset(self, replies=("Again.", "Once more."), observation=None):
        self._replies = list(replies)
        return observation

    def step(self, text):
        is_over = not self._replies
        return "" if is_over else self._replies.pop(0), len(set(text)) / 10, is_over


class Obeys:
    """Does what the model says."""

    async def reset(self, **row):
        return f"Draw {random.random()}."

    async def step(self, text):
        await asyncio.sleep(0)
        return obey(text), 1.0, text == "end"


def obey(order: str) -> str:
    """Does as it is told.

    Args:
        order: A word, and perhaps a file.
    """
    word, _, file = order.partition(" ")
    if word == "raise":
        raise ConnectionError("The service is down.")
    if word == "reject":
        raise ValueError("Not that.")
    if word == "hang":
        return str(9**9**9**9)  # It holds the interpreter's lock.
    if word == "crash" or (word == "die" and not os.path.exists(file)):  # noqa: PTH110
        pathlib.Path(file or os.devnull).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    if word == "touch":
        pathlib.Path(file).touch()
    while word == "await" and not os.path.exists(file):  # noqa: PTH110
        time.sleep(0.01)
    return "x" * 10**6 if word == "flood" else f"Did {word}."


class Gated(Echo):
    """It holds the episodes of a step, counted from 0, while that step's gate is shut."""

    def reset(self, step, gates):
        self._gate = pathlib.Path(gates, str(step))
        return super().reset(observation=str(random.randrange(3)))

    def step(self, text):
        while len(self._replies) == 1 and self._gate.exists():
            self._gate.with_suffix(f".{os.getpid()}.pid").touch()
            self._gate.with_suffix(".held").touch()
            time.sleep(0.05)
        return super().step(text)
