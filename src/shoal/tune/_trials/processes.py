"""Starts, hears and stops trials' processes, and decides what the end of one means for its trial."""

import dataclasses
import functools
import math
import queue
from collections.abc import Callable

import msgspec

from shoal._runs import ErrorStatus
from shoal._supervision import Boot, Failure, FailureBudget, Log, failure_of, next_number, silence
from shoal.cluster import Draining, Exited, ProcessEvent, ProcessSpec, Runtime, Slot, Started
from shoal.train import RunConfig
from shoal.tune import _messages as m
from shoal.tune._search import Outcome
from shoal.tune._sharing import Broker, Tenant
from shoal.tune._trials.trial import Attempt, Trial
from shoal.wire import Listener

ENTRY_MODULE = "shoal.tune._trials.main"
_GRACE_S = 10.0  # to unwind the function, once its trainers have ended
_REMINDER_S = 300.0
_MEMORY_ADVICE = "Lower max_concurrent_trials."


class Drivers:
    def __init__(
        self,
        runtime: Runtime,
        broker: Broker,
        listener: Listener[m.ToSweep],
        config: RunConfig,
        preload: tuple[str, ...],
        warn: Callable[..., None],
    ) -> None:
        self.now = 0.0
        self.preload = dict.fromkeys(preload)
        self.trials: dict[str, Trial] = {}
        """Those that have a process, or whose last one's workers have yet to go, by that process's name."""
        self._runtime, self._broker, self._listener = runtime, broker, listener
        self._failures, self._echo, self._warn = config.failure_config, config.echo_logs, warn
        self._events: queue.SimpleQueue[tuple[str, ProcessEvent]] = queue.SimpleQueue()

    def start(self, trial: Trial, slot: Slot) -> None:
        logs, failures = trial.directory.logs, self._failures
        log = logs / f"driver-{next_number(logs, 'driver')}.log"
        name = f"{trial.record.id}/{log.stem}/{self.now}"
        beat_s = min(failures.health_check_interval_s, failures.heartbeat_timeout_s / 4)
        boot = msgspec.msgpack.encode(Boot(self._listener.address, name, beat_s))
        spec = ProcessSpec(f"{ENTRY_MODULE}:main", boot, log, tuple(self.preload))
        self._runtime.start(slot, spec, functools.partial(self._notify, name))
        trial.attempt = Attempt(Tenant(name, slot, logs), Log(log, trial.record.id, echo=self._echo))
        self.trials[name] = trial
        self._broker.admit(trial.attempt.tenant)

    def stop(self, trial: Trial, outcome: Outcome | None) -> None:
        """With no `outcome`, the trial is to go on in another process."""
        trial.outcome = trial.outcome or outcome
        if (attempt := trial.attempt) is None or attempt.exited or attempt.kill_at < math.inf:
            return
        attempt.kill_at = self.now + _GRACE_S
        if attempt.heard_at is None:
            self.kill(trial)
        else:
            self._listener.send(attempt.tenant.name, m.Stop(save=outcome != "pruned"))

    def kill(self, trial: Trial) -> None:
        if trial.attempt is not None and not trial.attempt.exited:
            self._runtime.stop(trial.attempt.tenant.driver)

    def advance(self) -> list[Trial]:
        """Returns the trials that now have no process, and hold nothing."""
        while not self._events.empty():
            name, event = self._events.get()
            self._on_event(self.trials[name], event)
        self._broker.pass_on_events()
        done = []
        for name, trial in list(self.trials.items()):
            assert trial.attempt is not None
            if not trial.attempt.exited:
                self._check(trial, trial.attempt)
            elif not trial.attempt.tenant.slots:
                done.append(self.trials.pop(name))
                trial.attempt = None
        return done

    def echo(self) -> None:
        for trial in self.trials.values():
            if trial.attempt is not None:
                trial.attempt.log.echo()

    def _check(self, trial: Trial, attempt: Attempt) -> None:
        training = bool(attempt.tenant.requests)
        silent_s = 0 if attempt.heard_at is None else self.now - attempt.heard_at
        if training and attempt.kill_at < math.inf:  # a trainer keeps its own time
            attempt.kill_at = self.now + _GRACE_S
        if training and silent_s >= self._failures.heartbeat_timeout_s and not attempt.frozen:
            attempt.frozen = True
            self.kill(trial)
        elif silent_s >= _REMINDER_S:  # it may only be in a long call that holds the GIL, and it holds up nobody
            attempt.heard_at = self.now
            self._warn("waiting", f"Trial {trial.record.id} has been silent for {_REMINDER_S:g} s. Waiting for it.")
        if self.now >= attempt.kill_at:
            attempt.kill_at = self.now + _GRACE_S
            self.kill(trial)

    def _notify(self, name: str, event: ProcessEvent) -> None:
        self._events.put((name, event))
        self._listener.wake()

    def _on_event(self, trial: Trial, event: ProcessEvent) -> None:
        attempt = trial.attempt
        assert attempt is not None
        match event:
            case Started():
                pass
            case Draining():
                attempt.leaving = True
                if attempt.tenant.requests or attempt.heard_at is None:  # or else at its next checkpoint
                    self.stop(trial, None)
            case Exited():
                attempt.exited = True
                self._broker.evict(attempt.tenant)
                self._conclude(trial, attempt, attempt.log.ended(event))

    def _conclude(self, trial: Trial, attempt: Attempt, exited: Exited) -> None:
        ended = attempt.ended
        if ended is not None and ended.error is None and not ended.interrupted:
            trial.outcome = "pruned" if trial.outcome == "pruned" else "finished"
        elif ended is not None and ended.error is not None and trial.outcome in (None, "stopped"):
            self._fail(
                trial, Failure("raised", f"raised {ended.error.type}: {ended.error.message}", ended.error), trial.budget
            )
        elif trial.outcome is None and not attempt.leaving:
            failure = failure_of(exited, _MEMORY_ADVICE) if ended is None else None
            if attempt.frozen:
                failure = silence(self._failures.heartbeat_timeout_s)
            if failure is None:
                self._fail(trial, Failure("killed", "was stopped by SIGTERM"), trial.interruptions)
            else:
                self._fail(trial, failure, trial.budget)

    def _fail(self, trial: Trial, failure: Failure, budget: FailureBudget) -> None:
        failure = dataclasses.replace(failure, text=f"Trial {trial.record.id} {failure.text}")
        if (reason := budget.charge(failure, self.now)) is None:
            self._warn("trial_lost", f"{failure.text.rstrip('.')}. It will start again.", trial_id=trial.record.id)
            return
        trial.outcome = "failed"
        if (raised := failure.raised) is None:
            trial.error = ErrorStatus(f"{reason} {failure.text}", None, failure.text)
        else:
            trial.error = ErrorStatus(f"{failure.text}\n\n{raised.traceback}", raised.type, raised.message)
