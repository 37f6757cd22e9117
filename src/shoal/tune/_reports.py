"""Records each report, tells the callbacks, and carries out what the scheduler or the stop condition makes of it."""

import copy
import os
from typing import Any

from shoal._runs import Checkpoint, EventLog
from shoal._supervision import Supervisor
from shoal.tune import _messages as m
from shoal.tune._callbacks import TrialInfo
from shoal.tune._population import Population
from shoal.tune._search import Space, by_name, changes_between, encode, plain
from shoal.tune._trial_set import RESUMING, TrialSet
from shoal.tune._trials import Attempt, Retrying, SharedFolders, Trial, TrialProcesses

_OWN_FOLDERS = (
    "Save in a tempfile.TemporaryDirectory(), or give each trial its own working directory with "
    "tune.RunConfig(chdir_to_trial_dir=True)."
)


class ReportHandler:
    def __init__(
        self,
        space: Space,
        trials: TrialSet,
        processes: TrialProcesses,
        supervisor: Supervisor[m.ToSweep],
        events: EventLog,
        retrying: Retrying,
    ) -> None:
        self._space, self._trials, self._processes, self._supervisor = space, trials, processes, supervisor
        self._events, self._retrying = events, retrying
        self._endings, self._folders = trials.endings, SharedFolders()

    def handle(self, attempt: Attempt, report: m.Report) -> None:
        trial = attempt.trial
        record, info = trial.record, self._trials.infos[trial.record.number]
        if trial.outcome not in (None, "stopped") or info.status == "PAUSED":  # An earlier report was its last.
            return
        if trial.must_resume:
            self._fail(record.number, f"Trial {record.id} was paused, and has started over. {RESUMING}")
            return
        row = trial.row_of(report)
        outcome = self._endings.outcome(record.number, record.id, row | {"config": info.config})
        if outcome is not None and row["done"] is False:
            row["done"] = True
        checkpoint = trial.add(report, row, self._retrying)
        if not report.is_repeat:
            self._processes.reported(attempt, report.metrics)
        if checkpoint is not None:
            self._processes.saved(attempt)
        self._trials.note_metrics([row])
        self._trials.check_limits(row)
        self._announce(info, report, row, checkpoint)
        if report.folder is not None and self._shares_folder(attempt, os.fsdecode(report.folder)):
            return
        if outcome is not None:
            trial.end_early(outcome)
            self._processes.stop(attempt, outcome)
        elif checkpoint is not None and trial.outcome is None and self._must_pause(trial, row):
            info.status, attempt.leaving, trial.must_resume = "PAUSED", True, True
            self._processes.stop(attempt, None)
        elif checkpoint is not None and attempt.leaving:
            self._processes.stop(attempt, None)

    def compare_held(self) -> None:
        """A synchronous population is compared once all of its trials are paused."""
        if self._trials.held and not (self._trials.pending or self._processes.attempts):
            self._trials.held.sort(key=lambda trial: trial.record.number)
            for trial in self._trials.held:
                self._compare(trial)
            self._trials.release_held()

    def _announce(self, info: TrialInfo, report: m.Report, row: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        tagged, hooks = report.metrics | {"trial_id": info.trial_id}, self._trials.hooks
        self._events.tell(lambda callback: callback.on_report(copy.deepcopy(tagged), checkpoint))
        info.last_result, info.checkpoint = copy.deepcopy(row) | {"config": info.config}, checkpoint or info.checkpoint
        hooks.call("on_trial_result", trial=info, result=info.last_result)
        if checkpoint is not None:
            hooks.call("on_checkpoint", trial=info, checkpoint=checkpoint)
            hooks.call("on_trial_save", trial=info)

    def _must_pause(self, trial: Trial, row: dict[str, Any]) -> bool:
        """Scores a trial of a population. It pauses to wait for the rest, to take another's state, or to make room."""
        if (population := self._endings.population) is None or not self._endings.score(trial.record.number, row):
            return False
        return population.settings.synch or self._compare(trial) or self._trials.pending > 0

    def _compare(self, trial: Trial) -> bool:
        """Returns whether the trial was poor, and has taken another's state."""
        population = self._endings.population
        assert population is not None
        is_replaced = self._replace_if_poor(trial, population)
        trial.compared(population.times[trial.record.number])
        return is_replaced

    def _replace_if_poor(self, trial: Trial, population: Population) -> bool:
        number, infos = trial.record.number, self._trials.infos
        if (donor := population.donor_for(number)) is None or (source := self._trials.open[donor].latest) is None:
            return False
        config = population.explore(number, donor, infos[donor].config)
        changes = changes_between(self._space.config(trial.record.draws), config)
        if not trial.take_over(source, encode(changes), self._retrying):
            return False
        infos[number].config, other = config, infos[donor].trial_id
        text = f"Trial {trial.record.id} goes on from {source.path.name} of trial {other}."
        shown = {name: plain(value) for name, value in by_name(changes).items()}
        self._events.log("trial_exploited", text, trial_id=trial.record.id, donor=other, config=shown)
        return True

    def _shares_folder(self, attempt: Attempt, folder: str) -> bool:
        process, number, now = attempt.process, attempt.trial.record.number, self._supervisor.now
        if (other := self._folders.other_trial(process.slot.node.id, folder, number, process.started_at, now)) is None:
            return False
        pair = " and ".join(self._trials.records[one].id for one in (other, number))
        text = f"Trials {pair} ran together and both reported {folder}, so either may have saved the other's files."
        for one in (other, number):
            self._fail(one, f"{text} {_OWN_FOLDERS}")
        return True

    def _fail(self, number: int, text: str) -> None:
        """The trial may be running, waiting or over."""
        if self._trials.records[number].state == "failed":
            return
        (trial := self._trials.reopen(number)).fail(text)
        if attempt := next((one for one in self._processes.attempts.values() if one.trial is trial), None):
            self._processes.stop(attempt, "failed")
        else:
            self._trials.close(trial)
