"""One driver for a directory: its lock, and the heartbeat by which a reader tells a frozen driver from a live one.

On some of the file systems of Slurm clusters, such as GPFS, a lock holds only on its own machine. So a driver on
Slurm also writes its host's name into the lock's file, and other hosts go by its heartbeat too.
"""

import contextlib
import logging
import os
import re
import socket
import threading
import time
from pathlib import Path
from typing import IO

from shoal._base import is_locked, try_lock
from shoal.errors import RunDirectoryError

LOCK, HEARTBEAT = ".lock", ".heartbeat"
HOLDER = re.compile(rb"\d+|(\d+ on \S+\n)+")
"""What a driver writes into the lock's file."""

_BEAT_S = 1.0
_FRESH_S = 5.0
_WATCH_S = 3.0
_LEASE_S = 30.0  # for how long after its last heartbeat a driver on another host counts as live
_PATIENCE_S = 0.5  # `is_locked` holds the lock for an instant
_SETTLE_S = 0.2  # of drivers that write their names at once, the last wins


class LockedError(RunDirectoryError):
    """Another driver is live in the directory."""


def take_lock(file: IO[str], what: str, location: str, *, across_hosts: bool) -> None:
    """Locks a file that is open for appending, or raises. `what` is "run" or "sweep", for the error."""
    folder, deadline = Path(file.name).parent, time.monotonic() + _PATIENCE_S
    while not (is_ours := try_lock(file)) and time.monotonic() < deadline:
        time.sleep(0.02)
    if is_ours and not _beats_again_elsewhere(folder):
        holder = f"{os.getpid()} on {socket.gethostname()}" if across_hosts else str(os.getpid())
        file.truncate(0)
        os.write(file.fileno(), holder.encode() + b"\n" * across_hosts)
        if not across_hosts:
            return
        os.fsync(file.fileno())
        time.sleep(_SETTLE_S)
        if holder_of(folder) == holder:
            return
    raise LockedError(
        f"A {what} is already live in {location} (process {holder_of(folder) or '?'}). "
        "Stop it first, or use another directory."
    )


def holder_of(folder: Path) -> str:
    """The driver that holds the folder's lock, or that held it last."""
    try:
        return (folder / LOCK).read_text(errors="replace").strip().rpartition("\n")[2]
    except OSError:
        return ""


def has_driver(folder: Path) -> bool:
    return is_locked(folder / LOCK) or _fresh_beat_elsewhere(folder) is not None


def _fresh_beat_elsewhere(folder: Path) -> float | None:
    """The time of the last heartbeat of a driver on another host, while that still counts as live."""
    if holder_of(folder).partition(" on ")[2] not in ("", socket.gethostname()):
        for name in (HEARTBEAT, LOCK):  # A driver that has only just taken the lock has no heartbeat yet.
            with contextlib.suppress(OSError):
                last = _changed_at(folder / name)
                if abs(time.time() - last) < (_LEASE_S if name == HEARTBEAT else 2 * _BEAT_S):
                    return last
    return None


def _beats_again_elsewhere(folder: Path) -> bool:
    """Waits until a driver on another host has shown that it is live, or no longer counts as live."""
    first, warn_at = _fresh_beat_elsewhere(folder), time.monotonic() + _WATCH_S
    while (last := _fresh_beat_elsewhere(folder)) is not None and last == first:
        if time.monotonic() > warn_at:
            warn_at += 2 * _LEASE_S
            text = "Waiting for up to %g s to be sure that process %s has ended."
            logging.getLogger("shoal").warning(text, _LEASE_S, holder_of(folder))
        time.sleep(_BEAT_S / 10)
    return last is not None


class Heartbeat:
    """Touches a file in the folder until `stop`. It has its own thread, so a driver in a long callback is alive."""

    def __init__(self, folder: Path) -> None:
        """The caller holds the folder's lock."""
        self._path, self._stopped = folder / HEARTBEAT, threading.Event()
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
    lock = folder / LOCK
    try:
        # Earlier releases have no heartbeat. A file that is older than the lock was left by another driver.
        if (last := _changed_at(folder / HEARTBEAT)) < _changed_at(lock) or abs(time.time() - last) < _FRESH_S:
            return None
        deadline = time.monotonic() + _WATCH_S
        while has_driver(folder) and _changed_at(folder / HEARTBEAT) == last:
            if time.monotonic() >= deadline:
                return last
            time.sleep(_BEAT_S / 10)
    except OSError:  # The driver has ended, or has no heartbeat.
        pass
    return None


def _changed_at(path: Path) -> float:
    with path.open("rb") as file:  # NFS asks its server when a file is opened, but answers `stat` from a cache.
        return os.fstat(file.fileno()).st_mtime
