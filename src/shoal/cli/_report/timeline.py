"""What a run's events say of its workers, its failures and its time. Time counts only while a driver ran."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from shoal.cli._report.charts import Point, is_number
from shoal.train import FAILURES

_ENDS = ("run_finished", "run_stopped", "run_failed")


@dataclass
class Failure:
    at: float
    step: int | None
    text: str
    pause: float | None = None
    """From the last sign of life to the next progress. Failures that share a recovery all have the whole of it."""
    redone: int | None = None
    """Committed steps that were replayed."""


@dataclass
class Timeline:
    seconds: float = 0.0
    starting: float = 0.0
    recovering: float = 0.0
    resizing: float = 0.0
    workers: list[Point] = field(default_factory=lambda: [(0, 0)])
    failures: list[Failure] = field(default_factory=list)

    def count(self, workers: float) -> None:
        self.workers += [(self.seconds, self.workers[-1][1]), (self.seconds, max(workers, 0))]


def timeline_of(events: Iterable[dict[str, Any]], now: float | None) -> Timeline:
    """`now` is given if the run is live."""
    line, open_failures = Timeline(), list[Failure]()
    last: float | None = None  # the time of the event before, while a driver runs
    starting_since: float | None = None
    for event in events:
        kind, figures = event.get("event"), {key: value for key, value in event.items() if is_number(value)}
        if "time" not in figures:
            continue
        if kind == "run_started":
            if last is not None:
                line.failures.append(Failure(line.seconds, None, "The driver was killed, and the run was resumed."))
                line.count(0)
            open_failures, starting_since = [], line.seconds
        elif last is not None:
            line.seconds += max(figures["time"] - last, 0)
        last = None if kind in _ENDS else figures["time"]

        step = int(figures["step"]) if "step" in figures else None
        if kind in FAILURES or kind == "stage_lost":
            line.failures.append(failure := Failure(line.seconds, step, str(event.get("message"))))
            if kind == "group_failed" or "rank" in figures:  # or else it was in no group, and held nothing up
                open_failures.append(failure)
        if kind in (*FAILURES, "worker_left") and "rank" in figures:
            line.count(line.workers[-1][1] - 1)
        elif kind in ("group_started", "regrouped") and "world_size" in figures:
            line.count(figures["world_size"])
            if starting_since is not None:
                line.starting += line.seconds - starting_since
                starting_since = line.seconds if kind == "group_started" else None
            for failure in open_failures if kind == "regrouped" else ():
                failure.redone = max((failure.step or 0) - (step or 0), 0)
        elif kind == "recovered" and "total_s" in figures:
            starting_since, idle = None, figures["total_s"] - figures.get("first_step_s", 0)
            line.recovering += idle * (event.get("cause") == "failure")
            line.resizing += idle * (event.get("cause") != "failure")
            while open_failures:
                open_failures.pop().pause = figures["total_s"]
        elif kind in _ENDS:
            line.count(0)
        if open_failures or kind in ("checkpoint", "rescaled"):  # a plain function has no `regrouped`
            starting_since = None
    if now is not None and last is not None:
        line.seconds += max(now - last, 0)
    line.count(line.workers[-1][1])
    return line
