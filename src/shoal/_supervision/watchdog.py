"""When a process counts as frozen, or as hung. The time is passed in, so no clock is here."""

import math
from dataclasses import dataclass

from shoal._supervision.failure_budget import Failure

_FIRST_BEAT_S = 30.0  # A new process has at least this long to send its first message.
_START_UP_FACTOR = 10


@dataclass
class ProgressTimer:
    """The rule for a process, or a group of them, that sends heartbeats but does no work."""

    at: float = 0.0
    """When it last made progress."""
    steady: bool = False
    """False during start-up and recovery, which get ten times as long as a step."""

    def limit_s(self, step_timeout_s: float) -> float:
        return step_timeout_s if self.steady else step_timeout_s * _START_UP_FACTOR

    def is_hung(self, now: float, step_timeout_s: float) -> bool:
        return now - self.at >= self.limit_s(step_timeout_s)


class Watchdog:
    """One process's deadlines. The `Supervisor` tells it of signs of life, and the process's owner acts on them."""

    def __init__(self, heartbeat_timeout_s: float) -> None:
        self._timeout, self._progress_count = heartbeat_timeout_s, 0
        self.heard_at: float | None = None
        self.frozen_at = math.inf
        """When it counts as frozen, unless a message comes first."""
        self.kill_at = math.inf
        """Its owner sets this on telling it to stop, and kills it if it has not stopped by then."""
        self.progress = ProgressTimer()

    def started(self, now: float) -> None:
        if self.heard_at is None:
            self.frozen_at = now + max(self._timeout, _FIRST_BEAT_S)

    def heard(self, now: float) -> None:
        self.heard_at, self.frozen_at = now, now + self._timeout

    def beat(self, now: float, progress_count: int) -> bool:
        """Take the count in a heartbeat, which rises while the process works. Returns whether it has risen."""
        if risen := progress_count != self._progress_count:
            self._progress_count, self.progress.at = progress_count, now
        return risen

    def retire(self, kill_at: float = math.inf) -> None:
        """Expect no more heartbeats, since the process is on its way out."""
        self._timeout, self.frozen_at, self.kill_at = math.inf, math.inf, kill_at

    def frozen_failure(self) -> Failure:
        return Failure("killed", f"was evicted after {self._timeout:g} s without a heartbeat")
