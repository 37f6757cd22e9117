"""The sweep's event loop: it starts trials while there is room, and records what they report."""

import contextlib
import copy
import functools
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from shoal._base import LoopClock
from shoal._runs import ITERATION, EventLog, Retrier, last_value, never_reported, patience_s
from shoal._supervision import takes_config
from shoal.cluster import Divisible, Slot, usable_cpus
from shoal.errors import ClusterError, ConfigError
from shoal.train import RunConfig
from shoal.tune import _messages as m
from shoal.tune._config import Trainable, TuneConfig
from shoal.tune._directory import SweepDirectory, TrialRecord
from shoal.tune._results import ResultGrid, TrialResult, trial_result
from shoal.tune._search import Space, plain, search_for
from shoal.tune._sharing import Broker
from shoal.tune._trials import ENTRY_MODULE, Attempt, Drivers, Trial
from shoal.wire import Listener

_TICK_S = 0.1
_REMINDER_S = 30.0
_REAP_S = 30.0
_BLIND_TRIALS = 3  # that may finish without the metric, before a search that needs it is given up


class Sweep:
    def __init__(
        self,
        sweep_id: str,
        trainable: Trainable,
        dumps: Callable[[object], bytes],
        space: Space,
        tuning: TuneConfig,
        config: RunConfig,
        runtime: Divisible,
        directory: SweepDirectory,
    ) -> None:
        self._function = dumps((trainable.function, takes_config("trainable", trainable.function)))
        self._id, self._dumps, self._space, self._tuning, self._config = sweep_id, dumps, space, tuning, config
        self._runtime, self._directory = runtime, directory
        self._deadline = time.monotonic() + (tuning._budget_s or math.inf)
        runtime.warm_up(preload := (ENTRY_MODULE, *trainable.preload))
        self._events = EventLog(directory.events, config.callbacks or ())
        self._results: dict[int, TrialResult] = {}
        self._unfinished: deque[TrialRecord] = deque()  # an earlier `fit()` began them
        self._restarts: deque[Trial] = deque()
        needed = (tuning.metric, tuning._halving.time_attr if tuning._halving else None)
        self._unseen = {name for name in needed if name and name != ITERATION}
        self._finished_blind = 0
        self._owners: dict[str, str] = {}  # of trainers' runs
        self._cpus = max(usable_cpus(), 2)
        self._stop_requests, self._stopping = 0, False
        retrier = Retrier(
            patience_s(), lambda text: self._warn("checkpoint_failed", f"Cannot publish a checkpoint: {text}")
        )
        self._retrying = functools.partial(retrier.run, unless=lambda: self._stop_requests > 1)
        self._error: Exception | None = None
        self._now = self._shown_at = self._unblocked_at = 0.0
        self._listener: Listener[m.ToSweep] = Listener(m.ToSweep, runtime.host)
        self._broker = Broker(runtime, trainable, self._listener.send, self._listener.wake)
        self._drivers = Drivers(runtime, self._broker, self._listener, config, preload, self._warn)

    def request_stop(self) -> None:
        """Save and end; at the second call, just end. Safe in any thread, and in a signal handler."""
        self._stop_requests += 1
        self._listener.wake()

    def run(self, *, resume_errored: bool) -> ResultGrid:
        try:
            self._events.tell(lambda callback: callback.on_start(str(self._directory.path)))
            self._recall(resume_errored)
            self._loop()
        finally:
            grid = self._shut_down()
        if (error := self._error or self._events.callback_error) is not None:
            raise error
        return grid

    def _recall(self, resume_errored: bool) -> None:
        records = self._directory.read_trials(self._space)
        self._search = search_for(self._space, self._tuning, len(records))
        for record in records:
            result = self._results[record.number] = trial_result(self._directory.folder_of(record), record, self._space)
            self._search.recall(record.number, record.draws, result.history)
            self._see(result.history)
            self._owners |= dict.fromkeys(record.runs, record.id)
            if record.state in ("running", "stopped") or (record.state == "failed" and resume_errored):
                self._unfinished.append(record)
            else:
                self._search.ended(record.number, record.state, result.history)
        total = self._space.grid_size * self._tuning.num_samples if self._tuning.num_samples > 0 else None
        known = set(self._results)
        self._numbers: Iterator[int] = (number for number in itertools.count() if number not in known)
        self._unbegun = math.inf if total is None else total - sum(number < total for number in known)
        text = f"The sweep is in {self._directory.path}."
        if records:
            text += f" It is resumed, with {len(records) - len(self._unfinished)} trials already done."
        self._events.log("sweep_started", text, trials=total)

    def _loop(self) -> None:
        clock, wait = LoopClock(), 0.0
        while self._drivers.trials or (self._pending and not self._stopping):
            messages = self._listener.receive(wait)
            self._now += clock.tick()
            self._drivers.now = self._broker.admission.now = self._now
            for peer, message in messages:
                self._on_message(peer, message)
            for trial in self._drivers.advance():
                self._restarts.append(trial) if trial.outcome is None else self._close(trial)
            self._check_stop()
            self._broker.startable = self._startable()
            self._broker.advance()
            if (slot := self._broker.reserve_driver()) is not None:
                self._start(slot)
            self._show()
            wait = _TICK_S if slot is None else 0.0

    @property
    def _pending(self) -> float:
        return len(self._restarts) + len(self._unfinished) + self._unbegun

    def _startable(self) -> int:
        room = 1 << 20
        if (limit := self._tuning.max_concurrent_trials) is not None:
            room = limit - len(self._drivers.trials)
        elif not self._broker.admission.next_driver.shape:  # nothing else keeps them from swamping this machine
            room = self._cpus - self._broker.computing
        return 0 if self._stopping else int(min(self._pending, room))

    def _start(self, slot: Slot) -> None:
        try:
            if not self._restarts:
                self._restarts.append(self._open(self._unfinished.popleft() if self._unfinished else self._propose()))
            self._drivers.start(self._restarts[0], slot)
        except BaseException:
            self._runtime.stop(slot)
            raise
        self._restarts.popleft()
        self._broker.startable -= 1

    def _propose(self) -> TrialRecord:
        number = next(self._numbers)
        self._unbegun -= 1
        return TrialRecord(number=number, id=f"{self._id}_{number:05d}", draws=self._search.propose(number))

    def _open(self, record: TrialRecord) -> Trial:
        trial = Trial(record, self._directory, self._config, self._runtime, self._warn)
        config = {name: plain(value) for name, value in self._space.searched(record.draws).items()}
        self._events.log("trial_started", f"Trial {record.id} has started.", trial_id=record.id, config=config)
        return trial

    def _close(self, trial: Trial) -> None:
        trial.close()
        record, rows = trial.record, trial.history.rows
        result = self._results[record.number] = trial_result(trial.directory.path, record, self._space, rows)
        if trial.outcome not in (None, "stopped"):
            self._search.ended(record.number, trial.outcome, rows)
        text = f"Trial {record.id}: {record.state}." if trial.error is None else trial.error.text.partition("\n\n")[0]
        self._events.log(f"trial_{record.state}", text, trial.error is not None, trial_id=record.id)
        self._events.tell(lambda callback: callback.on_end(result))
        if record.state == "finished" and (name := min(self._unseen, default=None)):
            self._finished_blind += 1
            if self._finished_blind == 1:
                self._warn("metric_missing", never_reported(name, rows))
            elif self._finished_blind == _BLIND_TRIALS and (self._tuning._tpe or self._tuning._halving):
                self._error = ConfigError(never_reported(name, rows))

    def _on_message(self, peer: str, message: m.ToSweep) -> None:
        trial = self._drivers.trials.get(peer)
        if trial is None or (attempt := trial.attempt) is None or attempt.exited or attempt.frozen:
            return
        attempt.heard_at = self._now
        try:
            answer, error = self._obey(trial, attempt, message), None
        except ClusterError as refusal:
            answer, error = None, str(refusal)
        if isinstance(message, m.Question) and message.asked:
            self._listener.send(peer, m.Answer(message.asked, msgspec.Raw(msgspec.msgpack.encode(answer)), error))

    def _obey(self, trial: Trial, attempt: Attempt, message: m.ToSweep) -> object:
        match message:
            case m.Hello():
                return self._job(trial, attempt.tenant.driver)
            case m.Beat():
                pass
            case m.Report():
                self._on_report(trial, attempt, message)
            case m.Forget(serials):
                trial.forget(set(serials))
            case m.Adopt(run):
                if self._owners.setdefault(run, trial.record.id) == trial.record.id:
                    trial.adopt(run)
                return self._owners[run]
            case m.Refer(checkpoint):
                trial.record.checkpoint = checkpoint
            case m.Warn(event, text):
                self._warn(event, text, trial_id=trial.record.id)
            case m.Ended():
                attempt.ended = message
                self._drivers.preload |= dict.fromkeys(message.loaded)
            case _:
                return self._broker.serve(attempt.tenant, message)
        return None

    def _job(self, trial: Trial, slot: Slot) -> m.Job:
        (checkpoint, reports), cpus = trial.rewind(), slot.resources.get("CPU")
        return m.Job(
            function=self._function,
            config=self._dumps(self._space.config(trial.record.draws)),
            trial_id=trial.record.id,
            sweep_name=self._directory.path.name,
            folder=str(trial.directory.path),
            staging=str(trial.directory.staging),
            file_server=None if trial.files is None else trial.files.file_server,
            checkpoint=checkpoint,
            reports=reports,
            forwarded=trial.record.runs if checkpoint else {},
            judged=self._tuning._halving is not None,
            threads=max(int(cpus), 1) if cpus else self._runtime.threads(slot),
            host=slot.host,
            encrypts_bulk=self._runtime.encrypts_bulk,
        )

    def _on_report(self, trial: Trial, attempt: Attempt, report: m.Report) -> None:
        if trial.outcome in ("pruned", "finished"):  # it has been judged by an earlier one
            return
        checkpoint, rows, record = trial.add(report, self._retrying), trial.history.rows, trial.record
        for budget in (trial.budget, trial.interruptions):
            budget.progress(self._now, len(rows))
        self._broker.admission.driver_reported(attempt.tenant.name)
        self._see(rows[-1:])
        self._events.tell(
            lambda one: one.on_report(copy.deepcopy(report.metrics) | {"trial_id": record.id}, checkpoint)
        )
        if outcome := self._search.judge(record.number, report.metrics, len(rows)):
            trial.decide(outcome)
            self._drivers.stop(trial, outcome)
        elif attempt.leaving and checkpoint is not None:
            self._drivers.stop(trial, None)

    def _see(self, rows: list[dict[str, Any]]) -> None:
        self._unseen = {name for name in self._unseen if last_value(rows, name) is None}

    def _check_stop(self) -> None:
        spent = time.monotonic() >= self._deadline
        if not self._stopping and (spent or self._stop_requests or self._error or self._events.callback_error):
            self._stopping = True
            text = "The time budget is spent." if spent else "A second signal stops at once."
            self._events.log("stopping", f"Saving and stopping the trials. {text}", bool(self._stop_requests))
            for trial in self._drivers.trials.values():
                self._drivers.stop(trial, "stopped")
        if self._stop_requests > 1:
            for trial in self._drivers.trials.values():
                self._drivers.kill(trial)

    def _show(self) -> None:
        if self._now - self._shown_at < _TICK_S:
            return
        self._shown_at = self._now
        self._drivers.echo()
        if (lack := self._broker.waiting_for()) is None:
            self._unblocked_at = self._now
        elif self._now - self._unblocked_at >= 1 + self._runtime.lag_s:
            self._unblocked_at = self._now + _REMINDER_S
            self._warn("waiting", f"Waiting for room. {lack}.")

    def _warn(self, event: str, text: str, **fields: Any) -> None:
        self._events.log(event, text, True, **fields)

    def _shut_down(self) -> ResultGrid:
        with self._listener, contextlib.closing(self._broker):
            for trial in self._drivers.trials.values():  # only after an error
                trial.outcome = trial.outcome or "stopped"
                self._drivers.kill(trial)
            deadline = time.monotonic() + _REAP_S
            while self._drivers.trials and time.monotonic() < deadline:
                self._listener.receive(_TICK_S)
                self._restarts.extend(self._drivers.advance())
        for trial in (*self._restarts, *self._drivers.trials.values()):
            self._close(trial)
        results = [result for _, result in sorted(self._results.items())]
        grid = ResultGrid(results, str(self._directory.path), self._tuning.metric, self._tuning.mode)
        try:
            grid.to_csv(self._directory.table)
        except OSError as error:
            self._warn("storage_failed", f"Cannot write {self._directory.table}: {error.strerror}.")
        except ConfigError as error:  # the user has saved a table of their own there
            self._warn("storage_failed", str(error))
        self._events.log("sweep_ended", f"The sweep has ended, with {len(grid)} trials.")
        self._events.flush()
        return grid
