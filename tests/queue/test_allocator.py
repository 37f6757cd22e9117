import itertools

from hypothesis import given
from hypothesis import strategies as st

from shoal.queue import _protocol as p
from shoal.queue._server.allocator import Allocator


def assert_apart(extents):
    for (offset, size), (following, _) in itertools.pairwise(sorted(one for one in extents if one[1])):
        assert offset + size <= following


@given(st.lists(st.tuples(st.sampled_from("aaffw"), st.integers(1, 300_000), st.none() | st.integers(0, 4095))))
def test_an_allocator_never_gives_a_byte_twice_and_ends_whole(steps):
    start, total = 1 << 20, 1 << 20
    allocator, live = Allocator(start, total), []
    for what, size, phase in steps:
        if what == "a" and (offset := allocator.allocate(size, phase)) is not None:
            assert phase in (None, offset % p.PAGE)
            live.append((offset, size))
        elif what == "f" and live:
            offset, whole = live.pop(size % len(live))
            first, last = sorted([size % (whole + 1), whole if phase is None else phase % (whole + 1)])
            allocator.free(offset + first, last - first)
            live += [one for one in [(offset, first), (offset + last, whole - last)] if one[1]]
        elif what == "w":
            live += allocator.take_trimmable(0)
        assert_apart(live)
        assert all(start <= offset and offset + size <= start + total for offset, size in live)
        assert allocator.used == sum(size for _, size in live)
    for extent in live:
        allocator.free(*extent)
    assert allocator.allocate(total) == start
