"""A loop's state as checkpoint files, which load without running code.

`state.pt` holds all but the optimizer's state for each parameter, which is in `optimizer-N.pt`.
"""

import contextlib
import mmap
import threading
from collections import deque
from pathlib import Path
from typing import BinaryIO, cast

import torch
from torch import Tensor

from shoal.train._directory import check_format
from shoal.train._staging import Stage
from shoal.train._state import State, map_tensors

_FORMAT = 1
_MAIN = "state.pt"
_PART_BYTES = 128 << 20
_OWN_PAGES_BYTES = 1 << 18


class Snapshot:
    """The state of one moment, for a thread to write while training goes on.

    The optimizer's state, two thirds of the whole under Adam, stays as it is until the next update. So it is
    not copied at once: the writer takes it a part at a time, and `secure` copies only what is left by then.
    """

    def __init__(self, state: State, *, training_goes_on: bool) -> None:
        self.step: int = state["step"]
        self._copy = training_goes_on
        self._lock = threading.Lock()
        state = map_tensors(state, lambda tensor: tensor)  # new containers around the live tensors
        parts = _divide(state["optimizer"].get("state", {}))
        if parts:
            state["optimizer"]["state"] = {}
        self._live = deque((f"optimizer-{number:05d}.pt", part) for number, part in enumerate(parts))
        self._taken = deque([(_MAIN, self._on_host({"format": _FORMAT, **state}))])

    def secure(self) -> None:
        """Call this before anything changes the optimizer's state."""
        with self._lock:
            while self._live:
                self._take()

    def write(self, stage: Stage) -> None:
        try:
            while self._write_one(stage):
                pass
        finally:
            with self._lock:
                self._live.clear()
                self._taken.clear()

    def _write_one(self, stage: Stage) -> bool:
        with self._lock:
            if self._live and not self._taken:
                self._take()
            if not self._taken:
                return False
            name, part = self._taken.popleft()
        with stage.create(name) as file:
            torch.save(part, cast(BinaryIO, file))
        return True

    def _take(self) -> None:
        name, part = self._live.popleft()
        self._taken.append((name, self._on_host(part)))

    def _on_host(self, state: State) -> State:
        return map_tensors(state, _copy_to_host if self._copy else Tensor.cpu)


def read(checkpoint: Path) -> State:
    state = _load(checkpoint / _MAIN)
    check_format(checkpoint / _MAIN, state.pop("format"), _FORMAT)
    for path in sorted(checkpoint.glob("optimizer-*.pt")):
        state["optimizer"]["state"].update(_load(path))
    return state


def _load(path: Path) -> State:
    return cast(State, torch.load(path, map_location="cpu", weights_only=True))


def _copy_to_host(tensor: Tensor) -> Tensor:
    """A large copy gets pages of its own. In a worker's heap, which never shrinks, each save would leave holes."""
    if tensor.nbytes < _OWN_PAGES_BYTES:
        return tensor.to("cpu", copy=True)
    pages = mmap.mmap(-1, tensor.nbytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    layout = torch.empty_like(tensor, device="meta")
    return torch.frombuffer(pages, dtype=tensor.dtype).as_strided(layout.shape, layout.stride()).copy_(tensor)


def _divide(by_parameter: State) -> list[State]:
    parts: list[State] = []
    filled = _PART_BYTES
    for key, value in by_parameter.items():
        tensors: list[Tensor] = []
        map_tensors(value, tensors.append)
        if filled >= _PART_BYTES:
            parts.append({})
            filled = 0
        parts[-1][key] = value
        filled += sum(tensor.nbytes for tensor in tensors)
    return parts
