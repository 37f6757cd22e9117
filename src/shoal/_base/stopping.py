"""Passing a user's `stop()` on to the run or the sweep that `fit()` has in hand."""

import contextlib
from collections.abc import Callable, Iterator


class StopSwitch:
    """It passes on one request for each `fit()`, since a second would mean not to save. An early one is kept."""

    def __init__(self) -> None:
        self._asked = False
        self._request_stop: Callable[[], None] | None = None

    def stop(self) -> None:
        if not self._asked:
            self._asked = True
            if (request_stop := self._request_stop) is not None:
                request_stop()

    @contextlib.contextmanager
    def calling(self, request_stop: Callable[[], None]) -> Iterator[None]:
        self._request_stop = request_stop
        try:
            if self._asked:
                request_stop()
            yield
        finally:
            self._request_stop, self._asked = None, False
