"""Sends reports to a tracker from a thread, so that a tracker that is slow or down never holds up a run."""

import logging
import queue
import threading
from collections.abc import Callable

_LAST_WAIT_S = 30.0
_QUIET_S = 3.0  # of that wait, before it is announced
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 60.0
_BAD_VALUE = (TypeError, ValueError, OverflowError)

_log = logging.getLogger("shoal")


class TrackerThread:
    """Makes calls in order. A report that fails is tried again, and those after it wait in memory."""

    def __init__(self, tracker: str) -> None:
        self._tracker = tracker
        self._calls: queue.SimpleQueue[tuple[Callable[[], None], bool] | None] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._reports = self._delivered = 0
        self._warned = self._gave_up = False
        self._thread = threading.Thread(target=self._work, name="shoal-tracker", daemon=True)
        self._thread.start()

    def put(self, call: Callable[[], None], *, is_report: bool) -> None:
        self._reports += is_report
        self._calls.put((call, is_report))

    def close(self) -> None:
        """Wait a while for the calls that are left, and warn of the reports that did not arrive."""
        self._closing.set()
        self._calls.put(None)
        self._thread.join(min(_QUIET_S, _LAST_WAIT_S))
        if self._thread.is_alive():
            _log.warning("Waiting up to %g s for %s to take the last reports.", _LAST_WAIT_S, self._tracker)
            self._thread.join(_LAST_WAIT_S)
        self._warned = self._gave_up = True
        if (lost := self._reports - self._delivered) or self._thread.is_alive():
            how = f"did not get {lost} of the reports" if lost else "has not confirmed the last reports"
            _log.warning("%s %s. They are in the run's metrics.jsonl.", self._tracker, how)

    def _work(self) -> None:
        for call, is_report in iter(self._calls.get, None):
            (self._deliver if is_report else self._attempt)(call)

    def _deliver(self, report: Callable[[], None]) -> None:
        """After the run's end, a failed report gets one more attempt. If that fails too, the rest are dropped."""
        pause, is_last_attempt = _FIRST_PAUSE_S, False
        while not self._gave_up:
            if (error := self._attempt(report)) is None or isinstance(error, _BAD_VALUE):
                self._delivered += error is None
                return
            self._gave_up |= is_last_attempt
            is_last_attempt, pause = self._closing.wait(pause), min(2 * pause, _LONGEST_PAUSE_S)

    def _attempt(self, call: Callable[[], None]) -> Exception | None:
        try:
            call()
        except Exception as error:  # A tracker's library may raise anything.
            if not self._warned:
                _log.warning("Cannot write to %s: %s. The run goes on.", self._tracker, str(error).rstrip("."))
            self._warned = True
            return error
        return None
