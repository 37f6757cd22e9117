"""The clock by which an event loop decides that another process has been silent for too long."""

import time

_LONGEST_TURN_S = 0.5


class SilenceClock:
    """Counts a long turn of the loop as a short one, so that this process's own delay does not time others out."""

    def __init__(self) -> None:
        self._ticked_at = time.monotonic()

    def tick(self) -> float:
        """Returns the seconds since the last call, up to half a second."""
        before, self._ticked_at = self._ticked_at, time.monotonic()
        return min(self._ticked_at - before, _LONGEST_TURN_S)
