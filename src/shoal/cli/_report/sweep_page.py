"""What the page of a sweep shows."""

import contextlib
import math
from collections import Counter
from pathlib import Path
from typing import Any

from shoal._runs import last_value, silent_since
from shoal.cli._faults import Faults
from shoal.cli._report.charts import Axis, Chart, Series, curves, is_number
from shoal.cli._report.run_page import metric_points
from shoal.cli._times import describe_silence
from shoal.cli._trial_table import shown
from shoal.errors import ConfigError
from shoal.tune import ResultGrid, TrialResult

_COLORED, _MOST_CURVES, _MOST_CHARTS = 6, 100, 4


def describe_sweep(path: str) -> dict[str, Any]:
    """The `page` of `sweep.html`. Its `trials` have the best first, each with its last value of the metric."""
    grid, best = ResultGrid.from_path(path), None
    with contextlib.suppress(ConfigError):  # there is no metric, or no trial has it yet
        best = grid.get_best_result()
    metric, sign = grid.metric, -1 if grid.mode == "max" else 1
    trials = [(one, last_value(one.history, metric) if metric else None) for one in grid]
    trials.sort(key=lambda row: (row[0].error is not None, sign * row[1] if is_number(row[1]) else math.inf))
    settings = list(dict.fromkeys(name for one in grid for name in one.searched))
    effects = filter(None, (_effect(name, metric or "", trials) for name in settings))
    since = silent_since(folder := Path(grid.experiment_path))
    return {
        "name": folder.name,
        "silence": None if since is None else describe_silence(since, is_live=True),
        "faults": Faults.of_sweep(folder),
        "location": grid.experiment_path,
        "metric": metric,
        "states": Counter(one.state for one in grid),
        "best": best,
        "settings": settings,
        "trials": trials,
        "charts": [*_curves([one for one, _ in trials[:_MOST_CURVES]], metric), *effects],
    }


def _curves(trials: list[TrialResult], metric: str | None) -> list[Chart]:
    found = [metric_points(one.history) for one in trials]
    names = dict.fromkeys(name for _, metrics in found for name in metrics if name not in ("step", "epoch"))
    chosen = [name for name in dict.fromkeys([metric or "", "reward", "loss"]) if name in names] or list(names)
    charts = []
    for name in chosen[:_MOST_CHARTS]:
        series = [
            Series(one.trial_id, metrics.get(name, []), place if place < _COLORED else None)
            for place, (one, (_, metrics)) in enumerate(zip(trials, found, strict=True))
        ]
        charts.append(curves(name, found[0][0], series))
    return charts


def _effect(setting: str, metric: str, trials: list[tuple[TrialResult, float | None]]) -> Chart | None:
    """A dot for each trial."""
    found = [(one.trial_id, one.searched[setting], y) for one, y in trials if setting in one.searched and is_number(y)]
    if not found:
        return None
    xs = [x for _, x, _ in found]
    if all(map(is_number, xs)):
        axis = Axis.over(xs, whole=all(type(x) is int for x in xs), log=min(xs) > 1e-100 and max(xs) / min(xs) >= 30)
    else:
        names = sorted(set(map(shown, xs)))
        axis, xs = Axis.of_names(names), [names.index(shown(x)) for x in xs]
    series = [
        Series(trial, [(x, y)], place if place < _COLORED else None, line=False, dots=True)
        for place, ((trial, _, y), x) in enumerate(zip(found, xs, strict=True))
    ]
    return Chart(f"{metric} by {setting}", setting, series, axis, Axis.over([y for _, _, y in found]))
