"""The sizes of the queue's benchmark, and whether this machine can hold them."""

import contextlib
import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_DTYPES = (("float32", 4), ("int64", 8), ("float64", 8), ("int32", 4), ("float16", 2))
_CLIENT_BYTES, _SHARD_BYTES = 600_000_000, 30_000_000
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For each version of control groups: the limit's file, the usage's file, and the prefix in `memory.stat`.
_GROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


@dataclass(frozen=True)
class Size:
    rows: int
    length: int
    fields: int

    @property
    def dtypes(self) -> list[tuple[str, int]]:
        """Each field's dtype, with the bytes of one element."""
        return [_DTYPES[field % len(_DTYPES)] for field in range(self.fields)]

    @property
    def bytes(self) -> int:
        return self.rows * self.length * sum(width for _, width in self.dtypes)

    @property
    def capacity_bytes(self) -> int:
        """A queue lets readers map half of its capacity, and copies beyond that."""
        return 2 * self.bytes

    def memory_needed(self, shards: int, transport: str) -> int:
        """For the source, the queue, the result unless that is the queue's own pages, and the processes."""
        copies = 2 if transport == "auto" and mmap.PAGESIZE == 4096 else 3
        return round(1.02 * copies * self.bytes) + _CLIENT_BYTES + shards * _SHARD_BYTES


SIZES = {
    "debug": Size(32, 128, 2),
    "tiny": Size(64, 1024, 4),
    "small": Size(512, 12800, 4),
    "medium": Size(1024, 65536, 4),
    "large": Size(2048, 128000, 5),
    "xlarge": Size(4096, 128000, 5),
    "huge": Size(4096, 128000, 10),
}


def available_memory() -> int:
    """The bytes that can be had without swapping, on this machine and within its container's limits."""
    import psutil

    return max(min([psutil.virtual_memory().available, *_room_in_groups()]), 0)


def _room_in_groups() -> Iterator[int]:
    """What is left under the limit of each control group that this process is in, however indirectly."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller in _GROUP_FILES:
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):  # not mounted here, or a limit of "max"
                    yield _room(_GROUPS / controller / group, *_GROUP_FILES[controller])


def _room(group: Path, limit: str, usage: str, prefix: str) -> int:
    room = int((group / limit).read_text()) - int((group / usage).read_text())
    counters = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
    return room + sum(int(counters.get(f"{prefix}{cache}", 0)) for cache in ("active_file", "inactive_file"))
