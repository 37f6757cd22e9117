"""Allocates the memory that a read returns. Parts of it may be borrowed: a shard's pages, mapped copy-on-write."""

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
_POPULATE_READ, _POPULATE_WRITE = 22, 23  # older kernels than Linux 5.14 refuse these, and fault pages in

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def populate(memory: Bytes, advice: int = _POPULATE_WRITE) -> None:
    """Set up many pages in one call, which is several times quicker than a fault for each."""
    start = memory.ctypes.data
    _libc.madvise(start - start % PAGE, len(memory) + start % PAGE, advice)


def allocate(size: int, phase: int = 0) -> Bytes:
    """Return new memory. A large buffer gets a mapping of its own, and starts `phase` bytes into the first page."""
    if size < MAPPED_BYTES:
        return np.empty(size, np.uint8)
    memory = np.frombuffer(mmap.mmap(-1, phase + size, mmap.MAP_PRIVATE), np.uint8)
    _libc.madvise(memory.ctypes.data, len(memory), mmap.MADV_HUGEPAGE)
    return memory[phase:]


def overlay(target: Bytes, file: int, offset: int) -> bool:
    """Replace whole pages from `allocate` with a private mapping of a file. Return whether that worked."""
    flags = mmap.MAP_PRIVATE | _MAP_FIXED
    address = target.ctypes.data
    if _libc.mmap(address, len(target), mmap.PROT_READ | mmap.PROT_WRITE, flags, file, offset) != address:
        return False
    populate(target, _POPULATE_READ)
    return True


def track_borrowed(memory: Bytes, give_back: Callable[[], None]) -> None:
    """Call `give_back` once nothing depends on the pages that were overlaid on `memory`."""
    owner = memory.base
    assert isinstance(owner, np.ndarray)
    finalizer = weakref.finalize(owner, _give_back, id(owner), give_back)
    finalizer.atexit = False
    _borrowed[id(owner)] = finalizer


def copy_borrowed_pages() -> None:
    """Make this process's own copy of every borrowed page, because the pins that protect them are about to end."""
    for finalizer in _borrowed.copy().values():
        if alive := finalizer.peek():
            if _libc.madvise(None, 0, _POPULATE_WRITE) == 0:
                populate(alive[0])
            else:
                alive[0][::PAGE] |= 0  # writing to a copy-on-write page copies it
            finalizer()


def _give_back(key: int, give_back: Callable[[], None]) -> None:
    _borrowed.pop(key, None)
    give_back()


_borrowed: dict[int, "weakref.finalize[..., Bytes]"] = {}
os.register_at_fork(before=copy_borrowed_pages)  # a child would inherit the tensors, but not the pins
