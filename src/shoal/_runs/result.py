"""What a run has produced."""

import functools
import math
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from shoal._base import JsonLines, check_choice, refuses
from shoal._runs.checkpoint import Checkpoint
from shoal._runs.checkpoint_store import find_checkpoints
from shoal._runs.metrics import value_of
from shoal._runs.remote_run import open_for_reading
from shoal._runs.run_directory import RunDirectory, Status
from shoal.errors import ConfigError, TrainingFailedError

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class Result:
    """The outcome of `fit()`.

    Attributes:
        metrics: Rank 0's last report, or an empty dict.
        checkpoint: The latest checkpoint that was given to `report`, or if there is none, that `ElasticLoop` saved.
        best_checkpoints: Each kept checkpoint of that kind with its metrics, from the worst to the best; without
            a score, from the oldest to the newest. The latest is among them only if its score has earned that.
        error: Why the run failed, if it did.
        path: The run directory.
        history: All of rank 0's reports, in order.
        return_value: What rank 0's function returned. It is not stored, so `from_path` gives None.
    """

    metrics: dict[str, Any]
    checkpoint: Checkpoint | None
    best_checkpoints: list[tuple[Checkpoint, dict[str, Any]]] = field(repr=False)
    error: TrainingFailedError | None
    path: str
    history: list[dict[str, Any]] = field(repr=False)
    return_value: Any = field(default=None, repr=False, kw_only=True)

    @functools.cached_property
    def metrics_dataframe(self) -> "pandas.DataFrame":
        """One row for each report in the history."""
        import pandas

        return pandas.DataFrame(self.history)

    def get_best_checkpoint(self, metric: str, mode: Literal["min", "max"]) -> Checkpoint:
        """The kept checkpoint with the lowest or the highest value of a metric."""
        check_choice("mode", mode, "min", "max")
        found = [(value_of(metrics, metric), checkpoint) for checkpoint, metrics in self.best_checkpoints]
        if not (scored := [(value, one) for value, one in found if value is not None and not math.isnan(value)]):
            raise ConfigError(f"None of the {len(found)} checkpoints in {self.path} has a finite {metric!r}.")
        return (min if mode == "min" else max)(scored, key=lambda pair: pair[0])[1]

    @classmethod
    @refuses(storage_filesystem="Give an fsspec URL as the path.")
    def from_path(cls, path: str | os.PathLike[str]) -> "Result":
        """Read a run directory, at a path or a URL, whether the run is live or over."""
        with open_for_reading(path) as directory:
            return result_of(directory, directory.read_status(), JsonLines(directory.metrics).rows)


def result_of(directory: RunDirectory, status: Status, history: list[dict[str, Any]]) -> Result:
    stored, _ = find_checkpoints(directory.checkpoints)
    stored = [one for one in stored if not one.of_loop] or stored
    place = {name: index for index, name in enumerate(status.checkpoints)}
    ranked = sorted(stored, key=lambda one: place.get(one.path.name, len(place)))[-(status.best_count or 0) :]
    error = status.error
    return Result(
        metrics=history[-1] if history else {},
        checkpoint=directory.checkpoint_at(stored[-1].path) if stored else None,
        best_checkpoints=[(directory.checkpoint_at(one.path), one.manifest.metrics) for one in ranked],
        error=None if error is None else TrainingFailedError(error.text, error.type, error.message),
        path=directory.location,
        history=history,
    )
