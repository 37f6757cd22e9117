"""A folder that only its owner can enter, and that is removed however its process ends."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from shoal._base import is_locked, try_lock

_PREFIX, _LOCK = "shoal-vllm-", "lock"
# The shell leaves a process behind, outside our tree and our group. It waits until our end of a pipe is closed.
_REMOVER = 'trap "" TERM INT HUP; exec 3<&0; (read -r _ <&3; rm -rf -- "$1" || { sleep 1; rm -rf -- "$1"; }) &'


class PrivateFolder:
    def __init__(self, parent: Path) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        theirs, self._pipe = os.pipe()
        command, nowhere = ["/bin/sh", "-c", _REMOVER, "sh", str(self.path)], subprocess.DEVNULL
        subprocess.run(command, stdin=theirs, stdout=nowhere, stderr=nowhere, start_new_session=True, check=True)
        os.close(theirs)
        # The file gets its name only once it is locked, so that no other process takes the folder for abandoned.
        self._lock = (self.path / f"new-{_LOCK}").open("w")
        try_lock(self._lock)
        Path(self._lock.name).rename(self.path / _lock_name())
        _remove_abandoned(parent)

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._lock.close()
        os.close(self._pipe)


def _lock_name() -> str:
    """In a shared folder, another host's lock may not be visible here. So each host judges only its own folders."""
    return f"{_LOCK}-{os.uname().nodename}"


def _remove_abandoned(parent: Path) -> None:
    """A scheduler may kill all of a job's processes at once, and with them the one that would have cleaned up."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # It is another user's.
            if (folder / _lock_name()).exists() and not is_locked(folder / _lock_name()):
                shutil.rmtree(folder)
