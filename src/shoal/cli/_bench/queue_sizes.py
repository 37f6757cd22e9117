"""The sizes of the queue's benchmark, and the memory that they need."""

import mmap
from dataclasses import dataclass

_DTYPES = (("float32", 4), ("int64", 8), ("float64", 8), ("int32", 4), ("float16", 2))
_CLIENT_BYTES, _SHARD_BYTES = 600_000_000, 30_000_000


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
