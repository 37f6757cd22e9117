"""Keeps track of the free parts of one shard's address space. Any part of an allocation may be freed by itself."""

import itertools

from shoal.queue._protocol import PAGE

_TRIES = 8  # how many holes of each bin are looked at
_MIN_TRIM_BYTES = 1 << 16


class Allocator:
    """Every call takes constant time, which for `take_trimmable` is amortised over the calls of `free`."""

    def __init__(self, start: int, size: int) -> None:
        self.used = 0
        self._start, self._end = start, start + size
        self._top = start  # nothing above this is in use
        self._high_water = start  # nothing above this has ever been
        self._sizes: dict[int, int] = {}  # each hole's size, by its start
        self._starts: dict[int, int] = {}  # each hole's start, by its end
        self._bins: list[dict[int, None]] = [{} for _ in range(64)]  # holes' starts, by the bit length of their size
        self._freed = 0  # bytes freed since the last trim

    @property
    def touched(self) -> int:
        """How many bytes have ever been used."""
        return self._high_water - self._start

    def allocate(self, size: int, phase: int | None = None) -> int | None:
        """Return an offset, or None if there is no room. With `phase`, the offset is that many bytes into a page."""
        if not size:
            return self._start
        if (start := self._find_hole(size, phase)) is not None:
            end = start + self._remove_hole(start)
        elif (end := _align(self._top, phase) + size) <= self._end:
            start = self._top
            self._top, self._high_water = end, max(self._high_water, end)
        else:
            return None
        offset = _align(start, phase)
        self.used += size
        self._add_hole(offset + size, end)
        self._add_hole(start, offset)
        return offset

    def free(self, offset: int, size: int, *, trimmed: bool = False) -> None:
        self.used -= size
        self._freed += 0 if trimmed else size
        self._add_hole(offset, offset + size)

    def take_trimmable(self, tolerated: int) -> list[tuple[int, int]]:
        """If over `tolerated` bytes may be idle, allocate the larger holes, for the caller to trim and free again."""
        if min(self._freed, self.touched - self.used) <= max(tolerated, _MIN_TRIM_BYTES):
            return []
        starts = [start for holes in self._bins[_MIN_TRIM_BYTES.bit_length() :] for start in holes]
        trimmable = [(start, self._remove_hole(start)) for start in starts]
        if self._high_water > self._top:
            trimmable.append((self._top, self._high_water - self._top))
            self._top = self._high_water
        self.used += sum(size for _, size in trimmable)
        self._freed = 0
        return trimmable

    def _find_hole(self, size: int, phase: int | None) -> int | None:
        for holes in filter(None, self._bins[size.bit_length() :]):
            for start in itertools.islice(reversed(holes), _TRIES):
                if _align(start, phase) + size <= start + self._sizes[start]:
                    return start
        return None

    def _add_hole(self, start: int, end: int) -> None:
        if start == end:
            return
        if start in self._starts:
            start = self._starts[start]
            self._remove_hole(start)
        if end in self._sizes:
            end += self._remove_hole(end)
        if end == self._top:
            self._top = start
        else:
            self._sizes[start], self._starts[end] = end - start, start
            self._bins[(end - start).bit_length()][start] = None

    def _remove_hole(self, start: int) -> int:
        size = self._sizes.pop(start)
        del self._starts[start + size], self._bins[size.bit_length()][start]
        return size


def _align(offset: int, phase: int | None) -> int:
    return offset if phase is None else offset + (phase - offset) % PAGE
