"""The sweep's event loop: it starts trials while there is room, answers their processes, and stops them."""

import contextlib
import functools
import math
import time
from typing import Any

from shoal._runs import EventLog, WriteRetrier
from shoal._supervision import KILL_WAIT_S, TICK_S, Supervisor, warm_modules
from shoal.cluster import ShareableRuntime, Slot, usable_cpus
from shoal.errors import ClusterError, ConfigError
from shoal.tune import _messages as m
from shoal.tune._callbacks import EventPrinter
from shoal.tune._config import FailureConfig
from shoal.tune._directory import Plan, SweepDirectory
from shoal.tune._reports import ReportHandler
from shoal.tune._results import ResultGrid
from shoal.tune._sharing import Broker
from shoal.tune._spec import SweepSpec
from shoal.tune._trial_set import TrialSet
from shoal.tune._trials import TRIAL_MODULE, Attempt, Trial, TrialProcesses

_REMINDER_S = 30.0


class Sweep:
    def __init__(self, spec: SweepSpec, plan: Plan, runtime: ShareableRuntime, directory: SweepDirectory) -> None:
        self._spec, self._plan, self._runtime, self._directory = spec, plan, runtime, directory
        trainable, failures = spec.trainable, spec.config.failure_config
        self._function = spec.pickled((trainable.function, trainable.takes_config))
        self._deadline = time.monotonic() + (plan.time_budget_s or math.inf)
        self._fails_fast = isinstance(failures, FailureConfig) and failures.fail_fast
        runtime.warm_up(preload := (TRIAL_MODULE, *trainable.preload, *warm_modules()))
        printers = [EventPrinter()] if spec.config.verbose else []
        self._events = EventLog(directory.events, [*(spec.config.callbacks or ()), *printers])
        self._trials = TrialSet(spec, plan, directory, runtime, self._events, self._warn)
        self._run_owners: dict[str, str] = {}  # the id of the trial that each trainer's run belongs to
        self._cpus = max(usable_cpus(), 2)
        self._stop_requests, self._stopping = 0, False
        self._shown_at = self._unblocked_at = 0.0
        self._supervisor: Supervisor[m.ToSweep] = Supervisor(runtime, m.ToSweep, failures, echo=plan.echo_logs)
        self._broker = Broker(runtime, trainable, self._supervisor)
        self._processes = TrialProcesses(self._supervisor, self._broker, preload, self._warn)
        self._attempts = self._processes.attempts
        retrier = WriteRetrier(lambda text: self._warn("checkpoint_failed", f"Cannot publish a checkpoint: {text}"))
        retrying = functools.partial(retrier.run, unless=lambda: self._stop_requests > 1)
        self._reports = ReportHandler(
            spec.space, self._trials, self._processes, self._supervisor, self._events, retrying
        )

    def request_stop(self) -> None:
        """Save and end; at the second call, just end. Safe in any thread, and in a signal handler."""
        self._stop_requests += 1
        self._supervisor.wake()

    def run(self) -> ResultGrid:
        try:
            self._events.tell(lambda callback: callback.on_start(str(self._directory.path)))
            self._trials.read_earlier()
            self._run_owners = {run: record.id for record in self._trials.records.values() for run in record.runs}
            self._loop()
        finally:
            grid = self._shut_down()
        if (error := self._trials.error or self._events.callback_error) is not None:
            raise error
        return grid

    def _loop(self) -> None:
        wait = 0.0
        while self._attempts or ((self._trials.pending or self._trials.held) and not self._stopping):
            messages = self._supervisor.receive(wait)
            self._broker.admission.now = self._supervisor.now
            for name, message in messages:
                if (attempt := self._attempts.get(name)) and not (attempt.exited or attempt.evicted_for):
                    self._on_message(attempt, message)
            for trial in self._processes.advance():
                self._trials.put_back(trial)
            self._check_stop()
            if not self._stopping:
                self._reports.compare_held()
            self._broker.startable = self._startable()
            self._broker.advance()
            if (slot := self._broker.reserve_trial()) is not None:
                self._start(slot)
            self._show_progress()
            wait = TICK_S if slot is None else 0.0

    def _startable(self) -> int:
        room = 1 << 20
        if (limit := self._plan.max_concurrent_trials) is not None:
            room = limit - len(self._attempts)
        elif not self._broker.admission.next_trial.shape:  # They reserve nothing, and could swamp this machine.
            room = self._cpus - self._broker.without_trainer
        return 0 if self._stopping else int(min(self._trials.pending, room))

    def _start(self, slot: Slot) -> None:
        try:
            self._processes.start(trial := self._trials.take_next(), slot)
        except BaseException:
            self._runtime.stop(slot)
            raise
        self._broker.startable -= 1
        info = self._trials.infos[trial.record.number]
        info.status = "RUNNING"
        self._trials.hooks.call("on_trial_start", trial=info)

    def _on_message(self, attempt: Attempt, message: m.ToSweep) -> None:
        try:
            answer, error = self._handle(attempt, message), None
        except ClusterError as refusal:
            answer, error = None, str(refusal)
        if message.asked:
            self._supervisor.send(attempt.process.name, m.Answer(answer, error, asked=message.asked))

    def _handle(self, attempt: Attempt, message: m.ToSweep) -> object:
        """Returns the answer, if the message is a question."""
        trial = attempt.trial
        self._processes.heard(attempt, message)
        match message:
            case m.Report():
                self._reports.handle(attempt, message)
                self._broker.admission.trial_reported(attempt.process.name)
                self._check_stop()  # before the answer, so that a report which stops the sweep is the trial's last
            case m.Ended():
                attempt.ended = message
                self._processes.preload |= dict.fromkeys(message.loaded)
            case m.Call("job"):
                return self._job(trial, attempt.process.slot)
            case m.Call("drop_reports", [serials]):  # A trainer will make them again.
                trial.drop_reports(set(serials))
            case m.Call("claim_run", [run]):  # A trainer is to keep its run there. Which trial owns that run?
                if self._run_owners.setdefault(run, trial.record.id) == trial.record.id:
                    trial.add_run(run)
                return self._run_owners[run]
            case m.Call("trainer_checkpoint", [path]):
                trial.record.checkpoint = path
            case m.Call("trainer_saved"):
                self._processes.saved(attempt)
            case m.Call("resumed"):
                trial.position.resumed()
                trial.must_resume = False
            case m.Call("warn", [event, text]):
                self._warn(event, text, trial_id=trial.record.id)
            case m.Call():
                return self._broker.serve(attempt.allocation, message)
        return None

    def _job(self, trial: Trial, slot: Slot) -> m.Job:
        (checkpoint, reports), cpus = trial.rewind(), slot.resources.get("CPU")
        info, endings = self._trials.infos[trial.record.number], self._trials.endings
        if checkpoint is not None:
            self._trials.hooks.call("on_trial_restore", trial=info)
        return m.Job(
            function=self._function,
            config=self._spec.pickled(info.config),
            trial_id=trial.record.id,
            sweep_name=self._directory.path.name,
            folder=str(trial.directory.path),
            file_server=None if trial.files is None else trial.files.file_server,
            checkpoint=checkpoint,
            reports=reports,
            forwarded=trial.record.runs if checkpoint else {},
            may_be_last=endings.watches,
            threads=max(int(cpus), 1) if cpus else self._runtime.threads(slot),
            host=slot.host,
            encrypts_bulk=self._runtime.encrypts_bulk,
            own_directory=self._plan.chdir_to_trial_dir,
            in_population=endings.population is not None,
        )

    def _check_stop(self) -> None:
        if not self._stopping and (reason := self._reason_to_stop()) is not None:
            self._stopping = True
            self._events.log("stopping", f"Saving and stopping the trials. {reason}", bool(self._stop_requests))
            for attempt in self._attempts.values():
                self._processes.stop(attempt, "stopped")
        if self._stop_requests > 1:
            for name in self._attempts:
                self._supervisor.kill(name)

    def _reason_to_stop(self) -> str | None:
        if time.monotonic() >= self._deadline:
            return "The time budget is spent."
        if self._stop_requests or self._trials.error or self._events.callback_error:
            return "A second signal stops at once."
        if self._fails_fast and self._trials.has_failure:
            return "A trial has failed, and fail_fast is set."
        return "The stop condition is met." if self._trials.endings.stops_all() else None

    def _show_progress(self) -> None:
        if (now := self._supervisor.now) - self._shown_at < TICK_S:
            return
        self._shown_at = now
        self._supervisor.echo()
        if (lack := self._broker.waiting_for()) is None:
            self._unblocked_at = now
        elif now - self._unblocked_at >= 1 + self._runtime.lag_s:
            self._unblocked_at = now + _REMINDER_S
            self._warn("waiting", f"Waiting for room. {lack}.")

    def _warn(self, event: str, text: str, **fields: Any) -> None:
        self._events.log(event, text, True, **fields)

    def _shut_down(self) -> ResultGrid:
        with self._supervisor.listener, contextlib.closing(self._broker):
            for name, attempt in self._attempts.items():  # There are some only after an error.
                attempt.trial.outcome = attempt.trial.outcome or "stopped"
                self._supervisor.kill(name)
            deadline = time.monotonic() + KILL_WAIT_S
            while self._attempts and time.monotonic() < deadline:
                self._supervisor.receive(TICK_S)
                self._processes.advance()
        grid = self._trials.close_all()
        try:
            grid.to_csv(self._directory.table)
        except OSError as error:
            self._warn("storage_failed", f"Cannot write {self._directory.table}: {error.strerror}.")
        except ConfigError as error:  # The user has saved a table of their own there.
            self._warn("storage_failed", str(error))
        self._events.log("sweep_ended", f"The sweep has ended, with {len(grid)} trials.")
        self._events.flush()
        return grid
