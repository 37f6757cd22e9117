"""When a process counts as frozen, or as hung. The time is passed in, so no clock is here."""

import copy
import math
from dataclasses import dataclass

from shoal._supervision.failure_budget import Failure
from shoal._supervision.pulse import Pulse

_FIRST_BEAT_S = 30.0  # A new process has at least this long to send its first message.
_START_UP_FACTOR = 10
_SHORTEST_LIMIT_S = 90.0
_MARGIN = 10
_MOST_DOUBLINGS = 30


@dataclass
class ProgressTimer:
    """When a process, or a group of them, last got something done."""

    at: float = 0.0
    steady: bool = False
    """False during start-up and recovery, which get ten times as long as a step."""


@dataclass
class _Experience:
    is_learnt: bool = False
    longest_silence_s: float = 0.0


class HangLimit:
    """The rule for a process that sends heartbeats but does no work. Processes that do the same job share one.

    Without a timeout of the user's, it is ten times the longest silence that has ended well, and at least 90 s.
    """

    def __init__(self, step_timeout_s: float | None) -> None:
        self._timeout = step_timeout_s
        self._experience, self._hangs = _Experience(), 0

    def sibling(self) -> "HangLimit":
        """The limit of a similar job, such as another trial. The two learn together, but each doubles by itself."""
        return copy.copy(self)

    def seconds(self, timer: ProgressTimer) -> float:
        learnt = max(_SHORTEST_LIMIT_S, _MARGIN * self._experience.longest_silence_s) * 2.0**self._hangs
        limit = self._timeout or (learnt if self._experience.is_learnt else math.inf)
        return limit if timer.steady else limit * _START_UP_FACTOR

    def is_reached(self, timer: ProgressTimer, now: float) -> bool:
        return now - timer.at >= self.seconds(timer)

    def describe(self, timer: ProgressTimer) -> str:
        source = "a limit learnt from the run" if self._timeout is None else f"step_timeout_s={self._timeout:g}"
        return f"{round(self.seconds(timer), 1):g} s ({source})"

    def counts(self, pulse: Pulse) -> bool:
        """Whether the pulse's signs of work are progress. A timeout of the user's holds whatever the process does."""
        return pulse.working and self._timeout is None

    def restart(self, timer: ProgressTimer, now: float) -> None:
        """There has been progress, so the silence before it was no hang."""
        silence_s = (now - timer.at) / (1 if timer.steady else _START_UP_FACTOR)
        self._experience.longest_silence_s, timer.at = max(self._experience.longest_silence_s, silence_s), now

    def got_further(self) -> None:
        """The job has a result that it has not had before. Until its first, nothing is known, and there is no limit."""
        self._experience.is_learnt, self._hangs = True, 0

    def evicted(self) -> None:
        """It may only have been waiting, so the limit doubles until the job gets further."""
        self._hangs = min(self._hangs + 1, _MOST_DOUBLINGS)


class Watchdog:
    """One process's deadlines. The `Supervisor` tells it of signs of life, and the process's owner acts on them."""

    def __init__(self, heartbeat_timeout_s: float) -> None:
        self._timeout, self._marks = heartbeat_timeout_s, 0
        self.heard_at: float | None = None
        self.frozen_at = math.inf
        """When it counts as frozen, unless a message comes first."""
        self.kill_at = math.inf
        """Its owner sets this on telling it to stop, and kills it if it has not stopped by then."""
        self.progress = ProgressTimer()
        self.stack = ""
        """Where the process is, once it has gone a few heartbeats without a mark."""

    def started(self, now: float) -> None:
        if self.heard_at is None:
            self.frozen_at = now + max(self._timeout, _FIRST_BEAT_S)

    def heard(self, now: float) -> None:
        self.heard_at, self.frozen_at = now, now + self._timeout

    def beat(self, pulse: Pulse, limit: HangLimit) -> bool:
        """Take a heartbeat's pulse. Returns whether it shows progress. The owner restarts the timer that it watches."""
        marked, self._marks = pulse.marks != self._marks, pulse.marks
        self.stack = "" if marked else pulse.stack or self.stack
        return marked or limit.counts(pulse)

    def retire(self, kill_at: float = math.inf) -> None:
        """Expect no more heartbeats, since the process is on its way out."""
        self._timeout, self.frozen_at, self.kill_at = math.inf, math.inf, kill_at

    def frozen_failure(self) -> Failure:
        return Failure("killed", f"was evicted after {self._timeout:g} s without a heartbeat")


class LoneWatchdog:
    """Watches the progress of a process that is in no group: one of a stage, or a trial. It holds up only itself."""

    def __init__(self, watchdog: Watchdog, limit: HangLimit, now: float) -> None:
        """Make it at the process's first message."""
        self._watchdog, self._limit, self._reminded_at = watchdog, limit, now
        self.timer = ProgressTimer(now)

    def beat(self, pulse: Pulse, now: float) -> None:
        if self._watchdog.beat(pulse, self._limit):
            self.progressed(now)

    def progressed(self, now: float) -> None:
        """A silence during start-up is learnt in full, since the first piece of work is a part of the start-up."""
        self._limit.restart(ProgressTimer(self.timer.at, steady=True), now)
        self.timer.at = now

    def hang(self, now: float) -> Failure | None:
        """The failure, if the process has hung. Its owner must then kill it."""
        if not self._limit.is_reached(self.timer, now):
            return None
        text = f"made no progress for {self._limit.describe(self.timer)}, and was evicted"
        self._limit.evicted()
        return Failure("hung", text, stack=self._watchdog.stack)

    def reminder(self, now: float, every_s: float) -> str | None:
        """A warning of a long silence, to follow the process's name. The limit may be far off, or unknown as yet."""
        if now - max(self.timer.at, self._reminded_at) < every_s:
            return None
        self._reminded_at = now
        return f"has done nothing for {now - self.timer.at:.0f} s. Waiting for it."
