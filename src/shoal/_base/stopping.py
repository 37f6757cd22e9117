"""The two ways to stop a run cleanly: a signal, which is put off until the work is saved, and a call of `stop()`."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def deferred_signals(on_signal: Callable[[], None]) -> Iterator[None]:
    """Call `on_signal` for SIGINT, SIGTERM and SIGHUP, and give the first its usual effect after the block."""
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        # A closing terminal sends SIGHUP twice. Slurm sends SIGTERM as a grace time begins, and again as it ends.
        if not (received and (number == signal.SIGHUP or (number == signal.SIGTERM and "SLURM_JOB_ID" in os.environ))):
            received.append(number)
            on_signal()

    before = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            usual = signal.getsignal(number)  # None if it was set outside Python, and cannot be restored
            if usual is not None and (number, usual) != (signal.SIGHUP, signal.SIG_IGN):  # nohup
                before[int(number)] = signal.signal(number, handle)
    try:
        yield
    finally:
        for saved, handler in before.items():
            signal.signal(saved, handler)
    if received:
        if callable(usual := before[received[0]]):
            usual(received[0], None)
        else:
            raise SystemExit(128 + received[0])


def catch_sigterm(handler: Callable[[int, object], None]) -> None:
    """Handles SIGTERM in this process only. Its children, such as a pool's, still die when they get that signal."""
    signal.signal(signal.SIGTERM, handler)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


class StopSwitch:
    """Passes a user's `stop()` on to the running `fit()`, or to the next one if none is running.

    Only the first request is passed on, since a second would mean to stop without saving.
    """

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
