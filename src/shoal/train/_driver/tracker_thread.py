"""Sends reports to a tracker from a thread, so that one that is slow or down never holds up a run."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

_LAST_WAIT_S = 30.0
_QUIET_S = 3.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 60.0
_BAD_VALUE = (TypeError, ValueError, OverflowError)

_log = logging.getLogger("shoal")


class _Call(NamedTuple):
    make: Callable[[], None]
    is_report: bool


class Outbox:
    """Makes calls in order. A report that fails is tried again, and those after it wait in memory."""

    def __init__(self, tracker: str) -> None:
        self._closing = threading.Event()
        self._tracker = tracker
        self._lock = threading.Lock()
        self._calls: deque[_Call] = deque()
        self._thread: threading.Thread | None = None
        self._lost = 0
        self._warned = False

    def put(self, make: Callable[[], None], *, is_report: bool) -> None:
        with self._lock:
            self._calls.append(_Call(make, is_report))
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="shoal-tracker", daemon=True)
                self._thread.start()

    def close(self) -> None:
        """Wait a while for the calls that are left, and warn of the reports that did not arrive."""
        self._closing.set()
        if (thread := self._thread) is not None:
            thread.join(min(_QUIET_S, _LAST_WAIT_S))
            if thread.is_alive():
                _log.warning("Waiting up to %g s for %s to take the last reports.", _LAST_WAIT_S, self._tracker)
                thread.join(_LAST_WAIT_S)
        with self._lock:
            stuck, self._warned = bool(self._calls), True
            self._drop_reports()
        if self._lost or stuck:
            how = f"did not get {self._lost} of the reports" if self._lost else "has not confirmed the last reports"
            _log.warning("%s %s. They are in the run's metrics.jsonl.", self._tracker, how)

    def _work(self) -> None:
        pause, failed = _FIRST_PAUSE_S, None
        while call := self._next():
            last_attempt = self._closing.is_set() and call is failed
            try:
                call.make()
            except Exception as error:  # a tracker's library may raise anything
                if not self._warned:
                    _log.warning("Cannot write to %s: %s. The run goes on.", self._tracker, str(error).rstrip("."))
                self._warned = True
                if call.is_report and isinstance(error, _BAD_VALUE):
                    self._lost += 1
                elif call.is_report and last_attempt:
                    with self._lock:
                        self._drop_reports()
                elif call.is_report:
                    self._closing.wait(pause)
                    pause, failed = min(2 * pause, _LONGEST_PAUSE_S), call
                    continue
            else:
                pause = _FIRST_PAUSE_S
            with self._lock:
                if self._calls and self._calls[0] is call:
                    self._calls.popleft()

    def _next(self) -> _Call | None:
        with self._lock:
            if self._calls:
                return self._calls[0]
            self._thread = None
            return None

    def _drop_reports(self) -> None:
        self._lost += sum(call.is_report for call in self._calls)
        self._calls = deque(call for call in self._calls if not call.is_report)
