"""The process groups of an engine: torch's default one, or a trainer's, which can be aborted."""

import contextlib
import logging
import os
import sys
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from types import GenericAlias
from typing import Any, Protocol, TypeVar, cast

import msgspec
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore

from shoal import errors
from shoal._base import this_process
from shoal._step.loopback import gloo_on_loopback, on_one_machine, store_on_loopback
from shoal.errors import ConfigError, ShoalError, UsageError

_Value = TypeVar("_Value")
_REMINDER_S = 30.0


class EngineGroup(Protocol):
    """The group of all the workers of an engine, which is torch's default process group. It makes the subgroups."""

    rank: int
    size: int
    host: dist.ProcessGroup | None
    """The group that takes CPU tensors. None is the default one."""

    def subgroup(self, ranks: Sequence[int]) -> dist.ProcessGroup:
        """As `new_group`, but each set of ranks is connected only once."""

    def finish(self, work: Any) -> None:
        """Wait for a collective on CPU tensors."""
        work.wait()

    def guarded(self) -> AbstractContextManager[None]:
        """A context for the collectives of other libraries, in which a lost worker raises `GroupBroken`."""
        return contextlib.nullcontext()


class Trainer(Protocol):
    """What an engine needs of the trainer in whose worker it runs."""

    device: torch.device

    def group(self) -> EngineGroup: ...


def current_trainer() -> Trainer | None:
    """The trainer, if this process is one of its workers. It then owns the process group."""
    return cast(Trainer | None, this_process.call)


class StandaloneEngineGroup(EngineGroup):
    """The `EngineGroup` outside a trainer. A process's engines share one, and the last to leave destroys it."""

    _current: "StandaloneEngineGroup | None" = None

    def __init__(self, device: torch.device) -> None:
        self._owned = not dist.is_initialized()
        with gloo_on_loopback(launched_size()):
            if self._owned:
                _init_process_group(device)
            self.host = None if "gloo" in dist.get_backend_config() else dist.new_group(backend="gloo")
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.world, self.users = dist.group.WORLD, 0
        self._subgroups: dict[tuple[int, ...], dist.ProcessGroup] = {}

    @classmethod
    def join(cls, device: torch.device) -> "StandaloneEngineGroup":
        if cls._current is None or cls._current.world is not dist.group.WORLD:
            cls._current = cls(device)
        cls._current.users += 1
        return cls._current

    def leave(self) -> None:
        self.users -= 1
        if self._owned and not self.users and self.world is dist.group.WORLD:
            StandaloneEngineGroup._current, self.world = None, None
            self._subgroups.clear()
            dist.destroy_process_group()

    def subgroup(self, ranks: Sequence[int]) -> dist.ProcessGroup:
        if (key := tuple(ranks)) not in self._subgroups:
            with gloo_on_loopback(launched_size()):
                self._subgroups[key] = dist.new_group(list(ranks))
        return self._subgroups[key]


def launched_size() -> int:
    """How many processes a `StandaloneEngineGroup` has, or will have."""
    if dist.is_initialized():
        return dist.get_world_size()
    if not (size := os.environ.get("WORLD_SIZE", "1")).isdecimal() or not int(size):
        raise ConfigError(f"WORLD_SIZE is {size!r}. Set it to the number of processes, or unset it for one.")
    return int(size)


def gather(link: EngineGroup, value: _Value, kind: Any) -> list[_Value]:
    """Every worker's value, by rank. Nothing is pickled."""
    if link.size == 1:
        return [value]
    encoded = torch.frombuffer(bytearray(msgspec.msgpack.encode(value)), dtype=torch.uint8)
    sizes, kinds = table = torch.zeros(2, link.size, dtype=torch.int64)
    sizes[link.rank], kinds[link.rank] = len(encoded), zlib.crc32(repr(kind).encode())
    link.finish(dist.all_reduce(table, group=link.host, async_op=True))
    if (kinds != kinds[0]).any():
        raise UsageError(
            "The workers are in different calls of the engine. Every one must make the same calls in the same order, "
            "and leave a loop at the same step."
        )
    rows = torch.zeros(link.size + 1, int(sizes.max()), dtype=torch.uint8)
    rows[-1, : len(encoded)] = encoded
    link.finish(dist.all_gather(list(rows[:-1]), rows[-1], link.host, async_op=True))
    return [msgspec.msgpack.decode(rows[rank, :size].numpy().data, type=kind) for rank, size in enumerate(sizes)]


@contextlib.contextmanager
def failing_together(link: EngineGroup, kind: Any = None) -> Iterator[list[Any]]:
    """If the block raises a `ShoalError` on one worker, all raise it, so that none waits for another.

    The block may add values of type `kind` to the list that it gets. Afterwards the list has every worker's, by rank.
    """
    values: list[Any] = []
    outcome = GenericAlias(tuple, (GenericAlias(list, kind), str, str))
    try:
        yield values
    except ShoalError as error:
        gather(link, ((), type(error).__name__, str(error)), outcome)
        raise
    outcomes = gather(link, (values, "", ""), outcome)
    for rank, (_, failure, text) in enumerate(outcomes):
        if failure:
            raise getattr(errors, failure, ShoalError)(f"On rank {rank}: {text}")
    values[:] = [value for theirs, _, _ in outcomes for value in theirs]


def _init_process_group(device: torch.device) -> None:
    backend, hook = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", sys.excepthook
    if (local := on_one_machine(size := launched_size())) and device.type == "cuda":
        # NCCL reads this once in a process, so a program that also reaches other machines must name its own.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "=lo")
    if size == 1:
        dist.init_process_group(backend, store=HashStore(), rank=0, world_size=1)
        sys.excepthook = hook  # torch would prefix each line of a traceback with the rank
        return
    if unset := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise ConfigError(f"WORLD_SIZE is {size}, but {', '.join(unset)} must be set too. torchrun sets them all.")
    text = f"Waiting for all {size} processes to meet at {os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}."
    reminder = threading.Timer(_REMINDER_S, logging.getLogger("shoal").warning, [text])
    reminder.start()
    try:
        if local and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":  # or else the store is torchrun's
            rank = int(os.environ["RANK"])
            dist.init_process_group(backend, store=store_on_loopback(rank, size), rank=rank, world_size=size)
        else:
            dist.init_process_group(backend)
    finally:
        reminder.cancel()
