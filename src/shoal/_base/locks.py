"""The file lock that a directory's one writer holds. The kernel releases it when that process dies."""

import fcntl
import os
import time
from pathlib import Path
from typing import IO

from shoal.errors import RunDirectoryError

_PATIENCE_S = 0.5  # `is_locked` holds the lock for an instant


def try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def take_lock(file: IO[str], what: str, location: str) -> None:
    """Locks a file that is open for appending, or raises. `what` is "run" or "sweep", for the error."""
    deadline = time.monotonic() + _PATIENCE_S
    while not try_lock(file):
        if time.monotonic() > deadline:
            raise RunDirectoryError(
                f"A {what} is already live in {location} (process {Path(file.name).read_text() or '?'}). "
                "Stop it first, or use another directory."
            )
        time.sleep(0.02)
    file.truncate(0)
    os.write(file.fileno(), str(os.getpid()).encode())


def release_lock(file: IO[str]) -> None:
    """Unlocks the file. Closing it is not enough if this process has forked."""
    fcntl.flock(file, fcntl.LOCK_UN)


def is_locked(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (FileNotFoundError, NotADirectoryError):
        pass
    return False
