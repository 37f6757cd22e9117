"""Hooks into a run, called in the driver."""

from typing import Any

from shoal._runs.checkpoint import Checkpoint
from shoal._runs.result import Result


class Callback:
    """Override what you need. The run waits for each call, so keep them short.

    If one raises, the run saves and stops, and `fit()` raises that exception.
    """

    def on_start(self, path: str) -> None:
        """The run directory is open, and no worker has started yet."""

    def on_report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        """Rank 0 has reported. A report with a checkpoint comes once that is whole."""

    def on_event(self, event: dict[str, Any]) -> None:
        """A line was added to `events.jsonl`."""

    def on_end(self, result: Result) -> None:
        """The run has finished, stopped or failed, and its workers have gone."""

    def on_history(self, path: str, rows: list[dict[str, Any]], kept: list[tuple[Checkpoint, dict[str, Any]]]) -> None:
        """The run's reports are now `rows`, and `kept` are its checkpoints with their metrics.

        It is called at the start, and whenever a restart from a checkpoint drops the reports that came after it.
        """
