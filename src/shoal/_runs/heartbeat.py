"""How a reader tells a frozen driver from a live one, since both hold their directory's lock."""

import contextlib
import os
import threading
import time
from pathlib import Path

from shoal._base import is_locked

_NAME = ".heartbeat"
_BEAT_S = 1.0
_FRESH_S = 5.0
_WATCH_S = 3.0


class Heartbeat:
    """Touches a file in the folder until `stop`. It has its own thread, so a driver in a long callback is alive."""

    def __init__(self, folder: Path) -> None:
        """The caller holds the folder's lock."""
        self._path, self._stopped = folder / _NAME, threading.Event()
        with contextlib.suppress(OSError):  # A full disk must not end the run.
            self._path.touch()
        self._thread = threading.Thread(target=self._beat, name="shoal-heartbeat", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        with contextlib.suppress(OSError):
            if not self._path.stat().st_size:  # or else it is the user's own file
                self._path.unlink()

    def _beat(self) -> None:
        while not self._stopped.wait(_BEAT_S):
            with contextlib.suppress(OSError):
                os.utime(self._path)


def silent_since(folder: Path) -> float | None:
    """The time of the last heartbeat, if a driver holds the folder's lock and has stopped beating.

    The file's time may come from another machine's clock. So a beat that looks old is watched for a few seconds, and
    the driver is silent only if no other comes.
    """
    lock = folder / ".lock"
    try:
        # Earlier releases have no heartbeat. A file that is older than the lock was left by another driver.
        if (last := _changed_at(folder / _NAME)) < _changed_at(lock) or abs(time.time() - last) < _FRESH_S:
            return None
        deadline = time.monotonic() + _WATCH_S
        while is_locked(lock) and _changed_at(folder / _NAME) == last:
            if time.monotonic() >= deadline:
                return last
            time.sleep(_BEAT_S / 10)
    except OSError:  # The driver has ended, or has no heartbeat.
        pass
    return None


def _changed_at(path: Path) -> float:
    with path.open("rb") as file:  # NFS asks its server when a file is opened, but answers `stat` from a cache.
        return os.fstat(file.fileno()).st_mtime
