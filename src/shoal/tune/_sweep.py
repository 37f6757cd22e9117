"""The sweep's event loop: it starts trials while there is room, and records what they report."""

import contextlib
import copy
import functools
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from shoal._runs import ITERATION, EventLog, WriteRetrier, last_value, never_reported
from shoal._supervision import KILL_WAIT_S, TICK_S, HangLimit, Pickler, Supervisor, pickled, takes_config, warm_modules
from shoal.cluster import Cluster, ShareableRuntime, Slot, default_cluster, usable_cpus
from shoal.errors import ClusterError, ConfigError
from shoal.train import RunConfig
from shoal.tune import _messages as m
from shoal.tune._config import Trainable, TuneConfig
from shoal.tune._directory import Plan, SweepDirectory, TrialRecord
from shoal.tune._results import ResultGrid, TrialResult, trial_result
from shoal.tune._same_sweep import ResumeCheck
from shoal.tune._search import Space, plain
from shoal.tune._sharing import Broker
from shoal.tune._trials import TRIAL_MODULE, Attempt, Trial, TrialProcesses

_REMINDER_S = 30.0
_WITHOUT_METRIC = 3  # trials may finish without reporting the metric, before a search that needs it fails


@dataclass
class SweepSpec:
    """Everything that describes a sweep. `Tuner` and `shoal tune` each make one, and give it to `fit_sweep`."""

    trainable: Trainable
    space: Space
    tuning: TuneConfig
    config: RunConfig
    cluster: Cluster | None = None
    may_change: Sequence[str] = ()
    resume_errored: bool = False
    is_restored: bool = False
    """Whether the space was read from the directory, so that there is nothing to compare."""
    edit_resume_check: Callable[[ResumeCheck], None] | None = None
    """Called once the directory is locked, for a new sweep too, and before the function is sent to any trial."""

    def pickled(self, value: object) -> bytes:
        """If a trial's function refers to the sweep's cluster, it gets the trial's share of that cluster instead."""
        cluster = self.cluster

        class TrialPickler(Pickler):
            def reducer_override(self, value: object) -> Any:
                return (default_cluster, ()) if value is cluster is not None else super().reducer_override(value)

        return pickled("trial's function", value, TrialPickler)


class Sweep:
    def __init__(self, spec: SweepSpec, plan: Plan, runtime: ShareableRuntime, directory: SweepDirectory) -> None:
        self._spec, self._plan, self._space, self._runtime, self._directory = spec, plan, spec.space, runtime, directory
        trainable, failures = spec.trainable, spec.config.failure_config
        self._function = spec.pickled((trainable.function, takes_config("trainable", trainable.function)))
        self._deadline = time.monotonic() + (plan.time_budget_s or math.inf)
        runtime.warm_up(preload := (TRIAL_MODULE, *trainable.preload, *warm_modules()))
        self._events = EventLog(directory.events, spec.config.callbacks or ())
        self._results: dict[int, TrialResult] = {}
        self._unfinished: deque[TrialRecord] = deque()  # An earlier `fit()` began them.
        self._restarts: deque[Trial] = deque()  # They are open, and wait for a process.
        needed = (plan.metric, plan.scheduler.time_attr if plan.scheduler else None)
        self._unreported = {name for name in needed if name and name != ITERATION}
        self._finished_without_metric = 0
        self._run_owners: dict[str, str] = {}  # the id of the trial that each trainer's run belongs to
        self._cpus = max(usable_cpus(), 2)
        self._stop_requests, self._stopping = 0, False
        retrier = WriteRetrier(lambda text: self._warn("checkpoint_failed", f"Cannot publish a checkpoint: {text}"))
        self._retrying = functools.partial(retrier.run, unless=lambda: self._stop_requests > 1)
        self._error: Exception | None = None
        self._shown_at = self._unblocked_at = 0.0
        self._limit = HangLimit(failures.step_timeout_s)
        self._supervisor: Supervisor[m.ToSweep] = Supervisor(runtime, m.ToSweep, failures, echo=plan.echo_logs)
        self._broker = Broker(runtime, trainable, self._supervisor)
        self._processes = TrialProcesses(self._supervisor, self._broker, preload, self._warn)
        self._attempts = self._processes.attempts

    def request_stop(self) -> None:
        """Save and end; at the second call, just end. Safe in any thread, and in a signal handler."""
        self._stop_requests += 1
        self._supervisor.wake()

    def run(self) -> ResultGrid:
        try:
            self._events.tell(lambda callback: callback.on_start(str(self._directory.path)))
            self._read_earlier_trials()
            self._loop()
        finally:
            grid = self._shut_down()
        if (error := self._error or self._events.callback_error) is not None:
            raise error
        return grid

    def _read_earlier_trials(self) -> None:
        records = self._directory.read_trials(self._space)
        self._study = None  # Random search needs none.
        if self._plan.search_alg or self._plan.scheduler:
            from shoal.tune._search import Study  # Importing Optuna takes a second.

            self._study = Study(self._space, self._spec.tuning, len(records))
        for record in records:
            result = self._results[record.number] = trial_result(self._directory, record, self._space)
            if self._study:
                self._study.recall(record.number, record.draws, result.history)
            self._note_metrics(result.history)
            self._run_owners |= dict.fromkeys(record.runs, record.id)
            if record.state in ("running", "stopped") or (record.state == "failed" and self._spec.resume_errored):
                self._unfinished.append(record)
            elif self._study:
                self._study.ended(record.number, record.state, result.history)
        total = self._space.grid_size * self._plan.num_samples if self._plan.num_samples > 0 else None
        known = set(self._results)
        self._numbers = (number for number in itertools.count() if number not in known)
        self._not_begun = math.inf if total is None else total - sum(number < total for number in known)
        text = f"The sweep is in {self._directory.path}."
        if records:
            text += f" It is resumed, with {len(records) - len(self._unfinished)} trials already done."
        self._events.log("sweep_started", text, trials=total)

    def _loop(self) -> None:
        wait = 0.0
        while self._attempts or (self._pending and not self._stopping):
            messages = self._supervisor.receive(wait)
            self._broker.admission.now = self._supervisor.now
            for name, message in messages:
                if (attempt := self._attempts.get(name)) and not (attempt.exited or attempt.evicted_for):
                    self._on_message(attempt, message)
            for trial in self._processes.advance():
                self._restarts.append(trial) if trial.outcome is None else self._close(trial)
            self._check_stop()
            self._broker.startable = self._startable()
            self._broker.advance()
            if (slot := self._broker.reserve_trial()) is not None:
                self._start(slot)
            self._show_progress()
            wait = TICK_S if slot is None else 0.0

    @property
    def _pending(self) -> float:
        return len(self._restarts) + len(self._unfinished) + self._not_begun

    def _startable(self) -> int:
        room = 1 << 20
        if (limit := self._plan.max_concurrent_trials) is not None:
            room = limit - len(self._attempts)
        elif not self._broker.admission.next_trial.shape:  # They reserve nothing, and could swamp this machine.
            room = self._cpus - self._broker.without_trainer
        return 0 if self._stopping else int(min(self._pending, room))

    def _start(self, slot: Slot) -> None:
        try:
            if not self._restarts:
                self._restarts.append(self._open_next())
            self._processes.start(self._restarts[0], slot)
        except BaseException:
            self._runtime.stop(slot)
            raise
        self._restarts.popleft()
        self._broker.startable -= 1

    def _open_next(self) -> Trial:
        if self._unfinished:
            record = self._unfinished.popleft()
        else:
            number, self._not_begun = next(self._numbers), self._not_begun - 1
            draws = self._study.propose(number) if self._study else self._space.draw(self._plan.seed, number)
            record = TrialRecord(number=number, id=f"{self._plan.id}_{number:05d}", draws=draws)
        trial = Trial(record, self._directory, self._spec.config, self._runtime, self._limit.sibling(), self._warn)
        config = {name: plain(value) for name, value in self._space.searched(record.draws).items()}
        self._events.log("trial_started", f"Trial {record.id} has started.", trial_id=record.id, config=config)
        return trial

    def _close(self, trial: Trial) -> None:
        trial.close()
        record, rows = trial.record, trial.history.rows
        result = self._results[record.number] = trial_result(self._directory, record, self._space, rows)
        if self._study and trial.outcome not in (None, "stopped"):
            self._study.ended(record.number, trial.outcome, rows)
        ending = trial.fault or {"text": f"Trial {record.id}: {record.state}."}
        self._events.log(f"trial_{record.state}", warning=trial.error is not None, trial_id=record.id, **ending)
        self._events.tell(lambda callback: callback.on_end(result))
        if record.state == "finished" and (name := min(self._unreported, default=None)):
            self._finished_without_metric += 1
            if self._finished_without_metric == 1:
                self._warn("metric_missing", never_reported(name, rows))
            elif self._finished_without_metric == _WITHOUT_METRIC and self._study:
                self._error = ConfigError(never_reported(name, rows))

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
                self._on_report(attempt, message)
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
            case m.Call("warn", [event, text]):
                self._warn(event, text, trial_id=trial.record.id)
            case m.Call():
                return self._broker.serve(attempt.allocation, message)
        return None

    def _job(self, trial: Trial, slot: Slot) -> m.Job:
        (checkpoint, reports), cpus = trial.rewind(), slot.resources.get("CPU")
        return m.Job(
            function=self._function,
            config=self._spec.pickled(self._space.config(trial.record.draws)),
            trial_id=trial.record.id,
            sweep_name=self._directory.path.name,
            folder=str(trial.directory.path),
            file_server=None if trial.files is None else trial.files.file_server,
            checkpoint=checkpoint,
            reports=reports,
            forwarded=trial.record.runs if checkpoint else {},
            may_be_pruned=self._plan.scheduler is not None,
            threads=max(int(cpus), 1) if cpus else self._runtime.threads(slot),
            host=slot.host,
            encrypts_bulk=self._runtime.encrypts_bulk,
        )

    def _on_report(self, attempt: Attempt, report: m.Report) -> None:
        if (trial := attempt.trial).outcome in ("pruned", "finished"):  # An earlier report was its last.
            return
        checkpoint, rows, record = trial.add(report, self._retrying), trial.history.rows, trial.record
        if not report.is_repeat:
            self._processes.reported(attempt, report.metrics)
        if checkpoint is not None:
            self._processes.saved(attempt)
        self._broker.admission.trial_reported(attempt.process.name)
        self._note_metrics(rows[-1:])
        tagged = report.metrics | {"trial_id": record.id}
        self._events.tell(lambda callback: callback.on_report(copy.deepcopy(tagged), checkpoint))
        if self._study and (outcome := self._study.early_end(record.number, report.metrics, len(rows))):
            trial.end_early(outcome)
            self._processes.stop(attempt, outcome)
        elif attempt.leaving and checkpoint is not None:
            self._processes.stop(attempt, None)

    def _note_metrics(self, rows: list[dict[str, Any]]) -> None:
        self._unreported = {name for name in self._unreported if last_value(rows, name) is None}

    def _check_stop(self) -> None:
        spent = time.monotonic() >= self._deadline
        if not self._stopping and (spent or self._stop_requests or self._error or self._events.callback_error):
            self._stopping = True
            text = "The time budget is spent." if spent else "A second signal stops at once."
            self._events.log("stopping", f"Saving and stopping the trials. {text}", bool(self._stop_requests))
            for attempt in self._attempts.values():
                self._processes.stop(attempt, "stopped")
        if self._stop_requests > 1:
            for name in self._attempts:
                self._supervisor.kill(name)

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
                self._restarts.extend(self._processes.advance())
        for trial in (*self._restarts, *(attempt.trial for attempt in self._attempts.values())):
            self._close(trial)
        results = [result for _, result in sorted(self._results.items())]
        grid = ResultGrid(results, str(self._directory.path), self._plan.metric, self._plan.mode)
        try:
            grid.to_csv(self._directory.table)
        except OSError as error:
            self._warn("storage_failed", f"Cannot write {self._directory.table}: {error.strerror}.")
        except ConfigError as error:  # The user has saved a table of their own there.
            self._warn("storage_failed", str(error))
        self._events.log("sweep_ended", f"The sweep has ended, with {len(grid)} trials.")
        self._events.flush()
        return grid
