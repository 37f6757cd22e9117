"""Sends each event of a run or a sweep to `events.jsonl`, the "shoal" logger and the callbacks."""

import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from shoal._base import JsonLines
from shoal._runs.callback import Callback

_log = logging.getLogger("shoal")


class EventLog:
    def __init__(self, path: Path, callbacks: Sequence[Callback]) -> None:
        self.callback_error: Exception | None = None
        self._events, self._callbacks = JsonLines(path), callbacks

    def tell(self, call: Callable[[Callback], None]) -> None:
        for callback in self._callbacks:
            try:
                call(callback)
            except Exception as error:  # `fit()` raises it, once all is saved
                self.callback_error = self.callback_error or error

    def log(self, event: str, text: str, warning: bool = False, **fields: Any) -> None:
        row = {"time": round(time.time(), 3), "event": event, "message": text, **fields}
        self._events.append(row)
        _log.log(logging.WARNING if warning else logging.INFO, "%s", text, extra={"event": event})
        self.tell(lambda callback: callback.on_event(dict(row)))

    def flush(self) -> None:
        if warning := self._events.flush():
            _log.warning("%s", warning)
