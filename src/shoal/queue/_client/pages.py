"""A reader's own memory, parts of which may be a shard's pages, mapped copy-on-write."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from shoal.queue._protocol import MAPPED_BYTES, PAGE

Bytes = NDArray[np.uint8]

CAN_MAP = mmap.PAGESIZE == PAGE
_MAP_FIXED = 0x10
_POPULATE_READ, _POPULATE_WRITE = 22, 23  # Linux 5.14. Before that, pages come by faults.

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def populate(memory: Bytes, advice: int = _POPULATE_WRITE) -> None:
    """Set up many pages in one call, which is several times quicker than a fault for each."""
    start = memory.ctypes.data
    _libc.madvise(start - start % PAGE, len(memory) + start % PAGE, advice)


def allocate(size: int, phase: int = 0) -> Bytes:
    """New memory. If it is large, it starts `phase` bytes into a page of a mapping of its own."""
    if size < MAPPED_BYTES:
        return np.empty(size, np.uint8)
    memory = np.frombuffer(mmap.mmap(-1, phase + size, mmap.MAP_PRIVATE), np.uint8)
    _libc.madvise(memory.ctypes.data, len(memory), mmap.MADV_HUGEPAGE)
    return memory[phase:]


def overlay(target: Bytes, file: int, offset: int) -> bool:
    """Replace whole pages of what `allocate` gave with a private view of a file's."""
    flags = mmap.MAP_PRIVATE | _MAP_FIXED
    address = target.ctypes.data
    if _libc.mmap(address, len(target), mmap.PROT_READ | mmap.PROT_WRITE, flags, file, offset) != address:
        return False
    populate(target, _POPULATE_READ)
    return True


def lend(memory: Bytes, give_back: Callable[[], None]) -> None:
    """Call `give_back` once nothing depends on the pages that were overlaid on `memory`."""
    owner = memory.base
    assert isinstance(owner, np.ndarray)
    finalizer = weakref.finalize(owner, _end_loan, id(owner), give_back)
    finalizer.atexit = False
    _loans[id(owner)] = finalizer


def take_over_loans() -> None:
    """Copy every page that is on loan, for when its pins are about to go."""
    for finalizer in _loans.copy().values():
        if alive := finalizer.peek():
            # Copy-on-write: rewriting a byte makes its page this process's own.
            populate(alive[0]) if _libc.madvise(None, 0, _POPULATE_WRITE) == 0 else _rewrite(alive[0])
            finalizer()


def _rewrite(memory: Bytes) -> None:
    memory[::PAGE] |= 0


def _end_loan(key: int, give_back: Callable[[], None]) -> None:
    _loans.pop(key, None)
    give_back()


_loans: dict[int, "weakref.finalize[..., Bytes]"] = {}
os.register_at_fork(before=take_over_loans)  # a child would inherit the tensors, but not the pins
