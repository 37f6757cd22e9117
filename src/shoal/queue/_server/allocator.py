"""Which parts of one address space are free. Any part of an allocation may be freed by itself."""

import itertools

from shoal.queue._protocol import PAGE

_TRIES = 8  # among holes that may be too small
_LEAST_TRIM = 1 << 16


class Space:
    """Each call takes constant time, but for `take_waste`, whose cost the frees before it have paid."""

    def __init__(self, start: int, size: int) -> None:
        self.used = 0
        self._start, self._end = start, start + size
        self._top = self._reached = start  # nothing is in use above the first, or has been above the second
        self._sizes: dict[int, int] = {}  # of holes, by their start
        self._starts: dict[int, int] = {}  # of holes, by their end
        self._bins: list[dict[int, None]] = [{} for _ in range(64)]  # by their size's bit length
        self._freed = 0  # since waste was last taken

    @property
    def extent(self) -> int:
        """How much has ever been touched."""
        return self._reached - self._start

    def allocate(self, size: int, phase: int | None = None) -> int | None:
        """An offset, which lies `phase` bytes into a page if that is given. None if there is no room."""
        if not size:
            return self._start
        if (start := self._find_hole(size, phase)) is not None:
            end = start + self._remove(start)
        elif (end := _in_phase(self._top, phase) + size) <= self._end:
            start = self._top
            self._top, self._reached = end, max(self._reached, end)
        else:
            return None
        offset = _in_phase(start, phase)
        self.used += size
        self._add(offset + size, end)
        self._add(start, offset)
        return offset

    def free(self, offset: int, size: int, *, trimmed: bool = False) -> None:
        self.used -= size
        self._freed += 0 if trimmed else size
        self._add(offset, offset + size)

    def take_waste(self, tolerated: int) -> list[tuple[int, int]]:
        """If more than that may be idle, allocate the larger free parts, to be trimmed and freed again."""
        if min(self._freed, self.extent - self.used) <= max(tolerated, _LEAST_TRIM):
            return []
        starts = [start for holes in self._bins[_LEAST_TRIM.bit_length() :] for start in holes]
        waste = [(start, self._remove(start)) for start in starts]
        if self._reached > self._top:
            waste.append((self._top, self._reached - self._top))
            self._top = self._reached
        self.used += sum(size for _, size in waste)
        self._freed = 0
        return waste

    def _find_hole(self, size: int, phase: int | None) -> int | None:
        for holes in filter(None, self._bins[size.bit_length() :]):
            for start in itertools.islice(reversed(holes), _TRIES):
                if _in_phase(start, phase) + size <= start + self._sizes[start]:
                    return start
        return None

    def _add(self, start: int, end: int) -> None:
        if start == end:
            return
        if start in self._starts:
            start = self._starts[start]
            self._remove(start)
        if end in self._sizes:
            end += self._remove(end)
        if end == self._top:
            self._top = start
        else:
            self._sizes[start], self._starts[end] = end - start, start
            self._bins[(end - start).bit_length()][start] = None

    def _remove(self, start: int) -> int:
        size = self._sizes.pop(start)
        del self._starts[start + size], self._bins[size.bit_length()][start]
        return size


def _in_phase(offset: int, phase: int | None) -> int:
    return offset if phase is None else offset + (phase - offset) % PAGE
