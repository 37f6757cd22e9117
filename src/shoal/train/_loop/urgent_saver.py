"""Saving the last committed step in the middle of the next, for a notice that may be shorter than a step."""

import threading
from collections.abc import Callable

from shoal.train import _messages as m
from shoal.train._worker import ControllerLink


class UrgentSaver:
    """Between `allow` and `forbid`, a thread answers a `Save`, even if the main thread is deep in a micro-batch."""

    def __init__(self, controller: ControllerLink, save: Callable[[list[int]], None]) -> None:
        self._controller, self._save = controller, save
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self.is_allowed = False

    def allow(self) -> None:
        self.is_allowed, self._controller.on_save = True, self._start_if_asked
        self._start_if_asked()

    def forbid(self) -> None:
        """This waits for a save that is under way, which reads the live state."""
        with self._lock:
            self.is_allowed, self._controller.on_save = False, lambda: None
            thread, self._thread = self._thread, None
        if thread is not None:
            thread.join()

    def _start_if_asked(self) -> None:
        with self._lock:
            if self.is_allowed and self._thread is None and (order := self._controller.take(m.Save)):
                self._thread = threading.Thread(target=self._save, args=[order.shards], name="shoal-save", daemon=True)
                self._thread.start()
