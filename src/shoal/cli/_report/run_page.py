"""What the page of a run shows."""

import contextlib
import re
import time
from collections import defaultdict
from typing import Any

from shoal._base import JsonLines
from shoal._runs import RunDirectory, flattened
from shoal.cli._report.charts import Axis, Chart, Point, Series, curves, is_number
from shoal.cli._report.timeline import Timeline, timeline_of
from shoal.cli._times import describe_silence

_LEADING = ("reward", "loss")
_HELD_OUT = re.compile(r"^eval(\d*)[_-]")
"""How a held-out set's metrics and samples begin. A run's second set is `eval2`."""
_MOST_CHARTS, _MOST_SERIES, _MOST_MARKS = 30, 8, 200
_SAMPLED_FILES, _SAMPLES_EACH = 4, 24


def describe_run(directory: RunDirectory) -> dict[str, Any]:
    """The `page` of `run.html`."""
    since, status, rows = directory.silent_since(), directory.read_status(), JsonLines(directory.metrics).rows
    timeline = timeline_of(JsonLines(directory.events).rows, time.time() if directory.is_live() else None)
    x_label, metrics = metric_points(rows)
    marks = [(one.step, one.headline) for one in timeline.faults.all[-_MOST_MARKS:] if one.step is not None]
    charts = [curves(title, x_label, series, marks * (x_label == "step")) for title, series in _grouped(metrics)]
    count = max(sum(chart.title in _LEADING for chart in charts), min(len(charts), 2))
    settings = ""
    with contextlib.suppress(OSError):
        settings = directory.config.read_text(errors="replace")
    return {
        "name": directory.location.rpartition("/")[2],
        "location": directory.location,
        "status": status,
        "silence": None if since is None else describe_silence(since, is_live=status.state != "killed"),
        "figures": _figures(rows),
        "leading": charts[:count],
        "others": charts[count:],
        "timeline": timeline,
        "workers": _workers(timeline),
        "time": _time(timeline, metrics if directory.config.exists() else {}),
        "samples": _samples(directory),
        "settings": settings,
    }


def _figures(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """The last leading metrics and failed rewards. A NaN is shown, since an earlier value might look better."""
    last = {name.removeprefix("initial_"): value for row in rows for name, value in flattened(row).items()}
    held_out = max(last, key=_set_number, default="")
    prefix = found[0] if (found := _HELD_OUT.match(held_out)) else "eval_"
    return {
        key: last[key]
        for name in (*_LEADING, "failed")
        for key in (name, prefix + name)
        if key in last and (last[key] is None or is_number(last[key])) and (name in _LEADING or last[key])
    }


def _set_number(name: str) -> int:
    """Which of the run's held-out sets a metric or a file of samples is of, from 1. It is 0 for none."""
    return int(found[1] or 1) if (found := _HELD_OUT.match(name)) else 0


def metric_points(rows: list[dict[str, Any]]) -> tuple[str, dict[str, list[Point]]]:
    """The x axis's label, and each metric's points. They are by step if every row has one, and else by report."""
    stepped, points = all(is_number(row.get("step")) for row in rows), defaultdict(list)
    for number, row in enumerate(rows, 1):
        x = row["step"] if stepped else number
        for name, value in flattened(row).items():
            if is_number(value):
                before = name.startswith("initial_") and _set_number(name.removeprefix("initial_")) > 0
                points[name.removeprefix("initial_") if before else name].append((x - before, value))
    return "step" if stepped else "report", {name: sorted(found) for name, found in points.items()}


def _grouped(metrics: dict[str, list[Point]]) -> list[tuple[str, list[Series]]]:
    """A metric's parts and its held-out values go on its chart. One that never changes gets none."""
    groups = defaultdict[str, list[str]](list)
    for name in sorted(metrics, key=len):
        title = _HELD_OUT.sub("", name).partition("/")[0]
        title = title if title in metrics else name
        if not any(metrics[name] == metrics[other] for other in groups[title]):  # as the only part of a reward
            groups[title].append(name)
    order = {name: place for place, name in enumerate([*reversed(metrics), *reversed(_LEADING)])}
    return [
        (title, [Series(name, metrics[name], n, dots=_set_number(name) > 0) for n, name in enumerate(names)])
        for title in sorted(groups, key=order.__getitem__, reverse=True)
        if (names := groups[title][:_MOST_SERIES]) and title not in ("step", "epoch")
        if title in _LEADING or len({y for name in names for _, y in metrics[name]}) > 1
    ][:_MOST_CHARTS]


def _workers(timeline: Timeline) -> Chart:
    units = {3600: "hours", 60: "minutes", 1: "seconds"}
    unit = next(unit for unit in units if unit * 3 <= timeline.seconds + 3)
    points = [(at / unit, count) for at, count in timeline.workers]
    marks = [(at / unit, one.headline) for at, one in zip(timeline.fault_times, timeline.faults.all, strict=True)]
    axes = Axis.over([0, max(timeline.seconds, 1) / unit]), Axis.over([1, *(count for _, count in points)], whole=True)
    series = [Series("workers", points)]
    return Chart("workers", f"{units[unit]} of running", series, *axes, marks[-_MOST_MARKS:], width=1060, height=170)


def _time(timeline: Timeline, metrics: dict[str, list[Point]]) -> dict[str, float]:
    """Where the time went. Pass only a recipe's `metrics`, since a user's function may mean other things by them."""
    steps, sampling, swarm = (
        sum(y for _, y in metrics.get(name, ())) for name in ("seconds", "sample_seconds", "swarm_seconds")
    )
    parts = {
        "Training": steps - sampling,
        "Sampling and scoring": sampling,
        "Exchanging with the swarm": swarm,
        "Starting workers": timeline.starting,
        "Recovering from failures": timeline.recovering,
        "Resizing": timeline.resizing,
    }
    parts["Evaluating, saving and replaying" if steps else "Running"] = timeline.seconds - sum(parts.values())
    return {name: seconds for name, seconds in parts.items() if seconds > 0}


def _samples(directory: RunDirectory) -> dict[str, list[dict[str, Any]]]:
    """Samples by title: of a few steps spread over the run, the latest first, and of the last evaluation."""
    saved = directory.listing(directory.samples)
    steps, held_out = ([path for path in saved if path.match(f"{kind}-*.jsonl")] for kind in ("step", "eval*"))
    held_out.sort(key=lambda path: (path.stem.partition("-")[2], _set_number(path.name)))
    spread = {steps[n * (len(steps) - 1) // (_SAMPLED_FILES - 1)] for n in range(_SAMPLED_FILES) if steps}
    found = {}
    for path in [*sorted(spread, reverse=True), *held_out[-1:]]:
        kind, _, step = path.stem.partition("-")
        title = f"{'Step' if kind == 'step' else 'Held out, after step'} {step.lstrip('0') or 0}"
        directory.fetch(path)
        found[title] = JsonLines(path).rows[:_SAMPLES_EACH]
    return found
