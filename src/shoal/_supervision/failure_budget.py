"""The failure budget: which failures are one incident, and when there have been too many."""

import math
from dataclasses import dataclass
from typing import Literal

from shoal._supervision.exceptions import Raised

_IN_A_ROW = 3
# A run that always dies at one step commits the steps of each replay, and would otherwise go on for ever.
_WITHOUT_NEW_STEP = 10
_SETTLED_S = 1.0
_NODES_TOGETHER_S = 5.0


@dataclass(frozen=True)
class Failure:
    kind: Literal["killed", "node_lost", "crashed", "raised"]
    """`killed` may be anyone's doing. `crashed` is the worker's own: an exit, a segfault, a hang."""
    text: str
    raised: Raised | None = None
    out_of_memory: bool = False
    worker: str = ""
    """Who raised."""


class FailureBudget:
    def __init__(self, max_failures: int | None) -> None:
        self._max = max_failures
        self.count = 0
        self._in_a_row = 0
        self._since_new_step = 0
        self._furthest = -1
        self._incident_at = -math.inf
        self._working_since: float | None = -math.inf

    def progress(self, now: float, step: int | None = None) -> None:
        """Note a committed step, or a report."""
        self._in_a_row = 0
        if self._working_since is None:
            self._working_since = now
        if step is None or step > self._furthest:
            self._since_new_step = 0
            self._furthest = max(self._furthest, -1 if step is None else step)

    def belongs_to_last(self, failure: Failure, now: float, born: float) -> bool:
        """Whether losing a worker that was started at `born` is part of the incident before."""
        if self._working_since is not None and now - self._working_since >= _SETTLED_S:
            return False
        if failure.kind == "node_lost" and now - self._incident_at < _NODES_TOGETHER_S:
            return True
        return failure.kind in ("killed", "node_lost") and born < self._incident_at

    def charge(self, failure: Failure, now: float) -> str | None:
        """Count an incident. Returns why the run must end, if it must."""
        self.count += 1
        self._in_a_row += 1
        self._since_new_step += 1
        self._incident_at, self._working_since = now, None
        if self._max is not None:
            over = 0 <= self._max < self.count
            return f"Failure {self.count} is over the budget of max_failures={self._max}." if over else None
        if failure.kind == "raised":
            return "Training failed."
        if self._in_a_row >= _IN_A_ROW:
            return f"Training failed {self._in_a_row} times in a row without progress."
        if self._since_new_step >= _WITHOUT_NEW_STEP:
            return f"Training failed {self._since_new_step} times without getting past step {self._furthest + 1}."
        return None


def failure_from(error: Exception) -> Failure:
    """For an error that the driver has found, and no worker raised."""
    return Failure("raised", str(error), Raised(type(error).__name__, str(error), ""))


def silence(timeout_s: float) -> Failure:
    """How the eviction of a frozen process reads, after its name."""
    return Failure("killed", f"was evicted after {timeout_s:g} s without a heartbeat")
