"""What the page of a sweep shows."""

import contextlib
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal._runs import last_value
from shoal.cli._report.charts import Axis, Chart, Series, curves, is_number
from shoal.cli._report.run_page import metric_points
from shoal.cli._trial_table import shown
from shoal.errors import ConfigError
from shoal.tune import ResultGrid, TrialResult

_COLORED, _MOST_CURVES, _MOST_CHARTS = 6, 100, 4


@dataclass(frozen=True)
class SweepPage:
    name: str
    location: str
    metric: str | None
    states: Counter[str]
    best: TrialResult | None
    settings: list[str]
    trials: list[tuple[TrialResult, dict[str, Any], float | None]]
    """The best first, each with what was searched, and its last value of the metric."""
    curves: list[Chart]
    effects: list[Chart]


def describe_sweep(path: str) -> SweepPage:
    grid, best = ResultGrid.from_path(path), None
    with contextlib.suppress(ConfigError):  # there is no metric, or no trial has it yet
        best = grid.get_best_result()
    metric, sign = grid.metric, -1 if grid.mode == "max" else 1
    trials = [(one, one.searched, last_value(one.history, metric) if metric else None) for one in grid]
    trials.sort(key=lambda row: (row[0].error is not None, sign * row[2] if is_number(row[2]) else math.inf))
    settings = list(dict.fromkeys(name for one in grid for name in one.searched))
    effects = (_effect(name, metric or "", trials) for name in settings)
    return SweepPage(
        name=Path(grid.experiment_path).name,
        location=grid.experiment_path,
        metric=metric,
        states=Counter(one.state for one in grid),
        best=best,
        settings=settings,
        trials=trials,
        curves=_curves([one for one, _, _ in trials[:_MOST_CURVES]], metric),
        effects=list(filter(None, effects)),
    )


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


def _effect(setting: str, metric: str, trials: list[tuple[TrialResult, dict[str, Any], float | None]]) -> Chart | None:
    """A dot for each trial."""
    found = [
        (one.trial_id, searched[setting], y) for one, searched, y in trials if setting in searched and is_number(y)
    ]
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
