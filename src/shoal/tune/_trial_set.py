"""All the trials of a sweep: which one runs next and with which config, and what is recorded when one ends."""

import itertools
import math
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shoal._runs import ITERATION, EventLog, last_value, never_reported
from shoal._supervision import HangLimit
from shoal.cluster import Runtime
from shoal.errors import ConfigError
from shoal.tune._callbacks import Hooks, TrialInfo
from shoal.tune._config import aim_of, tpe_of
from shoal.tune._directory import Plan, SweepDirectory, TrialRecord
from shoal.tune._endings import Endings
from shoal.tune._results import ResultGrid, TrialResult, trial_result
from shoal.tune._search import by_name, changes_between, encode, plain, with_changes, with_computed
from shoal.tune._spec import SweepSpec
from shoal.tune._trials import Trial

if TYPE_CHECKING:
    from shoal.tune._search import Study

RESUMING = "Each time it starts, the function must load get_checkpoint(), and it must report checkpoints."
_REPORTS_WITHOUT_LIMIT = 100
_WITHOUT_METRIC = 3  # trials may finish without reporting the metric, before a search that needs it fails


class TrialSet:
    """Trials are known by number. One is *open* from when its first process is wanted until it has ended.

    Attributes:
        infos: What callbacks see of each trial that this `fit()` has opened. It has the trial's current config.
        held: Paused trials that wait for the rest of a synchronous population.
        has_failure: Whether a trial has failed in this `fit()`.
        error: Why the search cannot go on. `fit()` raises it once the trials have been saved.
    """

    def __init__(
        self,
        spec: SweepSpec,
        plan: Plan,
        directory: SweepDirectory,
        runtime: Runtime,
        events: EventLog,
        warn: Callable[..., None],
    ) -> None:
        self._spec, self._plan, self._space, self._directory = spec, plan, spec.space, directory
        self._runtime, self._events, self._warn = runtime, events, warn
        self._limit = HangLimit(spec.config.failure_config.step_timeout_s)
        self.hooks, self.endings = Hooks(events), Endings(spec.tuning, spec.config.stop, plan.seed)
        self.records: dict[int, TrialRecord] = {}
        self.infos: dict[int, TrialInfo] = {}
        self.open: dict[int, Trial] = {}
        self.held: list[Trial] = []
        self.has_failure = False
        self.error: Exception | None = None
        self._restarts: deque[Trial] = deque()  # They are open, and are the first to get a process.
        self._unfinished: deque[TrialRecord] = deque()  # An earlier `fit()` began them.
        self._paused: list[Trial] = []  # They are open, and wait until each trial that is not as far has had a turn.
        self._results: dict[int, TrialResult] = {}
        self._study: Study | None = None  # Random search needs none.
        tpe = tpe_of(spec.tuning)
        needed = (plan.metric, tpe and aim_of(spec.tuning, tpe)[0], *self.endings.compared)
        self._needed = {name for name in needed if name}
        self._unreported = (self._needed | set(self.endings.limited)) - {ITERATION}
        self._finished_without_metric = 0

    def read_earlier(self) -> None:
        """Take up the trials that the directory holds, and announce the sweep."""
        records, plan = self._directory.read_trials(self._space), self._plan
        if (tpe := tpe_of(self._spec.tuning)) is not None:
            from shoal.tune._search import Study  # Importing Optuna takes a second.

            seed, aim = plan.seed if tpe.seed is None else tpe.seed, aim_of(self._spec.tuning, tpe)
            self._study = Study(self._space, *aim, startup=tpe.n_startup_trials, seed=seed, begun=len(records))
        for record in records:
            self._recall(record)
        total = self._space.grid_size * plan.num_samples if plan.num_samples > 0 else None
        known = set(self.records)
        self._numbers = (number for number in itertools.count() if number not in known)
        self._not_begun = math.inf if total is None else total - sum(number < total for number in known)
        text = f"The sweep is in {self._directory.path}."
        if records:
            text += f" It is resumed, with {len(records) - len(self._unfinished)} trials already done."
        self._events.log("sweep_started", text, trials=total)
        self.hooks.call("setup", stop=self._spec.config.stop, num_samples=plan.num_samples, total_num_samples=total)
        self._rejoin_population()

    @property
    def pending(self) -> float:
        """How many trials could use a process now."""
        return len(self._restarts) + len(self._unfinished) + self._not_begun + len(self._paused)

    def take_next(self) -> Trial:
        if self._restarts:
            return self._restarts.popleft()
        if self._unfinished:
            return self._begin(self._unfinished.popleft())
        if self._not_begun:
            return self._begin(self._new_record())
        population = self.endings.population
        assert population is not None
        self._paused.remove(trial := min(self._paused, key=lambda one: population.times[one.record.number]))
        return trial

    def put_back(self, trial: Trial) -> None:
        """The trial's process has gone."""
        population, info = self.endings.population, self.infos[trial.record.number]
        if trial.outcome is not None:
            self.close(trial)
        elif population is not None and info.status == "PAUSED":
            (self.held if population.settings.synch else self._paused).append(trial)
        else:
            self._restarts.append(trial)
            self.hooks.call("on_trial_recover", trial=info)

    def release_held(self) -> None:
        self._paused += self.held
        self.held = []

    def reopen(self, number: int) -> Trial:
        return self.open.get(number) or self._open(self.records[number])

    def close(self, trial: Trial) -> None:
        record, rows = trial.record, trial.history.rows
        for waiting in (self._restarts, self._paused, self.held):
            if trial in waiting:
                waiting.remove(trial)
        self.open.pop(record.number).close()
        result = self._results[record.number] = trial_result(self._directory, record, self._space, rows)
        self.has_failure |= record.state == "failed"
        if self._study and record.state != "stopped":
            self._study.ended(record.number, record.state, rows)
        if self.endings.population is not None:
            self.endings.population.ended(record.number)
        ending = trial.fault or {"text": f"Trial {record.id}: {record.state}."}
        self._events.log(f"trial_{record.state}", warning=trial.error is not None, trial_id=record.id, **ending)
        self._events.tell(lambda callback: callback.on_end(result))
        info = self.infos[record.number]
        info.status, info.last_result = "ERROR" if result.error else "TERMINATED", info.last_result | result.metrics
        self.hooks.call("on_trial_error" if result.error else "on_trial_complete", trial=info)
        if record.state == "finished":
            self._check_what_it_reported(trial)

    def close_all(self) -> ResultGrid:
        for trial in list(self.open.values()):
            self.close(trial)
        self.hooks.call("on_experiment_end", trials=self.hooks.trials)
        results = [result for _, result in sorted(self._results.items())]
        return ResultGrid(results, str(self._directory.path), self._plan.metric, self._plan.mode)

    def note_metrics(self, rows: list[dict[str, Any]]) -> None:
        self._unreported = {name for name in self._unreported if last_value(rows, name) is None}

    def check_limits(self, row: dict[str, Any]) -> None:
        """A trial that counts on `stop` to end it would otherwise run for ever, in silence."""
        limited = self.endings.limited
        if row.get(ITERATION) == _REPORTS_WITHOUT_LIMIT and limited and self._unreported.issuperset(limited):
            self._warn("metric_missing", f"`stop` has not ended any trial. {never_reported(limited[0], [row])}")

    def _recall(self, record: TrialRecord) -> None:
        self.records[record.number] = record
        result = self._results[record.number] = trial_result(self._directory, record, self._space)
        if self._study:
            self._study.recall(record.number, record.draws)
        for count, row in enumerate(result.history, 1):  # It keeps the rungs that it has passed.
            self.endings.scheduled(record.number, {ITERATION: count} | row)
        self.note_metrics(result.history)
        if record.state in ("running", "stopped") or (record.state == "failed" and self._spec.resume_errored):
            self._unfinished.append(record)
        elif self._study:
            self._study.ended(record.number, record.state, result.history)

    def _rejoin_population(self) -> None:
        """Unfinished trials take turns again. One that was waiting for a comparison gets it before it goes on."""
        while (population := self.endings.population) is not None and self._unfinished:
            trial = self._begin(record := self._unfinished.popleft())
            population.times[record.number], self.infos[record.number].status = record.compared_at, "PAUSED"
            is_due = trial.latest is not None and self.endings.score(record.number, trial.latest.manifest.metrics)
            (self.held if is_due and population.settings.synch else self._paused).append(trial)

    def _new_record(self) -> TrialRecord:
        number, self._not_begun = next(self._numbers), self._not_begun - 1
        draws = self._study.propose(number) if self._study else self._space.draw(self._plan.seed, number)
        drawn = self._space.config(draws)
        changes = encode(changes_between(drawn, with_computed(drawn, self._plan.seed, number)))
        return TrialRecord(number=number, id=f"{self._plan.id}_{number:05d}", draws=draws, changes=changes)

    def _begin(self, record: TrialRecord) -> Trial:
        changes = record.read_changes(unpickle=True)
        config, trial = with_changes(self._space.config(record.draws), changes), self._open(record)
        info = self.infos[record.number] = TrialInfo(record.id, config, str(trial.directory.path))
        self.hooks.trials.append(info)
        shown = {name: plain(value) for name, value in (self._space.searched(record.draws) | by_name(changes)).items()}
        self._events.log("trial_started", f"Trial {record.id} has started.", trial_id=record.id, config=shown)
        return trial

    def _open(self, record: TrialRecord) -> Trial:
        trial = Trial(record, self._directory, self._spec.config, self._runtime, self._limit.sibling(), self._warn)
        self.records[record.number], self.open[record.number] = record, trial
        return trial

    def _check_what_it_reported(self, trial: Trial) -> None:
        """A search that never gets what it goes by would be a random search, in silence."""
        record, rows = trial.record, trial.history.rows
        if rows and trial.latest is None and self.endings.is_due(record.number, rows[-1]):
            text = f"Trial {record.id} reported no checkpoint for PopulationBasedTraining to copy."
            self.error = ConfigError(f"{text} {RESUMING}")
        if not self._unreported:
            return
        self._finished_without_metric += 1
        missing = self._unreported & self._needed if self._study or self._spec.tuning.scheduler else set()
        if self._finished_without_metric == 1:
            for name in sorted(self._unreported):
                self._warn("metric_missing", never_reported(name, rows))
        elif self._finished_without_metric == _WITHOUT_METRIC and missing:
            self.error = ConfigError(never_reported(min(missing), rows))
