"""How a process failed, which failures are one incident, and when there have been too many."""

import math
import signal
from dataclasses import dataclass
from typing import Any, Literal

from shoal._supervision.exceptions import Raised
from shoal.cluster import Exited
from shoal.errors import ClusterError

_IN_A_ROW = 3
# A run that always dies at one step commits the steps of each replay, and would otherwise go on for ever.
_WITHOUT_NEW_STEP = 10
_INCIDENT_OVER_S = 1.0  # of work after a failure
_NODES_TOGETHER_S = 5.0


@dataclass(frozen=True)
class Failure:
    kind: Literal["killed", "node_lost", "crashed", "hung", "corrupt", "raised"]
    """Anyone may have `killed` the process. One that `crashed` did so itself, by an exit or a segfault."""
    text: str
    raised: Raised | None = None
    out_of_memory: bool = False
    worker: str = ""
    """The name of the process that raised."""
    stack: str = ""
    """Where a process that hung was, if it could say."""

    @property
    def cause(self) -> str:
        return "out_of_memory" if self.out_of_memory else self.kind

    @property
    def fields(self) -> dict[str, Any]:
        """Those of the event that records it."""
        return {"cause": self.cause, "stack": self.stack} if self.stack else {"cause": self.cause}


def failure_from(error: Exception) -> Failure:
    """The failure for an error that the driver has found itself."""
    return Failure("raised", str(error), Raised(type(error).__name__, str(error), ""))


def failure_of(exited: Exited, memory_advice: str) -> Failure | None:
    """The failure that an exit stands for, with a text that follows the process's name. None for a preemption."""
    if exited.cause == "cannot_start":
        raise ClusterError(f"Workers cannot start. {exited.detail}")
    if exited.cause == "node_lost":
        return Failure("node_lost", f"was lost: {exited.detail}")
    if exited.cause == "out_of_memory":
        text = f"was killed because its host ran out of memory. {memory_advice.rstrip('.')}"
        return Failure("killed", text, out_of_memory=True)
    if exited.code == -signal.SIGTERM:  # It had no time to set its handler.
        return None
    if exited.code >= 0:
        return Failure("crashed", f"exited with status {exited.code}{exited.detail}")
    names = {number.value: number.name for number in signal.Signals}
    text = f"was killed by {names.get(-exited.code, f'signal {-exited.code}')}{exited.detail}"
    return Failure("killed" if exited.code == -signal.SIGKILL else "crashed", text)


class FailureBudget:
    def __init__(self, max_failures: int | None) -> None:
        self._max = max_failures
        self._count = 0
        self._in_a_row = 0
        self._since_new_step = 0
        self._furthest = -1
        self._incident_at = -math.inf
        self._working_since: float | None = -math.inf

    def progress(self, now: float, step: int | None = None) -> bool:
        """Note a committed step, or a report. Returns whether the run has never been this far.

        `step` counts from 0, and goes back at a restart. Without one, all progress is new.
        """
        self._in_a_row = 0
        if self._working_since is None:
            self._working_since = now
        if is_new := step is None or step > self._furthest:
            self._since_new_step = 0
            self._furthest = max(self._furthest, -1 if step is None else step)
        return is_new

    def belongs_to_last(self, failure: Failure, now: float, started_at: float) -> bool:
        """Whether the loss of a process that was started at that time is part of the previous incident."""
        if self._working_since is not None and now - self._working_since >= _INCIDENT_OVER_S:
            return False
        if failure.kind == "node_lost" and now - self._incident_at < _NODES_TOGETHER_S:
            return True
        return failure.kind in ("killed", "node_lost") and started_at < self._incident_at

    def charge(self, failure: Failure, now: float) -> str | None:
        """Count an incident. Returns why the run must end, if it must."""
        self._count += 1
        self._in_a_row += 1
        self._since_new_step += 1
        self._incident_at, self._working_since = now, None
        if self._max is not None:
            over = 0 <= self._max < self._count
            return f"Failure {self._count} is over the budget of max_failures={self._max}." if over else None
        if failure.kind == "raised":
            return "Training failed."
        if self._in_a_row >= _IN_A_ROW:
            return f"Training failed {self._in_a_row} times in a row without progress."
        if self._since_new_step >= _WITHOUT_NEW_STEP:
            return f"Training failed {self._since_new_step} times without getting past step {self._furthest + 1}."
        return None
