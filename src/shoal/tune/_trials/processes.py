"""Starts and stops trials' processes, and decides what the end of one means for its trial."""

import dataclasses
import math
from collections.abc import Callable

from shoal._runs import ErrorStatus
from shoal._supervision import Failure, FailureBudget, Process, Supervisor, failure_of, next_number
from shoal.cluster import Draining, Exited, Slot
from shoal.tune import _messages as m
from shoal.tune._config import Outcome
from shoal.tune._sharing import Allocation, Broker
from shoal.tune._trials.trial import Trial

TRIAL_MODULE = "shoal.tune._trials.main"
_GRACE_S = 10.0  # to unwind the function, once its trainers have ended
_REMINDER_S = 300.0


@dataclasses.dataclass
class Attempt:
    """One start of a trial's process."""

    trial: Trial
    process: Process
    allocation: Allocation
    leaving: bool = False  # Its node has notice.
    frozen: bool = False
    ended: m.Ended | None = None  # what it said when its function ended
    exited: bool = False
    reminded_at: float = 0.0  # when the user was last told of its silence


class TrialProcesses:
    def __init__(
        self, supervisor: Supervisor[m.ToSweep], broker: Broker, preload: tuple[str, ...], warn: Callable[..., None]
    ) -> None:
        self._supervisor, self._broker, self._warn = supervisor, broker, warn
        self.preload = dict.fromkeys(preload)
        self.attempts: dict[str, Attempt] = {}
        """By the name of the process. One stays until that process and all its workers have gone."""

    def start(self, trial: Trial, slot: Slot) -> None:
        logs = trial.directory.logs
        log = logs / f"driver-{next_number(logs, 'driver')}.log"  # The process is the driver of the trial's trainers.
        name = f"{trial.record.id}/{log.stem}/{self._supervisor.now}"
        process = self._supervisor.start(name, slot, TRIAL_MODULE, tuple(self.preload), log, trial.record.id)
        self.attempts[name] = Attempt(trial, process, allocation := Allocation(name, slot, logs))
        self._broker.admit(allocation)

    def stop(self, attempt: Attempt, outcome: Outcome | None) -> None:
        """With no `outcome`, the trial is to go on in another process."""
        attempt.trial.outcome = attempt.trial.outcome or outcome
        if attempt.exited or (watchdog := attempt.process.watchdog).kill_at < math.inf:
            return
        watchdog.kill_at = self._supervisor.now + _GRACE_S
        if watchdog.heard_at is None:
            self._supervisor.kill(attempt.process.name)
        else:
            self._supervisor.send(attempt.process.name, m.Stop(save=outcome != "pruned"))

    def advance(self) -> list[Trial]:
        """Returns the trials that now have no process, and hold nothing of the cluster."""
        for process, event in self._supervisor.events():
            attempt = self.attempts[process.name]
            if isinstance(event, Draining):
                attempt.leaving = True
                if attempt.allocation.requests or process.watchdog.heard_at is None:  # or else at its next checkpoint
                    self.stop(attempt, None)
            elif isinstance(event, Exited):
                attempt.exited = True
                self._broker.release(attempt.allocation)
                self._on_exit(attempt, event)
        self._broker.pass_on_events()
        done = []
        for name, attempt in list(self.attempts.items()):
            if not attempt.exited:
                self._check_deadlines(attempt)
            elif not attempt.allocation.slots:
                done.append(self.attempts.pop(name).trial)
        return done

    def _check_deadlines(self, attempt: Attempt) -> None:
        """A silent trial is killed only if it has a trainer. Otherwise it may be in a long call that holds the GIL."""
        now, watchdog, training = self._supervisor.now, attempt.process.watchdog, bool(attempt.allocation.requests)
        if training and watchdog.kill_at < math.inf:  # A trainer that is stopping has its own deadlines.
            watchdog.kill_at = now + _GRACE_S
        if training and now >= watchdog.frozen_at and not attempt.frozen:
            attempt.frozen = True
            self._supervisor.kill(attempt.process.name)
        elif watchdog.heard_at is not None and now - max(watchdog.heard_at, attempt.reminded_at) >= _REMINDER_S:
            attempt.reminded_at, trial_id = now, attempt.trial.record.id
            self._warn("waiting", f"Trial {trial_id} has been silent for {_REMINDER_S:g} s. Waiting for it.")
        if now >= watchdog.kill_at:
            watchdog.kill_at = now + _GRACE_S
            self._supervisor.kill(attempt.process.name)

    def _on_exit(self, attempt: Attempt, exited: Exited) -> None:
        trial, ended = attempt.trial, attempt.ended
        if ended is not None and ended.error is None and not ended.interrupted:
            trial.outcome = "pruned" if trial.outcome == "pruned" else "finished"
        elif ended is not None and ended.error is not None and trial.outcome in (None, "stopped"):
            self._charge(trial, Failure("raised", f"raised {ended.error}", ended.error), trial.budget)
        elif trial.outcome is None and not attempt.leaving:
            if attempt.frozen:
                self._charge(trial, attempt.process.watchdog.frozen_failure(), trial.budget)
            elif ended is None and (failure := failure_of(exited, "Lower max_concurrent_trials.")):
                self._charge(trial, failure, trial.budget)
            else:
                self._charge(trial, Failure("killed", "was stopped by SIGTERM"), trial.interruptions)

    def _charge(self, trial: Trial, failure: Failure, budget: FailureBudget) -> None:
        """The trial starts again, unless that spends the budget."""
        failure = dataclasses.replace(failure, text=f"Trial {trial.record.id} {failure.text}")
        if (reason := budget.charge(failure, self._supervisor.now)) is None:
            self._warn("trial_lost", f"{failure.text.rstrip('.')}. It will start again.", trial_id=trial.record.id)
            return
        trial.outcome = "failed"
        if (raised := failure.raised) is None:
            trial.error = ErrorStatus(f"{reason} {failure.text}", None, failure.text)
        else:
            trial.error = ErrorStatus(f"{failure.text}\n\n{raised.traceback}", raised.type, raised.message)
