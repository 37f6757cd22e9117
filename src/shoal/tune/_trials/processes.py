"""Starts and stops trials' processes, and decides what the end of one means for its trial."""

import dataclasses
import math
from collections.abc import Callable, Mapping

from shoal._base import with_stack
from shoal._runs import ErrorStatus
from shoal._supervision import (
    Failure,
    FailureBudget,
    LoneWatchdog,
    NodeHealth,
    Process,
    ProcessorWatch,
    Pulse,
    Supervisor,
    as_sentence,
    bad_node_fields,
    failure_of,
    next_number,
)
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
    saved_at: float  # What it has done since then is lost if it fails.
    watchdog: LoneWatchdog | None = None  # from its first message
    processor: ProcessorWatch | None = None  # while it sends no heartbeats
    is_unseen: bool = False  # It sends no heartbeats, and nothing else shows whether it computes.
    has_reported: bool = False
    leaving: bool = False  # Its node has notice, or the scheduler pauses it.
    evicted_for: Failure | None = None
    ended: m.Ended | None = None  # what it said when its function ended
    exited: bool = False


class TrialProcesses:
    def __init__(
        self, supervisor: Supervisor[m.ToSweep], broker: Broker, preload: tuple[str, ...], warn: Callable[..., None]
    ) -> None:
        self._supervisor, self._broker, self._warn = supervisor, broker, warn
        self._health = NodeHealth()
        self.preload = dict.fromkeys(preload)
        self.attempts: dict[str, Attempt] = {}
        """By the name of the process. One stays until that process and all its workers have gone."""

    def start(self, trial: Trial, slot: Slot) -> None:
        logs = trial.directory.logs
        log = logs / f"driver-{next_number(logs, 'driver')}.log"  # The process is the driver of the trial's trainers.
        name = f"{trial.record.id}/{log.stem}/{self._supervisor.now}"
        process = self._supervisor.start(name, slot, TRIAL_MODULE, tuple(self.preload), log, trial.record.id)
        self.attempts[name] = Attempt(trial, process, allocation := Allocation(name, slot, logs), process.started_at)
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
            self._supervisor.send(attempt.process.name, m.Stop(save=outcome not in ("pruned", "failed")))

    def heard(self, attempt: Attempt, message: m.ToSweep) -> None:
        now = self._supervisor.now
        if attempt.watchdog is None:
            attempt.watchdog = LoneWatchdog(attempt.process.watchdog, attempt.trial.limit, now)
        if attempt.is_unseen:
            attempt.watchdog.progressed(now)
        attempt.processor, attempt.is_unseen = None, False
        if isinstance(message, m.Beat):
            attempt.watchdog.beat(message.pulse, now)
        elif isinstance(message, m.Report):
            attempt.watchdog.progressed(now)
            attempt.watchdog.timer.steady = True
        if attempt.allocation.positions:  # What comes before and after a trainer may take as long as a start-up.
            attempt.watchdog.timer.steady = False

    def reported(self, attempt: Attempt, metrics: Mapping[str, object]) -> None:
        trial, now, attempt.has_reported = attempt.trial, self._supervisor.now, True
        for step in trial.position.reported(metrics):
            trial.interruptions.progress(now, step)
            if trial.budget.progress(now, step):
                trial.limit.got_further()
        self._health.worked(attempt.process.slot.node.id, attempt.process.started_at)

    def saved(self, attempt: Attempt) -> None:
        attempt.trial.position.checkpointed()
        attempt.saved_at = self._supervisor.now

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
        self._broker.avoid(self._health.barred(self._supervisor.now), self._health.last_resort())
        done = []
        for name, attempt in list(self.attempts.items()):
            if not attempt.exited:
                self._check_deadlines(attempt)
            elif not attempt.allocation.slots:
                done.append(self.attempts.pop(name).trial)
        return done

    def _check_deadlines(self, attempt: Attempt) -> None:
        now, watchdog, training = self._supervisor.now, attempt.process.watchdog, bool(attempt.allocation.requests)
        if training and watchdog.kill_at < math.inf:  # A trainer that is stopping has its own deadlines.
            watchdog.kill_at = now + _GRACE_S
        if attempt.evicted_for is None and (failure := self._freeze_or_hang(attempt)):
            attempt.evicted_for = failure
            self._supervisor.kill(attempt.process.name)
        if now >= watchdog.kill_at:
            watchdog.kill_at = now + _GRACE_S
            self._supervisor.kill(attempt.process.name)

    def _freeze_or_hang(self, attempt: Attempt) -> Failure | None:
        now, process, watchdog = self._supervisor.now, attempt.process, attempt.watchdog
        if (attempt.allocation.requests or watchdog is None) and now >= process.watchdog.frozen_at:
            return process.watchdog.frozen_failure()
        if watchdog is None:
            return None
        if text := watchdog.reminder(now, _REMINDER_S):
            self._warn("waiting", f"Trial {attempt.trial.record.id} {text}", stack=process.watchdog.stack)
        # Without a trainer, it may send no heartbeat because it is in a long call that holds the GIL.
        if now >= process.watchdog.frozen_at and attempt.trial.limit.counts(Pulse(working=True)):
            if self._supervisor.runtime.spans_machines:
                attempt.is_unseen = True
                return None
            attempt.processor = attempt.processor or ProcessorWatch(process.pid)
            if attempt.processor.has_computed(now):
                watchdog.progressed(now)
        return watchdog.hang(now)

    def _on_exit(self, attempt: Attempt, exited: Exited) -> None:
        trial, ended = attempt.trial, attempt.ended
        if ended is not None and ended.error is None and not ended.interrupted:
            trial.outcome = trial.outcome if trial.outcome in ("pruned", "failed") else "finished"
            trial.limit.got_further()
            self._health.worked(attempt.process.slot.node.id, attempt.process.started_at)
        elif ended is not None and ended.error is not None and trial.outcome in (None, "stopped"):
            self._charge(attempt, Failure("raised", f"raised {ended.error}", ended.error), trial.budget)
        elif trial.outcome is None and not attempt.leaving:
            if attempt.evicted_for is not None:
                self._charge(attempt, attempt.evicted_for, trial.budget)
            elif ended is None and (failure := failure_of(exited, "Lower max_concurrent_trials.")):
                self._charge(attempt, failure, trial.budget)
            else:
                self._charge(attempt, Failure("killed", "was stopped by SIGTERM"), trial.interruptions)

    def _charge(self, attempt: Attempt, failure: Failure, budget: FailureBudget) -> None:
        """The trial starts again, unless that spends the budget."""
        trial, process, now = attempt.trial, attempt.process, self._supervisor.now
        failure = dataclasses.replace(failure, text=f"Trial {trial.record.id} {failure.text}")
        fields = {"step": trial.position.reports, **process.fault_fields(failure, now - attempt.saved_at)}
        if (reason := None if self._is_its_node(attempt, failure) else budget.charge(failure, now)) is None:
            text = as_sentence(failure.text, "It will start again.")
            self._warn("trial_lost", text, trial_id=trial.record.id, **fields)
        # An exception is more likely the fault of the trial's config than of its node.
        if failure.raised is None and (
            verdict := self._health.failed(fields["node"], failure, now, process.started_at)
        ):
            self._warn("node_avoided", verdict, **bad_node_fields(fields["node"]))
        if reason is None:
            return
        text = failure.text if failure.raised else f"{reason} {failure.text}"
        trial.outcome, trial.fault = "failed", {"text": text, **fields}
        if (raised := failure.raised) is None:
            trial.error = ErrorStatus(with_stack(text, failure.stack), None, with_stack(failure.text, failure.stack))
        else:
            trial.error = ErrorStatus(f"{text}\n\n{raised.traceback}", raised.type, raised.message)

    def _is_its_node(self, attempt: Attempt, failure: Failure) -> bool:
        """Whether it never got going, on a bad node that it was given only because other trials fill the good ones."""
        if not attempt.trial.excuses_bad_nodes or attempt.has_reported or failure.raised is not None:
            return False
        bad = self._health.last_resort()
        in_use = {other.process.slot.node.id for other in self.attempts.values() if not other.exited}
        return attempt.process.slot.node.id in bad and bool(in_use - bad)
