"""One generation's process group: torch's default group, made so that another thread can abort it."""

# torch has no public way to list its process groups, or to reset how it names them.
# ruff: noqa: SLF001

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import HashStore, Store

from shoal._base import fault_point
from shoal._step import Group, GroupBroken, gloo_on_loopback
from shoal.errors import ShoalError, UsageError
from shoal.train._worker import gloo_abort, nccl_abort
from shoal.train._worker.controller_link import ControllerLink

_EVERYONE = "everyone"  # the key that the last worker to arrive sets
_Pending = list[tuple[dist.Work, bool]]  # collectives that have been started, and whether each goes over NCCL


class _ControllerStore(Store):
    """Rendezvous through the controller. Unlike a TCPStore it is authenticated, and an abort ends its waits."""

    def __init__(self, controller: ControllerLink, generation: int | None) -> None:
        super().__init__()
        self._controller, self._generation = controller, generation or 0

    def set(self, key: str, value: str | bytes) -> None:
        self._controller.ask_store(self._generation, "set", key, value.encode() if isinstance(value, str) else value)
        if key != _EVERYONE:
            fault_point("connecting")

    def get(self, key: str) -> bytes:
        value = self._controller.ask_store(self._generation, "get", key)
        if key != _EVERYONE:
            fault_point("dialling")
        return value

    def add(self, key: str, value: int) -> int:
        return int(self._controller.ask_store(self._generation, "add", key, b"%d" % value))

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: Sequence[str]) -> bool:
        with contextlib.suppress(GroupBroken):
            return all(self._controller.ask_store(self._generation, "check", key) for key in keys)
        return False


class ProcessGroup(Group):
    """CPU tensors go over gloo. CUDA tensors go over NCCL if `nccl`, else over gloo as well."""

    host: dist.ProcessGroup | None = None

    def __init__(
        self, controller: ControllerLink, rank: int, size: int, device: torch.device, *, nccl: bool, timeout_s: float
    ) -> None:
        self.rank, self.size = rank, size
        # The controller decides when a peer is lost, so this only has to outlast slow ones. It also frees a group
        # that was given up in the middle of a message.
        self._timeout = timedelta(seconds=timeout_s)
        self._controller, self._device, self._nccl = controller, device, nccl
        self._store = HashStore() if size == 1 else _ControllerStore(controller, controller.generation)
        self._lock = threading.Lock()
        self._pending: _Pending = []
        self._subgroups: dict[tuple[int, ...], dist.ProcessGroup] = {}
        self._connected = self._aborted = False
        self._communicators: nccl_abort.Communicators | None = None
        self.nccl_error: str | None = None
        """Set if NCCL's own error, and not the controller, has aborted the group."""
        self._abort_thread: threading.Thread | None = None
        self._until_closed = contextlib.ExitStack()

    def connect(self) -> None:
        if dist.is_initialized():
            raise UsageError("Shoal makes the default process group. Remove the call to init_process_group.")
        # This covers the groups that the function makes too. The next generation may span machines, and decides anew.
        self._until_closed.enter_context(gloo_on_loopback(self.size))
        hook = sys.excepthook
        with self._errors_as_group_broken():
            if self.size > 1:
                arrived = self._store.add("arrived", 1)
                fault_point("meeting")
                if arrived == self.size:
                    self._store.set(_EVERYONE, "")
                self._store.wait([_EVERYONE])
            # torch names groups by a count that a failed attempt leaves raised, and names must agree.
            dist.distributed_c10d._world.group_count = 0
            with gloo_abort.abortable_connect(self.check):
                dist.init_process_group(
                    store=self._store, rank=self.rank, world_size=self.size, timeout=self._timeout, **self._backend()
                )
            sys.excepthook = hook  # torch wraps it anew for every group
            if self._nccl:
                self._communicators = nccl_abort.Communicators(
                    self._device, _all_groups, self._on_nccl_error, self._on_nccl_stuck
                )
                fault_point("connecting_nccl")
            self._connected = True
            self._connect_nccl(dist.group.WORLD)
            self.check()

    def all_reduce(self, tensor: Tensor, *, maximum: bool = False) -> None:
        self.check()
        with self._errors_as_group_broken():
            operation = dist.ReduceOp.MAX if maximum else dist.ReduceOp.SUM
            self._pending.append((dist.all_reduce(tensor, operation, async_op=True), self._nccl and tensor.is_cuda))
        fault_point("reducing", tensor)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        self._pending += self.start_broadcast(tensor, source, None)

    def among(self, ranks: Sequence[int]) -> Group:
        """A group for broadcasts between these ranks, which go on beside the other collectives. All must call this."""
        return _SideGroup(self, self.subgroup(ranks))

    def start_broadcast(self, tensor: Tensor, source: int, group: dist.ProcessGroup | None) -> _Pending:
        self.check()
        fault_point("broadcasting", tensor, source)
        staged = tensor.is_cuda and not self._nccl
        if staged and source == self.rank:
            tensor = tensor.clone()  # gloo copies its host buffer back even here, and might do so after an abort
        with self._errors_as_group_broken():
            started = [(dist.broadcast(tensor, source, group, async_op=True), self._nccl and tensor.is_cuda)]
        if staged:  # One at a time bounds those copies.
            self.wait_for(started)
        return started

    def wait(self) -> None:
        fault_point("waiting")
        pending, self._pending = self._pending, []
        self.wait_for(pending)

    def wait_for(self, pending: _Pending) -> None:
        with self._errors_as_group_broken():
            for work, over_nccl in pending:
                if over_nccl:
                    work.wait()
                else:
                    gloo_abort.wait(work, self.check)
        if self._device.type == "cuda":
            # NCCL's wait only orders streams. An abort ends its kernels, and leaves garbage that `check` rejects.
            torch.cuda.current_stream(self._device).synchronize()
        self.check()

    def subgroup(self, ranks: Sequence[int]) -> dist.ProcessGroup:
        if self._nccl and list(ranks) == list(range(self.size)):  # each communicator takes time and GPU memory
            assert dist.group.WORLD is not None
            return dist.group.WORLD
        if (key := tuple(ranks)) not in self._subgroups:
            self.check()
            with self._errors_as_group_broken(), gloo_abort.abortable_connect(self.check):
                self._subgroups[key] = dist.new_group(list(ranks), self._timeout, **self._backend())
            fault_point("connecting_subgroup")
            if self._aborted and self.rank in ranks:  # the abort came before this group existed
                gloo_abort.close_connections(self._subgroups[key])
            with self._errors_as_group_broken():
                self._connect_nccl(self._subgroups[key] if self.rank in ranks else None)
            self.check()
        return self._subgroups[key]

    def finish(self, work: Any) -> None:
        with self._errors_as_group_broken():
            gloo_abort.wait(work, self.check)
        self.check()

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        waits = gloo_abort.abortable_waits(self.check, on_gpu=self._device.type == "cuda")
        try:
            with contextlib.nullcontext() if self._nccl or self.size == 1 else waits:
                yield
        except Exception as error:
            # gloo's errors have no class of their own.
            if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "/gloo/" in str(error)):
                with self._errors_as_group_broken():
                    raise
            if not isinstance(error, ShoalError | GroupBroken):
                self.check()  # an aborted NCCL collective leaves garbage, which may make anything fail
            raise
        if self._nccl:
            self.wait()

    def check(self) -> None:
        if self._aborted or self._controller.aborted:
            self.abort()
            raise GroupBroken(self.nccl_error or "the group was aborted")

    def abort(self) -> None:
        """Make every collective fail, now and from now on. It does not block, and any thread may call it."""
        with self._lock:
            self._aborted = True
            if self._connected and self._abort_thread is None:
                self._abort_thread = threading.Thread(target=_close_gloo_connections, name="shoal-abort", daemon=True)
                self._abort_thread.start()
            if self._communicators is not None:
                self._communicators.abort()

    def close(self) -> None:
        """Free the group's threads and sockets."""
        self.abort()  # an orderly NCCL shutdown would wait for peers that may be gone
        if self._abort_thread is not None:
            self._abort_thread.join()
        if self._communicators is not None:
            self._communicators.close()
            for group in self._communicators.unconnected:
                # torch shuts down the groups that it has names for, and would wait for this one to connect.
                dist.distributed_c10d._world.pg_names.pop(group, None)
            gloo_abort.free_in_background(self._communicators.unconnected)
        self._pending.clear()
        self._subgroups.clear()
        if self._connected and dist.is_initialized():
            groups = _all_groups()
            dist.destroy_process_group()
            gloo_abort.free_in_background(groups)
        self._connected = False
        self._until_closed.close()

    def _connect_nccl(self, group: dist.ProcessGroup | None) -> None:
        if self._communicators is not None and group is not None and self.size > 1:
            self._communicators.connect(group, self.check)

    def _on_nccl_error(self, text: str) -> None:
        self.nccl_error = text
        self.abort()

    def _on_nccl_stuck(self) -> None:
        text = f"NCCL has not let go {nccl_abort.STUCK_S:g} s after an abort, so {self._controller.name} ends itself."
        print(text, file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)  # an orderly exit would wait for the GPU

    def _backend(self) -> dict[str, Any]:
        return nccl_abort.group_options(self._timeout) if self._nccl else {"backend": "gloo"}

    @contextlib.contextmanager
    def _errors_as_group_broken(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            self.abort()  # the other pending collectives may be waiting for a peer that has not noticed
            raise GroupBroken(str(error)) from error


class _SideGroup(Group):
    """It keeps the ranks of the whole group, and is aborted with it."""

    def __init__(self, whole: ProcessGroup, subgroup: dist.ProcessGroup) -> None:
        self.rank, self.size = whole.rank, whole.size
        self._whole, self._subgroup = whole, subgroup
        self._pending: _Pending = []

    def broadcast(self, tensor: Tensor, source: int) -> None:
        self._pending += self._whole.start_broadcast(tensor, source, self._subgroup)

    def wait(self) -> None:
        pending, self._pending = self._pending, []
        self._whole.wait_for(pending)


def _all_groups() -> list[dist.ProcessGroup]:
    """The default group, and those that the function has made from it."""
    return list(dist.distributed_c10d._world.pg_map)


def _close_gloo_connections() -> None:
    for group in _all_groups():
        gloo_abort.close_connections(group)
