"""The user's callbacks, and the log that sends each event to them, to `events.jsonl` and to the "shoal" logger."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal._base import JsonLines, with_stack
from shoal._runs.checkpoint import Checkpoint
from shoal._runs.result import Result

_log = logging.getLogger("shoal")


@dataclass(frozen=True)
class RunContext:
    """The run, as `after_report` and `after_exception` see it.

    Attributes:
        run_id: Where the run is stored.
        run_config: The trainer's `RunConfig`.
        scaling_config: Its `ScalingConfig`.
        train_loop_config: The function's config.
    """

    run_id: str
    run_config: Any
    scaling_config: Any
    train_loop_config: Any

    def get_run_config(self) -> Any:
        """Returns `run_config`."""
        return self.run_config


class Callback:
    """Hooks into a run. Subclass it, override the methods that you need, and pass it in `RunConfig(callbacks=...)`.

    The methods are called in the driver, and the run waits for each, so keep them short. If one raises, the run saves
    and stops, and `fit()` raises that exception.
    """

    def on_start(self, path: str) -> None:
        """Called when the run directory at `path` is open, before any worker starts."""

    def on_report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        """Called for each report of rank 0. If it has a checkpoint, the call comes once that is complete."""

    def on_event(self, event: dict[str, Any]) -> None:
        """Called with each line that is added to `events.jsonl`."""

    def on_end(self, result: Result) -> None:
        """Called when the run has finished, stopped or failed, and its workers have exited."""

    def on_history(self, path: str, rows: list[dict[str, Any]], kept: list[tuple[Checkpoint, dict[str, Any]]]) -> None:
        """Called at the start, and whenever a restart from a checkpoint drops the reports that came after it.

        `rows` are all the reports that now count, and `kept` are the reported checkpoints with their metrics.
        """

    def after_report(
        self, run_context: RunContext, metrics: list[dict[str, Any]], checkpoint: Checkpoint | None
    ) -> None:
        """Called once every rank has made its n-th report, with their metrics by rank.

        A rank that has returned or been lost without making it has an empty dict.
        """

    def after_exception(self, run_context: RunContext, worker_exceptions: dict[int, Exception]) -> None:
        """Called when a worker has raised or died, with a `TrainingFailedError` under that worker's rank."""


def overrides(callback: Callback, hook: str) -> bool:
    return getattr(type(callback), hook, None) is not getattr(Callback, hook, None)


class EventLog:
    def __init__(self, path: Path, callbacks: Sequence[Callback]) -> None:
        self.callback_error: Exception | None = None
        self._events, self._callbacks = JsonLines(path), callbacks

    def tell(self, call: Callable[[Callback], None]) -> None:
        for callback in self._callbacks:
            try:
                call(callback)
            except Exception as error:  # `fit()` raises it, once all is saved
                self.callback_error = self.callback_error or error

    def log(self, event: str, text: str, warning: bool = False, **fields: Any) -> None:
        row = {"time": round(time.time(), 3), "event": event, "message": text, **fields}
        self._events.append(row)
        level = logging.WARNING if warning else logging.INFO
        _log.log(level, "%s", with_stack(text, fields.get("stack", "")), extra={"event": event})
        self.tell(lambda callback: callback.on_event(dict(row)))

    def flush(self) -> None:
        if warning := self._events.flush():
            _log.warning("%s", warning)
