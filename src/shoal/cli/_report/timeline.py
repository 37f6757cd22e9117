"""What a run's events say of its workers, its faults and its time. Time counts only while a driver ran."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from shoal.cli._faults import Faults
from shoal.cli._report.charts import Point, is_number
from shoal.train import FAILURES

_ENDS = ("run_finished", "run_stopped", "run_failed")


@dataclass
class Timeline:
    seconds: float = 0.0
    starting: float = 0.0
    recovering: float = 0.0
    resizing: float = 0.0
    workers: list[Point] = field(default_factory=lambda: [(0, 0)])
    faults: Faults = field(default_factory=Faults)
    fault_times: list[float] = field(default_factory=list)
    """For each fault, how long the run had been running."""

    def count(self, workers: float) -> None:
        self.workers += [(self.seconds, self.workers[-1][1]), (self.seconds, max(workers, 0))]


def timeline_of(events: Iterable[dict[str, Any]], now: float | None) -> Timeline:
    """`now` is given if the run is live."""
    line = Timeline()
    last: float | None = None  # the time of the event before, while a driver runs
    starting_since: float | None = None
    for event in events:
        kind, figures = event.get("event"), {key: value for key, value in event.items() if is_number(value)}
        if "time" not in figures:
            continue
        if kind == "run_started":
            if last is not None:
                line.count(0)
            starting_since = line.seconds
        elif last is not None:
            line.seconds += max(figures["time"] - last, 0)
        last = None if kind in _ENDS else figures["time"]

        line.faults.add(event)
        line.fault_times += [line.seconds] * (len(line.faults.all) - len(line.fault_times))
        if kind in (*FAILURES, "worker_left") and "rank" in figures:
            line.count(line.workers[-1][1] - 1)
        elif kind in ("group_started", "regrouped") and "world_size" in figures:
            line.count(figures["world_size"])
            if starting_since is not None:
                line.starting += line.seconds - starting_since
                starting_since = line.seconds if kind == "group_started" else None
        elif kind == "recovered" and "total_s" in figures:
            starting_since, idle = None, figures["total_s"] - figures.get("first_step_s", 0)
            line.recovering += idle * (event.get("cause") == "failure")
            line.resizing += idle * (event.get("cause") != "failure")
        elif kind in _ENDS:
            line.count(0)
        if kind in ("checkpoint", "rescaled", "group_failed") or (kind in FAILURES and "rank" in figures):
            starting_since = None  # A plain function has no `regrouped`.
    if now is not None and last is not None:
        line.seconds += max(now - last, 0)
    line.count(line.workers[-1][1])
    return line
