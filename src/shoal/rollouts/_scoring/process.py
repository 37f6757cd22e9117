"""Calls rewards in a child process, so that a reward that hangs or crashes costs only that process."""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil

from shoal._base import kill_tree, this_process
from shoal.errors import ConfigError
from shoal.rollouts._episodes import Score
from shoal.rollouts._scoring.calls import Call, CallFailed, RewardContext, RewardValue, load_rewards
from shoal.rollouts._scoring.specs import RewardSpec

_POLL_S = 0.5
_REMINDER_S = 60.0


class _TimedOut(CallFailed):
    """The call outlasted the timeout."""


class RewardProcess:
    def __init__(
        self, specs: Sequence[RewardSpec], context: RewardContext, timeout: float, warn: Callable[[str], None]
    ) -> None:
        self._specs, self._context, self._timeout, self._warn = specs, context, timeout, warn
        self._start()

    def score(self, call: Call) -> list[Score]:
        """Calls each reward in turn."""
        scores = [Score(reply.text, []) for reply in call.replies]
        for reward, spec in enumerate(self._specs):
            for score, result in zip(scores, self._call_with_retries(reward, call), strict=True):
                score.parts.append(result.value)
                score.logged |= result.logged
                score.extra |= result.extra
                if result.error is not None:
                    score.failed.append(reward)
                    score.error = score.error or f"{spec.name} {result.error}"
        return scores

    def _call_with_retries(self, reward: int, call: Call, attempts: int = 2) -> list[RewardValue]:
        """Repeats a call that fails, unless it timed out. Then it tries each reply alone, to find those at fault."""
        for _ in range(attempts):
            try:
                return self._call(reward, call)
            except CallFailed as error:
                why = str(error)
                if isinstance(error, _TimedOut):
                    break
        if len(call.replies) == 1:
            return [RewardValue(error=why)]
        return [self._call_with_retries(reward, replace(call, replies=[one]), attempts=1)[0] for one in call.replies]

    def close(self) -> None:
        if self._child.is_alive():
            kill_tree(psutil.Process(self._child.pid))
        self._child.join()
        self._pipe.close()

    def _call(self, reward: int, call: Call) -> list[RewardValue]:
        this_process.mark_progress()
        with contextlib.suppress(OSError):  # If the child has died, `_receive` finds that out.
            self._pipe.send((reward, call))
        try:
            answer = self._receive(self._timeout, this_process.mark_progress)  # The timeout is the call's only limit.
        except (TimeoutError, EOFError) as error:
            self.close()
            answer = CallFailed(f"ended its process ({self._exit_reason()})")
            if isinstance(error, TimeoutError):
                answer = _TimedOut(f"took over --reward-timeout {self._timeout:g}")
            self._start()
        if isinstance(answer, Exception):
            raise answer
        return list(answer)

    def _start(self) -> None:
        fork = multiprocessing.get_context("fork")
        self._pipe, theirs = fork.Pipe()
        self._child = fork.Process(target=_serve, args=(theirs, self._specs, self._context))
        self._child.start()
        theirs.close()
        files = ", ".join(dict.fromkeys(spec.file or spec.name for spec in self._specs if not spec.is_built_in))
        while True:
            try:
                refusal = self._receive(_REMINDER_S)
                break
            except TimeoutError:
                self._warn(f"Waiting for {files} to be imported.")
            except EOFError:
                self.close()
                if self._child.exitcode == -signal.SIGKILL:  # The reward is not at fault, so count a lost process.
                    os.kill(os.getpid(), signal.SIGKILL)
                raise ConfigError(f"Importing {files} ended the process ({self._exit_reason()}).") from None
        if refusal is not None:
            raise refusal

    def _receive(self, timeout: float, on_wait: Callable[[], None] = lambda: None) -> Any:
        # It polls, since a process that the reward has forked may keep the pipe open after the child has died.
        while not wait([self._pipe], min(timeout, _POLL_S)):
            on_wait()
            if not self._child.is_alive() and not self._pipe.poll():
                raise EOFError
            if (timeout := timeout - _POLL_S) <= 0:
                raise TimeoutError
        try:
            return self._pipe.recv()
        except OSError:
            raise EOFError from None

    def _exit_reason(self) -> str:
        code = self._child.exitcode or 0
        return f"status {code}" if code >= 0 else signal.strsignal(-code) or f"signal {-code}"


def _serve(pipe: Connection, specs: Sequence[RewardSpec], context: RewardContext) -> None:
    try:
        rewards = load_rewards(specs, context)
    except ConfigError as error:
        pipe.send(error)
        return
    pipe.send(None)
    while True:
        reward, call = pipe.recv()
        try:
            pipe.send(rewards[reward](call))
        except (CallFailed, ConfigError) as error:
            pipe.send(error)
