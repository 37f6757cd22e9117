"""Reading one value out of what a run or a trial reported."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from shoal._base import join_first

ITERATION = "training_iteration"


def flattened(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dicts become names such as "eval/loss"."""
    flat = {}
    for name, value in values.items():
        if isinstance(value, Mapping) and value:
            flat.update(flattened(value, f"{prefix}{name}/"))
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def value_of(row: Mapping[str, Any], metric: str) -> float | None:
    """Returns a metric, or None if the row lacks it. Anything but a finite number gives NaN, since JSON has no NaN."""
    if metric not in row and ("/" not in metric or metric not in (row := flattened(row))):
        return None
    value = row[metric]
    while isinstance(value, list) and len(value) == 1:  # a tensor or an array with one element
        value = value[0]
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else math.nan


def last_value(rows: list[dict[str, Any]], metric: str) -> float | None:
    return next((value for row in reversed(rows) if (value := value_of(row, metric)) is not None), None)


def never_reported(metric: str, rows: Iterable[Mapping[str, Any]]) -> str:
    """Returns the error's text for a sweep whose metric is in none of these rows."""
    names = sorted({name for row in rows for name in flattened(row)})
    if not names:
        return (
            f"No trial has reported {metric!r}, or anything else. Call report() in the trial, or give its trainer a "
            "TuneReportCallback."
        )
    shown = join_first(30, [repr(name) for name in names])
    return f"No trial has reported {metric!r}. Report it, or choose one of those that were: {shown}."
