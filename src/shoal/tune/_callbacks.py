"""Ray Tune's hooks for a sweep's callbacks, and the trial that those hooks are given."""

import sys
from dataclasses import dataclass, field
from typing import Any

from shoal import _runs
from shoal._runs import Checkpoint, EventLog
from shoal.errors import ConfigError

_UNSUPPORTED = {
    "on_step_begin": "Use on_trial_result.",
    "on_step_end": "Use on_trial_result.",
    "get_state": "A callback's state is not saved. Rebuild it from ResultGrid.from_path in on_start.",
    "after_report": "That is a trainer's hook. Use on_trial_result, or give the callback to the trial's trainer.",
    "after_exception": "That is a trainer's hook. Use on_trial_error, or give the callback to the trial's trainer.",
}


@dataclass(eq=False)
class TrialInfo:
    """A trial, as the hooks of a `Callback` see it.

    Attributes:
        trial_id: The name of the trial's folder.
        config: What its function is called with.
        path: Its folder.
        status: "RUNNING", "PAUSED", "TERMINATED" or "ERROR".
        last_result: Its latest report, with its config under "config".
        checkpoint: The latest that it has reported.
    """

    trial_id: str
    config: dict[str, Any]
    path: str
    status: str = "RUNNING"
    last_result: dict[str, Any] = field(default_factory=dict, repr=False)
    checkpoint: Checkpoint | None = None

    @property
    def local_path(self) -> str:
        """The same as `path`."""
        return self.path

    def __str__(self) -> str:
        return self.trial_id


class Callback(_runs.Callback):
    """Hooks into a sweep. It has a trainer's `on_start`, `on_report`, `on_event` and `on_end`, and these.

    They are called with keywords. `iteration` counts the calls of all hooks, and `trials` are those that have begun.
    """

    def setup(self, **info: Any) -> None:
        """Called before any trial, with `stop`, `num_samples` and `total_num_samples`."""

    def on_trial_start(self, iteration: int, trials: list[TrialInfo], trial: TrialInfo, **info: Any) -> None:
        """Called whenever a process is started for a trial."""

    def on_trial_restore(self, iteration: int, trials: list[TrialInfo], trial: TrialInfo, **info: Any) -> None:
        """Called when a trial's function is called again, with a checkpoint."""

    def on_trial_result(
        self, iteration: int, trials: list[TrialInfo], trial: TrialInfo, result: dict[str, Any], **info: Any
    ) -> None:
        """Called for each report."""

    def on_checkpoint(
        self, iteration: int, trials: list[TrialInfo], trial: TrialInfo, checkpoint: Checkpoint, **info: Any
    ) -> None:
        """Called for each checkpoint that a trial reports."""

    def on_trial_save(self, iteration: int, trials: list[TrialInfo], trial: TrialInfo, **info: Any) -> None:
        """Called after `on_checkpoint`."""

    def on_trial_recover(self, iteration: int, trials: list[TrialInfo], trial: TrialInfo, **info: Any) -> None:
        """Called when a trial has been lost or has raised, and is to start again."""

    def on_trial_complete(self, iteration: int, trials: list[TrialInfo], trial: TrialInfo, **info: Any) -> None:
        """Called when a trial has finished, or has been pruned or stopped."""

    def on_trial_error(self, iteration: int, trials: list[TrialInfo], trial: TrialInfo, **info: Any) -> None:
        """Called when a trial has failed for good."""

    def on_experiment_end(self, trials: list[TrialInfo], **info: Any) -> None:
        """Called when no trial runs any more."""


class Hooks:
    """Calls those hooks on each callback that has them, whichever `Callback` it is a subclass of."""

    def __init__(self, events: EventLog) -> None:
        self._events, self._calls = events, 0
        self.trials: list[TrialInfo] = []

    def call(self, hook: str, **keywords: Any) -> None:
        if "trial" in keywords:
            keywords |= {"iteration": self._calls, "trials": self.trials}
            self._calls += 1
        self._events.tell(lambda callback: getattr(callback, hook)(**keywords) if hasattr(callback, hook) else None)


class EventPrinter(_runs.Callback):
    """What `verbose` adds. Warnings are logged already."""

    def on_event(self, event: dict[str, Any]) -> None:
        if event["event"] in ("sweep_started", "trial_started", "trial_finished", "trial_pruned", "sweep_ended"):
            print(event["message"], *([event["config"]] if event.get("config") else []), file=sys.stderr)


def check_hooks(callback: _runs.Callback) -> None:
    for hook, advice in _UNSUPPORTED.items():
        if _runs.overrides(callback, hook):
            raise ConfigError(f"A sweep does not support {hook}, which {type(callback).__name__} has. {advice}")
