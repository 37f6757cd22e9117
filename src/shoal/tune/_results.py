"""What a sweep has produced."""

import csv
import io
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from shoal._base import OutputKind, check_choice, expand
from shoal._runs import ITERATION, Result, RunDirectory, flattened, last_value, never_reported, value_of
from shoal.errors import ConfigError, TrainingFailedError
from shoal.tune._directory import SweepDirectory, TrialRecord, TrialState
from shoal.tune._search import Space, plain

if TYPE_CHECKING:
    import pandas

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


def trial_result(
    sweep: SweepDirectory, record: TrialRecord, space: Space, rows: list[dict[str, Any]] | None = None
) -> TrialResult:
    directory, result = RunDirectory(sweep.folder_of(record.id)), sweep.read_result(record, rows)
    state = "stopped" if record.state == "running" and not directory.is_live() else record.state
    config, searched = space.config(record.draws), space.searched(record.draws)
    return TrialResult(**vars(result), config=config, trial_id=record.id, state=state, searched=searched)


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
        results = [trial_result(directory, record, space) for record in directory.read_trials(space)]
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

    def get_best_result(
        self, metric: str | None = None, mode: str | None = None, scope: Literal["last", "all"] = "last"
    ) -> TrialResult:
        """The best trial. A NaN or an infinity never wins, and a failed trial wins only if no other has a value.

        Args:
            metric: The reported value to compare. By default the sweep's.
            mode: Whether "min" or "max" is best. By default the sweep's.
            scope: Compare each trial's "last" value, or the best of "all" that it reported.
        """
        metric, mode = metric or self.metric, mode or self.mode
        if metric is None or mode is None:
            raise ConfigError("Give a metric and a mode, to get_best_result() or in TuneConfig.")
        check_choice("mode", mode, "min", "max")
        check_choice("scope", scope, "last", "all")
        sign = 1 if mode == "min" else -1
        if scope == "last":
            found = [(last_value(result.history, metric), result) for result in self]
        else:
            found = [(value_of(row, metric), result) for result in self for row in result.history]
        values = [(value, result) for value, result in found if value is not None]
        if finite := [(value, result) for value, result in values if not math.isnan(value)]:
            return min(finite, key=lambda pair: (pair[1].error is not None, sign * pair[0]))[1]
        if values:
            raise ConfigError(f"No trial has a finite number for {metric!r}, so none is best.")
        text = never_reported(metric, (row for result in self for row in result.history))
        if errors := self.errors:
            text += f"\n{len(errors)} of {len(self)} trials failed. The first:\n{errors[0]}"
        raise ConfigError(text)

    def get_dataframe(self) -> "pandas.DataFrame":
        """A row for each trial: the last value of each metric, and its config in columns such as "config/lr"."""
        import pandas

        return pandas.DataFrame(self.rows())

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
        rows = []
        for result in self:
            metrics = {name: value for row in result.history for name, value in flattened(row).items()}
            error = result.error and ": ".join(filter(None, (result.error.error_type, result.error.error_message)))
            own = {"trial_id": result.trial_id, "state": result.state, "error": error, "path": result.path}
            metrics = {f"metrics/{name}" if name in own else name: value for name, value in metrics.items()}
            config = flattened(result.config, "config/")
            first = {"trial_id": None, "state": None, ITERATION: len(result.history)}
            rows.append(first | metrics | config | own)
        return rows


def _cell(value: Any) -> Any:
    value = plain(value)
    return f"'{value}" if isinstance(value, str) and re.match(r"[\t\r]|\s*[=+\-@]", value) else value
