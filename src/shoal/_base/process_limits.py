"""The limits on this process: how much memory it can still get, and how many files it may open."""

import contextlib
import resource
from collections.abc import Callable, Iterator
from pathlib import Path

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For each version of control groups: the limit's file, the usage's file, and the prefix in `memory.stat`.
_GROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def available_memory() -> int:
    """The bytes that can be had without swapping, on this machine and within its container's limits."""
    import psutil

    return max(min([psutil.virtual_memory().available, *_of_groups(_room)]), 0)


def total_memory() -> int:
    """The bytes that could be had if nothing else ran here, with swapping."""
    import psutil

    limits = _of_groups(lambda group, limit, *_: int((group / limit).read_text()))
    return min([psutil.virtual_memory().total, *limits]) + psutil.swap_memory().total


def _of_groups(read: Callable[[Path, str, str, str], int]) -> Iterator[int]:
    """A figure for each control group with a limit that this process is in, however indirectly."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller in _GROUP_FILES:
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):  # not mounted here, or a limit of "max"
                    yield read(_GROUPS / controller / group, *_GROUP_FILES[controller])


def _room(group: Path, limit: str, usage: str, prefix: str) -> int:
    room = int((group / limit).read_text()) - int((group / usage).read_text())
    counters = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
    return room + sum(int(counters.get(f"{prefix}{cache}", 0)) for cache in ("active_file", "inactive_file"))


def allow_many_open() -> None:
    """Raises the limit on open files, which is usually 1,024. Each connection counts as one."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
