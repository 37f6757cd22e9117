"""What a sweep has produced."""

import csv
import functools
import io
import math
import os
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, overload

from shoal._base import OutputKind, check_choice, expand, refuses
from shoal._runs import ITERATION, Result, RunDirectory, flattened, never_reported, value_of
from shoal.errors import ConfigError, TrainingFailedError
from shoal.tune._config import RETURNED
from shoal.tune._directory import SweepDirectory, TrialRecord, TrialState
from shoal.tune._search import Space, by_name, plain, with_changes

if TYPE_CHECKING:
    import pandas

Scope = Literal["last", "all", "avg", "last-5-avg", "last-10-avg"]
_AVERAGED = {"last": 1, "avg": 0, "last-5-avg": 5, "last-10-avg": 10}  # how many of the last values; 0 is all
_TABLE = OutputKind("a table of trials", rb'(\xef\xbb\xbf)?"trial_id","state"')


@dataclass(frozen=True)
class TrialResult(Result):
    """A `Result`, with what was tried. Its `checkpoint` is the trial's own, or else its trainer's.

    Attributes:
        config: What the trial's function was called with.
        trial_id: The name of the trial's folder. It is unique among all sweeps.
        searched: The values that the search chose, by names such as "optimizer/lr".
        state: "running", "finished", "failed", "pruned" by the scheduler, or "stopped" with the sweep.
    """

    config: dict[str, Any]
    trial_id: str
    state: TrialState
    searched: dict[str, Any] = field(repr=False)

    @functools.cached_property
    def metrics_dataframe(self) -> "pandas.DataFrame":
        """One row for each report in the history. A nested value is also in a column such as "eval/loss"."""
        import pandas

        return pandas.DataFrame([row | flattened(row) for row in self.history])

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> Result:
        """Read a trial's folder. Any other run directory gives a plain `Result`."""
        folder = expand(Path(path)).absolute()
        if (sweep := SweepDirectory(folder.parent.parent)).exists():
            space = sweep.read_plan().shown_space()
            for record in sweep.read_trials(space):
                if record.id == folder.name:
                    return trial_result(sweep, record, space, unpickle=False)
        return super().from_path(path)


def trial_result(
    sweep: SweepDirectory,
    record: TrialRecord,
    space: Space,
    rows: list[dict[str, Any]] | None = None,
    *,
    unpickle: bool = True,
) -> TrialResult:
    directory, result = RunDirectory(sweep.folder_of(record.id)), sweep.read_result(record, rows)
    state = "stopped" if record.state == "running" and not directory.is_live() else record.state
    changes, metrics = record.read_reported_changes(unpickle=unpickle), result.metrics
    config, searched = with_changes(space.config(record.draws), changes), space.searched(record.draws)
    searched |= by_name(changes)
    if RETURNED in metrics and len(result.history) > 1:  # A returned number does not hide the last report.
        metrics = result.history[-2] | metrics
    if metrics.get("done") is False and state in ("finished", "pruned"):
        metrics = metrics | {"done": True}
    fields: dict[str, Any] = vars(result) | {"metrics": metrics}
    return TrialResult(**fields, config=config, trial_id=record.id, state=state, searched=searched)


class ResultGrid(Sequence[TrialResult]):
    """The result of each trial that was started, in that order.

    Attributes:
        experiment_path: The sweep's directory, which `Tuner.restore` takes.
        metric: The sweep's `TuneConfig.metric`.
        mode: The sweep's `TuneConfig.mode`.
    """

    def __init__(self, results: list[TrialResult], path: str, metric: str | None, mode: str | None) -> None:
        self._results, self.experiment_path, self.metric, self.mode = results, path, metric, mode

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> "ResultGrid":
        """Read a sweep, live or over. No code runs, so an object in a config is the text that describes it."""
        directory = SweepDirectory(path)
        plan = directory.read_plan()
        space = plan.shown_space()
        results = [trial_result(directory, one, space, unpickle=False) for one in directory.read_trials(space)]
        return cls(results, str(directory.path), plan.metric, plan.mode)

    def __len__(self) -> int:
        return len(self._results)

    @overload
    def __getitem__(self, index: int) -> TrialResult: ...
    @overload
    def __getitem__(self, index: slice) -> list[TrialResult]: ...
    def __getitem__(self, index: int | slice) -> TrialResult | list[TrialResult]:
        return self._results[index]

    def __repr__(self) -> str:
        return f"ResultGrid({len(self)} trials, {self.num_errors} failed, in {self.experiment_path})"

    @property
    def errors(self) -> list[TrainingFailedError]:
        """One for each trial that failed, with the exception's type, message and traceback."""
        return [result.error for result in self if result.error is not None]

    @property
    def num_errors(self) -> int:
        """How many trials failed."""
        return len(self.errors)

    @property
    def num_terminated(self) -> int:
        """How many trials ended without failing."""
        return sum(result.state not in ("failed", "running") for result in self)

    @refuses(filter_nan_and_inf=(True, "A NaN or an infinity never wins. get_dataframe() has every value."))
    def get_best_result(self, metric: str | None = None, mode: str | None = None, scope: Scope = "last") -> TrialResult:
        """The best trial. A NaN or an infinity never wins, and a failed trial wins only if no other has a value.

        Args:
            metric: The reported value to compare. By default the sweep's.
            mode: Whether "min" or "max" is best. By default the sweep's.
            scope: Compare each trial's "last" value, the best of "all" that it reported, their mean ("avg"), or the
                mean of the last few ("last-5-avg" or "last-10-avg").
        """
        metric, mode = metric or self.metric or RETURNED, mode or self.mode
        if mode is None and len(self) == 1:
            return self[0]
        if mode is None:
            raise ConfigError("Give a metric and a mode, to get_best_result() or in TuneConfig.")
        check_choice("mode", mode, "min", "max")
        check_choice("scope", scope, *get_args(Scope))
        sign = 1 if mode == "min" else -1
        values = [(value, result) for result in self for value in _in_scope(result, metric, scope)]
        if finite := [(value, result) for value, result in values if not math.isnan(value)]:
            return min(finite, key=lambda pair: (pair[1].error is not None, sign * pair[0]))[1]
        if values:
            raise ConfigError(f"No trial has a finite number for {metric!r}, so none is best.")
        text = never_reported(metric, (row for result in self for row in result.history))
        if errors := self.errors:
            text += f"\n{len(errors)} of {len(self)} trials failed. The first:\n{errors[0]}"
        raise ConfigError(text)

    def get_dataframe(self, filter_metric: str | None = None, filter_mode: str | None = None) -> "pandas.DataFrame":
        """A row for each trial: the last value of each metric, and its config in columns such as "config/lr".

        With `filter_metric` and `filter_mode`, the values are those at the trial's best report.
        """
        import pandas

        if filter_mode is None:
            return pandas.DataFrame(self.rows())
        if filter_metric is None:
            raise ConfigError("filter_mode needs a filter_metric.")
        check_choice("filter_mode", filter_mode, "min", "max")
        return pandas.DataFrame([_row(one, _until_best(one.history, filter_metric, filter_mode)) for one in self])

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write `get_dataframe()`'s table. Text is quoted, and gains a `'` if a spreadsheet would run it.

        It replaces an earlier table, and refuses any other file.
        """
        rows = self.rows()
        columns = list(dict.fromkeys(name for row in rows for name in row)) or ["trial_id", "state"]
        lines: list[list[Any]] = [columns, *([row.get(name) for name in columns] for row in rows)]
        csv.writer(buffer := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(map(_cell, line) for line in lines)
        text = buffer.getvalue()  # without the mark, Excel would not take it for UTF-8
        _TABLE.write(expand(Path(path)), text.encode("ascii" if text.isascii() else "utf-8-sig", "backslashreplace"))

    def rows(self) -> list[dict[str, Any]]:
        """`get_dataframe()`'s table as a list of dicts, which needs no pandas."""
        return [_row(result, result.history) for result in self]


def _row(result: TrialResult, history: list[dict[str, Any]]) -> dict[str, Any]:
    if history and len(history) == len(result.history):
        history = [*history[:-1], result.metrics]
    metrics = {name: value for row in history for name, value in flattened(row).items()}
    if metrics.get("trial_id") == result.trial_id:
        del metrics["trial_id"]
    error = result.error and ": ".join(filter(None, (result.error.error_type, result.error.error_message)))
    own = {"trial_id": result.trial_id, "state": result.state, "error": error, "path": result.path}
    metrics = {f"metrics/{name}" if name in own else name: value for name, value in metrics.items()}
    first = {"trial_id": None, "state": None, ITERATION: len(history)}
    return first | metrics | flattened(result.config, "config/") | own


def _in_scope(result: TrialResult, metric: str, scope: Scope) -> list[float]:
    values = [value for row in result.history if (value := value_of(row, metric)) is not None]
    return values if scope == "all" or not values else [statistics.fmean(values[-_AVERAGED[scope] :])]


def _until_best(history: list[dict[str, Any]], metric: str, mode: str | None) -> list[dict[str, Any]]:
    found = ((value_of(row, metric), count) for count, row in enumerate(history, 1))
    scored = [
        (value if mode == "min" else -value, count)
        for value, count in found
        if value is not None and not math.isnan(value)
    ]
    return history[: min(scored)[1]] if scored else history


def _cell(value: Any) -> Any:
    value = str(value) if isinstance(value, bool) else plain(value)  # Only numbers go without quotes.
    return f"'{value}" if isinstance(value, str) and re.match(r"[\t\r]|\s*[=+\-@]", value) else value
