"""A node's copies of the driver's folders. Its workers share them, and one that nobody holds is removed."""

import contextlib
import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from shoal._base import cache_folder, try_lock


@contextlib.contextmanager
def held_copy(key: str, fill: Callable[[Path], None], on_wait: Callable[[], None]) -> Iterator[Path]:
    """Yields this node's copy of a folder. Of the workers that ask at once, one calls `fill` and the others wait."""
    entry = cache_folder() / "copies" / key
    with _hold(entry):
        with (entry / "filling").open("a") as turn:
            while not try_lock(turn):
                on_wait()
                time.sleep(0.02)
            if not (entry / "files").exists():
                remove_unheld()
                shutil.rmtree(entry / "partial", ignore_errors=True)
                (entry / "partial").mkdir()
                fill(entry / "partial")
                (entry / "partial").rename(entry / "files")
        yield entry / "files"


def remove_unheld() -> None:
    for entry in (cache_folder() / "copies").glob("*"):
        with contextlib.suppress(OSError), (entry / "held").open("a") as lock:
            if try_lock(lock) and _is_current(lock):
                shutil.rmtree(entry.rename(entry.with_name(f"trash-{uuid.uuid4().hex}")))


def _hold(entry: Path) -> IO[str]:
    while True:
        entry.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack, contextlib.suppress(FileNotFoundError):
            lock = stack.enter_context((entry / "held").open("a+"))
            fcntl.flock(lock, fcntl.LOCK_SH)
            if _is_current(lock):  # else it was being removed
                stack.pop_all()
                return lock


def _is_current(lock: IO[str]) -> bool:
    return os.path.samestat(os.fstat(lock.fileno()), Path(lock.name).stat())
