"""A loop's state as checkpoint files, which load without running code.

Replicated state is in `state.pt`, apart from the optimizer's state for each parameter, which is in `optimizer-N.pt`.
Sharded state is in the engines' own format.
"""

import contextlib
import itertools
import mmap
import threading
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, cast

import torch
from torch import Tensor

from shoal._base import check_format, fault_point
from shoal._runs import StagingFolder
from shoal._step import Block
from shoal.errors import ConfigError
from shoal.train._loop.state_transfer import State, map_tensors

if TYPE_CHECKING:
    from shoal.engine import Header

_FORMAT = 1
_MAIN = "state.pt"
_OTHER_KIND = "This run was started {} a sharded engine. Resume it the same way, or start a run under another name."
_PART_BYTES = 128 << 20
_OWN_PAGES_BYTES = 1 << 18
_Part = tuple[Any, Any]
"""A file's name and its contents, or a block's region and its tensor."""


class Snapshot:
    """The state of one moment, for a thread to write while training goes on.

    Tensors that only an update changes are not copied at once. The writer copies them a part at a time, and just
    before the next update `secure` copies the parts that are left.
    """

    def __init__(self, live: Iterable[_Part], *, training_goes_on: bool) -> None:
        self._to_host = _copy_to_host if training_goes_on else Tensor.cpu
        self._lock = threading.Lock()
        self._live, self._taken = deque(live), deque[_Part]()

    def secure(self) -> None:
        """Call this before anything changes the state."""
        with self._lock:
            while self._live:
                self._taken.append(self._on_host(self._live.popleft()))

    def write(self, stage: StagingFolder) -> None:
        try:
            self._write(stage)
        finally:
            with self._lock:
                self._live.clear()
                self._taken.clear()

    def _next(self) -> _Part | None:
        with self._lock:
            if self._taken:
                return self._taken.popleft()
            return self._on_host(self._live.popleft()) if self._live else None

    def _on_host(self, part: _Part) -> _Part:
        return part[0], map_tensors(part[1], self._to_host)

    def _write(self, stage: StagingFolder) -> None:
        raise NotImplementedError


class ReplicatedSnapshot(Snapshot):
    """The model is copied at once, since a forward pass may change it. The optimizer's larger state is not."""

    def __init__(self, state: State, *, training_goes_on: bool) -> None:
        state = map_tensors(state, lambda tensor: tensor)  # new containers around the live tensors
        parts = _divide(state["optimizer"].get("state", {}))
        if parts:
            state["optimizer"]["state"] = {}
        named = [(f"optimizer-{number:05d}.pt", part) for number, part in enumerate(parts)]
        super().__init__(named, training_goes_on=training_goes_on)
        self._taken.append(self._on_host((_MAIN, {"format": _FORMAT, **state})))

    def _write(self, stage: StagingFolder) -> None:
        while part := self._next():
            with stage.create(part[0]) as file:
                torch.save(part[1], cast(BinaryIO, file))
                fault_point("saving")
            del part


class ShardedSnapshot(Snapshot):
    def __init__(self, header: "Header", shards: dict[int, list[Block]], *, training_goes_on: bool) -> None:
        super().__init__(itertools.chain.from_iterable(shards.values()), training_goes_on=training_goes_on)
        self._header, self._counts = header, {shard: len(blocks) for shard, blocks in shards.items()}

    def _write(self, stage: StagingFolder) -> None:
        from shoal.engine import write_header, write_shard

        for shard, count in self._counts.items():
            parts = itertools.islice(iter(self._next, None), count)
            write_shard(stage.create, shard, itertools.starmap(Block, parts))
            fault_point("saving")
        if 0 in self._counts:
            write_header(stage.create, self._header)


def read_position(checkpoint: Path) -> State:
    """The loop's own part of a sharded checkpoint."""
    from shoal.engine import read_header

    if (checkpoint / _MAIN).exists():
        raise ConfigError(_OTHER_KIND.format("without"))
    return cast(State, read_header(checkpoint).loop)


def read(checkpoint: Path) -> State:
    if not (checkpoint / _MAIN).exists():
        raise ConfigError(_OTHER_KIND.format("with"))
    state = _load(checkpoint / _MAIN)
    check_format(checkpoint / _MAIN, state.pop("format"), _FORMAT)
    for path in sorted(checkpoint.glob("optimizer-*.pt")):
        state["optimizer"]["state"].update(_load(path))
    fault_point("restoring")
    return state


def read_model_state(checkpoint: Path) -> dict[str, Tensor] | None:
    """The model's `state_dict`, mapped from the file. None if the checkpoint is a sharded one."""
    if not (path := checkpoint / _MAIN).exists():
        return None
    state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    check_format(path, state["format"], _FORMAT)
    return dict(state["model"])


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
    """An optimizer's state, in parts of about `_PART_BYTES`."""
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
