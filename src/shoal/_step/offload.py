"""Offloading a worker's tensors and bringing them back: from a GPU to pinned memory, or from memory to disk.

It empties their storages and leaves the tensors themselves alone, so every view, buffer and tie that a library has
made of them is still good afterwards.
"""

import contextlib
import ctypes
import io
import mmap
import os
import tempfile
import time
import uuid
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import psutil
import torch
from torch import Tensor, UntypedStorage

from shoal._base import MEMORY_SAVER_MISSING, available_memory, cache_folder
from shoal._step.device import current_platform
from shoal._step.shard_blocks import Block
from shoal.errors import ConfigError, OffloadError

_ALIGNMENT = 512


@dataclass(frozen=True)
class Transfer:
    """What `offload` freed or `onload` took back on this worker. Both fields are 0 if there was nothing to do.

    Attributes:
        bytes: The size of the memory.
        seconds: How long the call took.
    """

    bytes: int = 0
    seconds: float = 0.0


class _Entry(NamedTuple):
    storage: UntypedStorage
    size: int
    offset: int | None
    """Where its bytes are kept. None if they are not worth keeping."""


class OffloadBuffer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._entries: dict[int, _Entry] = {}
        self._size = 0  # of all the entries, in bytes
        self._adopted: dict[int, UntypedStorage] = {}  # torch-memory-saver frees these, and they keep their size
        self.offloaded = False

    def offload(self, kept: Iterable[Tensor], scratch: Iterable[Tensor]) -> Transfer:
        """Copy `kept` away, and then free both it and `scratch`, which comes back as zeros."""
        entries, end, started = {}, 0, time.perf_counter()
        for key, storage in _storages(kept).items():
            entries[key] = _Entry(storage, storage.nbytes(), end)
            end += -(-storage.nbytes() // _ALIGNMENT) * _ALIGNMENT
        for key, storage in _storages(scratch).items():
            entries.setdefault(key, _Entry(storage, storage.nbytes(), None))
        self._write([entry for entry in entries.values() if entry.offset is not None], end)
        self._entries, self._size, self.offloaded = entries, sum(entry.size for entry in entries.values()), True
        self._free()
        return Transfer(self._size, time.perf_counter() - started)

    def onload(self) -> Transfer:
        started = time.perf_counter()
        try:
            self._read()
        except BaseException as error:
            self._free()
            if not isinstance(error, OSError | MemoryError | RuntimeError):
                raise
            raise OffloadError(
                f"Cannot take back the {self._size / 1e9:.2f} GB of the engine's state: {_first_line(error)} "
                "It is still offloaded, and whole. Free some memory, and call onload() again."
            ) from error
        self._entries, self.offloaded = {}, False
        return Transfer(self._size, time.perf_counter() - started)

    def readable(self, blocks: Iterable[Block]) -> list[Block]:
        """The blocks, or while they are offloaded, views of their copies."""
        if not self.offloaded:
            return list(blocks)
        copies, views = self._copies(), []
        for region, tensor in blocks:
            _, size, offset = self._entries[_key(tensor.untyped_storage())]
            assert offset is not None
            start = tensor.storage_offset()
            flat = copies[offset : offset + size].view(tensor.dtype)
            views.append(Block(region, flat[start : start + region.numel].view(region.size)))
        return views

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        """Name the tensors that last as long as the engine. Only torch-memory-saver needs to know them."""

    def close(self) -> None:
        self._entries, self._adopted = {}, {}

    def _free(self) -> None:
        for key, entry in self._entries.items():
            if key not in self._adopted:
                entry.storage.resize_(0)
        current_platform.empty_cache(self._device)

    def _write(self, entries: list[_Entry], size: int) -> None:
        raise NotImplementedError

    def _read(self) -> None:
        raise NotImplementedError

    def _copies(self) -> Tensor:
        raise NotImplementedError


class _DiskBuffer(OffloadBuffer):
    """The file has no name, so nothing is left of it however the process ends."""

    def __init__(self, device: torch.device, folder: Path) -> None:
        super().__init__(device)
        self._folder = folder
        self._file: IO[bytes] = io.BytesIO()  # until the first offload

    def close(self) -> None:
        super().close()
        self._file.close()

    def _write(self, entries: list[_Entry], size: int) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if _is_in_memory(self._folder):
                raise OSError(0, "its files are kept in memory, so nothing would be freed")
            self._file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
            for storage, _, offset in entries:
                _copy_fully(os.pwritev, self._file, storage, offset or 0)
            self._file.truncate(size)
        except OSError as error:
            self._file.close()
            raise OffloadError(
                f"Cannot offload {size / 1e9:.2f} GB into {self._folder}: {error.strerror}. The engine is as it was. "
                "Make room there and call offload() again, or set offload_dir to a folder on a disk."
            ) from error

    def _read(self) -> None:
        if (available := available_memory()) < self._size:  # the kernel would not refuse, but kill
            raise MemoryError(f"only {available / 1e9:.2f} GB of memory are available")
        for storage, size, offset in self._entries.values():
            storage.resize_(size)
            if offset is None:
                ctypes.memset(storage.data_ptr(), 0, size)
            else:
                _copy_fully(os.preadv, self._file, storage, offset)
        self._file.close()

    def _copies(self) -> Tensor:
        return torch.frombuffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=torch.uint8)


class _PinnedBuffer(OffloadBuffer):
    """One buffer serves every cycle. It is pinned here, since torch's allocator would round it to a power of two."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._unpin: Any = lambda: None

    def close(self) -> None:
        super().close()
        self._drop_buffer()

    def _write(self, entries: list[_Entry], size: int) -> None:
        if len(self._buffer) < size:
            self._pin(size)
        torch.cuda.synchronize(self._device)  # other streams may still be writing to them
        for storage, length, offset in entries:
            self._buffer[offset:][:length].copy_(_as_bytes(storage), non_blocking=True)
        torch.cuda.synchronize(self._device)

    def _read(self) -> None:
        try:
            for key, (storage, size, offset) in self._entries.items():  # each copy runs during the next allocation
                if key not in self._adopted:
                    storage.resize_(size)
                if offset is None:
                    _as_bytes(storage).zero_()
                else:
                    _as_bytes(storage).copy_(self._buffer[offset:][:size], non_blocking=True)
        finally:
            torch.cuda.synchronize(self._device)

    def _copies(self) -> Tensor:
        return self._buffer

    def _drop_buffer(self) -> None:
        self._unpin()
        self._buffer = torch.empty(0, dtype=torch.uint8)

    def _pin(self, size: int) -> None:
        self._drop_buffer()
        runtime = torch.cuda.cudart()
        try:
            if (available := available_memory()) < size:
                raise MemoryError(f"only {available / 1e9:.2f} GB are available")
            buffer = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)
            torch.cuda.check_error(int(runtime.cudaHostRegister(buffer.data_ptr(), size, 0)))
        except (OSError, MemoryError, RuntimeError) as error:
            with contextlib.suppress(RuntimeError):  # the next kernel would report CUDA's error again
                torch.zeros(1, device=self._device).add_(1)
            raise OffloadError(
                f"Cannot pin {size / 1e9:.2f} GB of host memory: {_first_line(error)} The engine is as it was. "
                "Free some, and call offload() again."
            ) from error
        self._buffer = buffer
        self._unpin = weakref.finalize(self, lambda: runtime.cudaHostUnregister(buffer.data_ptr()))
        self._unpin.atexit = False


class _MemorySaverBuffer(_PinnedBuffer):
    """The lasting state lies in a region of torch-memory-saver's, which unmaps its pages and keeps its addresses."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._saver, self._tag = memory_saver(), f"shoal-{uuid.uuid4().hex}"
        self._mapped_bytes, self._paused = 0, False

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        """Moves them into the region, by way of the host, so that they are never on the device twice."""
        storages = _storages(tensors := list(tensors))
        self.offload(tensors, ())
        reserved = torch.cuda.memory_reserved(self._device)
        with self._saver.region(self._tag):
            self.onload()
        self._mapped_bytes, self._adopted = torch.cuda.memory_reserved(self._device) - reserved, storages

    def close(self) -> None:
        self._pause()  # for good, since the region's pool never gives memory back
        super().close()

    def _free(self) -> None:
        self._pause()
        super()._free()

    def _read(self) -> None:
        if self._paused:
            current_platform.empty_cache(self._device)
            needed = max(self._mapped_bytes, self._size)
            if (free := torch.cuda.mem_get_info(self._device)[0]) < needed:  # `resume` would end the process
                raise MemoryError(f"the GPU has only {free / 1e9:.2f} GB free")
            self._saver.resume(self._tag)
            self._paused = False
        super()._read()

    def _pause(self) -> None:
        if self._adopted and not self._paused:
            torch.cuda.synchronize(self._device)
            self._saver.pause(self._tag)
            self._paused = True


def make_offload_buffer(
    device: torch.device, folder: str | os.PathLike[str] | None = None, *, use_memory_saver: bool = False
) -> OffloadBuffer:
    if device.type == "cuda":
        return _MemorySaverBuffer(device) if use_memory_saver else _PinnedBuffer(device)
    return _DiskBuffer(device, Path(folder or cache_folder() / "offload").expanduser())


def memory_saver() -> Any:
    """torch-memory-saver's singleton, ready for use."""
    try:
        from torch_memory_saver import torch_memory_saver as saver
    except ImportError:
        raise ConfigError(MEMORY_SAVER_MISSING) from None
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        if "expandable_segments:True" in os.environ.get(name, "").replace(" ", ""):
            raise ConfigError(f"memory_saver=True cannot work with expandable_segments. Take that out of {name}.")
    if "torch_memory_saver" not in os.environ.get("LD_PRELOAD", ""):
        with contextlib.suppress(AttributeError):  # which it raises once it is in use
            saver.hook_mode = "torch"  # its pluggable allocator, which needs no preloading
    return saver


def _key(storage: UntypedStorage) -> int:
    """Unlike the address of its data, this stays the same while the storage is empty."""
    return int(storage._cdata)  # noqa: SLF001


def _storages(tensors: Iterable[Tensor]) -> dict[int, UntypedStorage]:
    storages = (tensor.untyped_storage() for tensor in tensors)
    return {_key(storage): storage for storage in storages if storage.nbytes() and storage.resizable()}


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _copy_fully(call: Any, file: IO[bytes], storage: UntypedStorage, offset: int) -> None:
    # Not through NumPy, after which torch never lets a storage be resized.
    view = memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())).cast("B")
    while view:
        if not (count := call(file.fileno(), [view], offset)):
            raise OSError(0, "its file ends early")
        view, offset = view[count:], offset + count


def _is_in_memory(folder: Path) -> bool:
    folder = folder.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype in ("tmpfs", "ramfs")


def _first_line(error: BaseException) -> str:
    return (str(error) or type(error).__name__).splitlines()[0].partition(". GPU")[0].rstrip(".") + "."
