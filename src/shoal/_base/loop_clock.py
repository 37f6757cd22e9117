"""The time by which an event loop judges other processes."""

import time

_LONGEST_TURN_S = 0.5


class LoopClock:
    """A long turn of the loop is this process's own delay, so it counts as a short one, and is held against nobody."""

    def __init__(self) -> None:
        self._ticked_at = time.monotonic()

    def tick(self) -> float:
        """The seconds that count since the last call."""
        before, self._ticked_at = self._ticked_at, time.monotonic()
        return min(self._ticked_at - before, _LONGEST_TURN_S)
