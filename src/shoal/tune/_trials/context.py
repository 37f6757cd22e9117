"""What a trial's function can ask, and how its trainers report to the sweep."""

import itertools
from typing import Any

from shoal._base import refusing_names, this_process
from shoal._runs import Callback, Checkpoint, Result
from shoal.errors import UsageError
from shoal.tune._directory import CHECKPOINT_PATH_KEY
from shoal.tune._trials.main import Forwarded, RunningTrial

_UNSUPPORTED = {
    "get_trial_resources": "Put the amounts that you give with_resources in the config too.",
    "get_world_size get_world_rank get_local_rank get_local_world_size get_node_rank": (
        "A trial is one process. In a trainer's worker, use shoal.train.get_context()."
    ),
}


class TuneContext:
    """What a trial's function can ask about its trial. Its methods raise `UsageError` anywhere else."""

    def get_trial_id(self) -> str:
        """The trial's id. It is unique among all sweeps, and stays the same when the trial is resumed."""
        return _running().job.trial_id

    def get_trial_name(self) -> str:
        """The function's name, and the trial's id."""
        return _running().name

    def get_trial_dir(self) -> str:
        """The trial's folder in the sweep's directory."""
        return _running().job.folder

    def get_experiment_name(self) -> str:
        """The sweep's name."""
        return _running().job.sweep_name

    def __getattr__(self, name: str) -> Any:
        return refusing_names("TuneContext", _UNSUPPORTED)(name)


def get_context() -> TuneContext:
    """The context of the trial that this process runs."""
    return TuneContext()


class TuneReportCallback(Callback):
    """Makes a trainer's history its trial's. Outside a trial it does nothing.

    A report that came with a checkpoint gains that checkpoint's path, under `CHECKPOINT_PATH_KEY`. No file is copied.
    """

    _repeats = False

    def on_report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        """Add the report to the trial's history."""
        if (trial := _trial()) is not None:
            if checkpoint is not None:
                trial.link.tell("trainer_checkpoint", checkpoint.path)
            row = metrics if checkpoint is None else metrics | {CHECKPOINT_PATH_KEY: checkpoint.path}
            self._forwarded.append(Forwarded(trial.report(row, None, None, is_repeat=self._repeats), metrics))
            if checkpoint is not None and not self._repeats:
                trial.link.tell("trainer_saved")

    def on_event(self, event: dict[str, Any]) -> None:
        """Tell the sweep how far the trial would be if it had to start again."""
        # Only a loop's checkpoint has a step. One that was reported is published before its report is announced.
        if (trial := _trial()) is not None and event["event"] == "checkpoint" and "step" in event:
            trial.link.tell("trainer_saved")

    def on_end(self, result: Result) -> None:
        """Make the run's last checkpoint the trial's."""
        if (trial := _trial()) is not None and result.checkpoint is not None:
            trial.link.tell("trainer_checkpoint", result.checkpoint.path)

    def on_history(self, path: str, rows: list[dict[str, Any]], kept: list[tuple[Checkpoint, dict[str, Any]]]) -> None:
        """Take back the reports that a replay has dropped, and add those that the trial does not have yet."""
        if (trial := _trial()) is None:
            return
        forwarded = self._forwarded = trial.forwarded.setdefault(path, [])
        agree = (report is None or report.metrics == row for report, row in zip(forwarded, rows, strict=False))
        same = len(list(itertools.takewhile(bool, agree)))
        if replayed := [report.serial for report in forwarded[same:] if report is not None]:
            trial.link.tell("drop_reports", replayed)
        del forwarded[same:]
        checkpoints, newest_first = {}, reversed(range(same, len(rows)))
        for checkpoint, metrics in reversed(kept):
            checkpoints[next((index for index in newest_first if rows[index] == metrics), None)] = checkpoint
        if rows:
            trial.link.tell("resumed")
        self._repeats = True
        try:
            for index in range(same, len(rows)):
                self.on_report(rows[index], checkpoints.get(index))
        finally:
            self._repeats = False


def _trial() -> RunningTrial | None:
    return this_process.trial if isinstance(this_process.trial, RunningTrial) else None


def _running() -> RunningTrial:
    if (trial := _trial()) is None:
        raise UsageError(
            "shoal.tune.get_context() answers only in a trial's own function. Ask there, and pass the answer to "
            "workers in train_loop_config."
        )
    return trial
