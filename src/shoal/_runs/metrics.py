"""Reading one value out of what a run or a trial reported."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

ITERATION = "training_iteration"
_SHOWN_NAMES = 30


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
    """None if the row lacks it. NaN if it is anything but a finite number, which is how it is read back from JSON."""
    if metric not in row and ("/" not in metric or metric not in (row := flattened(row))):
        return None
    value = row[metric]
    while isinstance(value, list) and len(value) == 1:  # a tensor or an array with one element
        value = value[0]
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else math.nan


def last_value(rows: list[dict[str, Any]], metric: str) -> float | None:
    return next((value for row in reversed(rows) if (value := value_of(row, metric)) is not None), None)


def never_reported(metric: str, rows: Iterable[Mapping[str, Any]]) -> str:
    """Why trials cannot be compared by a metric that none of these rows has."""
    names = sorted({name for row in rows for name in flattened(row)})
    if not names:
        return (
            f"No trial has reported {metric!r}, or anything else. Call report() in the trial, or give its trainer a "
            "TuneReportCallback."
        )
    shown = ", ".join(map(repr, names[:_SHOWN_NAMES])) + (", ..." if len(names) > _SHOWN_NAMES else "")
    return f"No trial has reported {metric!r}. Report it, or choose one of those that were: {shown}."
