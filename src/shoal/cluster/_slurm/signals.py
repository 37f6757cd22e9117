"""Slurm's signals to a job: SIGTERM, and the warning SIGUSR1 that `--signal=USR1@SECONDS` asks for."""

import contextlib
import logging
import signal
import threading
from types import FrameType
from typing import Any

from shoal.cluster._slurm.job import Job, ask, describe, field_of
from shoal.errors import ClusterError

_log = logging.getLogger("shoal")


class JobSignals:
    """Until `close`, both signals unwind the main thread, so that its run saves. A user's own handlers still run.

    Only the main thread can handle signals, so in any other this does nothing.
    """

    def __init__(self, job: Job) -> None:
        self.has_progressed = False
        """Whether the job has saved any work, or lent its nodes. If not, requeuing it might never end."""
        self.would_start_afresh = False
        """Whether it has a run that a requeued job would not find."""
        self._job, self._before = job, dict[int, Any]()
        self._is_warned = self._steps_got_sigterm = self._is_unwinding = False
        if threading.current_thread() is threading.main_thread():
            if signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL:
                self._before[signal.SIGUSR1] = signal.signal(signal.SIGUSR1, self._on_warning)
            if signal.getsignal(signal.SIGTERM) not in (None, signal.SIG_IGN):
                self._before[signal.SIGTERM] = signal.signal(signal.SIGTERM, self._on_sigterm)

    def pass_on(self, number: signal.Signals) -> None:
        """For a signal that Slurm has sent to the job's steps, as it does without `B:`, or for a grace time."""
        self._steps_got_sigterm |= number == signal.SIGTERM
        if number in self._before:
            signal.pthread_kill(threading.main_thread().ident or 0, number)

    def close(self) -> None:
        """Requeue the job if it was warned, or is ending ahead of its preemption."""
        self._is_unwinding = True  # Slurm answers a requeue with SIGTERM.
        try:
            if self._is_warned or self._steps_got_sigterm:
                self._requeue()
        except ClusterError as error:
            advice = "Submit it again, and next time give it --requeue."
            _log.warning("Job %s is not requeued. Slurm said: %s. %s", self._job.name, str(error).rstrip("."), advice)
        while self._before:
            with contextlib.suppress(ValueError):  # in another thread
                signal.signal(*self._before.popitem())

    def _requeue(self) -> None:
        described = describe(name := self._job.name)
        state, reason, preempted_at = (field_of(described, one) for one in ("JobState", "Reason", "PreemptTime"))
        if state != "RUNNING" and reason != "TimeLimit":  # It has been cancelled, or Slurm has requeued it.
            return
        if preempted_at.isdigit():  # Slurm would take a job that ends within its grace time for a failed one.
            _log.warning("Job %s is being preempted, so it goes back into the queue.", name)
        elif not self._is_warned:
            return
        elif self.would_start_afresh:
            _log.warning("Job %s is not requeued. Its run has no name, and would start afresh.", name)
            return
        elif not self.has_progressed:
            advice = "Give it more --time, or save more often."
            _log.warning("Job %s is not requeued. It saved nothing, and so might never finish. %s", name, advice)
            return
        else:
            _log.warning("The time of job %s is nearly up, so it goes back into the queue.", name)
        ask("scontrol", "requeue", name)

    def _on_warning(self, *_: object) -> None:
        self._is_warned = True
        signal.raise_signal(signal.SIGTERM)

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        """Slurm may send several. A later one must not interrupt what the first has begun."""
        if not self._is_unwinding:
            self._is_unwinding = True
            if not callable(before := self._before[signal.SIGTERM]):
                raise SystemExit(128 + number)
            before(number, frame)
            self._is_unwinding = False
