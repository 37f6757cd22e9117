"""Connecting, watching and aborting a generation's NCCL communicators.

torch holds a communicator's lock for as long as it connects, and an abort needs that lock. A communicator that waits
for a dead peer can therefore not be aborted until torch gives up, after 30 minutes. So each one connects as its group
is made, in a thread that can be left behind, and not at its first use in the thread that trains.
"""

# torch has no public calls for much of this.
# ruff: noqa: SLF001

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

_POLL_S = 0.025
_WATCH_S = 0.2
_ABORT_AGAIN_S = 1.0
STUCK_S = 20.0
"""How long NCCL may take to let go after an abort."""

_ENVIRONMENT = {
    # With these, torch's watchdog leaves errors to us instead of ending the process.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # After an error the watchdog sleeps for four times this, dump or no dump, and closing the group waits for it.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    # Otherwise NCCL connects again, in the thread that trains, at the first use of each of its algorithms.
    "NCCL_RUNTIME_CONNECT": "0",
}


def group_options(timeout: timedelta) -> dict[str, Any]:
    """The arguments for a new process group. This also sets the environment, which torch reads as it makes one."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    options.config.blocking = 0  # NCCL allows an abort from another thread only then
    return {"backend": "cpu:gloo,cuda:nccl", "pg_options": options}


def nccl_backend(group: dist.ProcessGroup, device: torch.device) -> Any:
    """The group's NCCL backend, or None. A group that the training function has made may have none."""
    with contextlib.suppress(RuntimeError):
        if (backend := group._get_backend(device)).name() == "nccl":
            return backend
    return None


class Communicators:
    """Watches the NCCL communicators of all torch's process groups, from now until `close`.

    Args:
        groups: Lists the process groups.
        on_error: Is told of an error that NCCL has found. No worker need have died, so the controller may never know.
        on_stuck: Is called if NCCL has not let go `STUCK_S` after an abort. Only the end of the process helps then.
    """

    def __init__(
        self,
        device: torch.device,
        groups: Callable[[], list[dist.ProcessGroup]],
        on_error: Callable[[str], None],
        on_stuck: Callable[[], None],
    ) -> None:
        self._device, self._groups, self._on_error, self._on_stuck = device, groups, on_error, on_stuck
        self.unconnected: list[dist.ProcessGroup] = []
        """Groups that belong to a connecting thread. Any call on one may block."""
        self._aborted, self._closing = threading.Event(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="shoal-nccl", daemon=True)
        self._watcher.start()

    def connect(self, group: dist.ProcessGroup, check: Callable[[], None]) -> None:
        """Wait until the group's communicator is ready, unless `check` raises. It must do so after `abort`."""
        self.unconnected.append(group)
        connected = futures.Future[None]()

        def first_collective() -> None:
            try:
                group.allreduce([torch.empty(1, device=self._device)])
                connected.set_result(None)
            except Exception as error:
                connected.set_exception(RuntimeError(str(error)))

        def abort_later(keep_alive: object) -> None:
            if connecting is not None:
                connecting.join()
            _abort(nccl_backend(group, self._device))

        connecting = None
        try:
            check()  # an abort that began sooner may be about to touch this group
            connecting = _start(first_collective)
            while not futures.wait([connected], _POLL_S).done:
                check()
            connected.result()
        except BaseException:
            _start(abort_later, check)  # holding `check` keeps the group's store alive
            raise
        self.unconnected.remove(group)

    def abort(self) -> None:
        """End every collective, now and from now on. It does not block."""
        self._aborted.set()

    def close(self) -> None:
        """Abort, and wait until that is done. The thread that has trained must call it."""
        self._closing.set()
        self.abort()
        self._watcher.join()
        # A `batch_isend_irecv` that an abort has ended leaves its batch open, and NCCL would add to that batch, and
        # never start, whatever this thread asks of it next. Batches that torch holds in a list were never opened.
        for group, held in dist.distributed_c10d._world.pg_coalesce_state.items():
            if not held and (backend := nccl_backend(group, self._device)) is not None:
                with contextlib.suppress(RuntimeError):
                    backend._group_end()

    def _watch(self) -> None:
        while not self._aborted.wait(_WATCH_S):
            errors = {backend.get_error().name for backend in self._backends()} - {"SUCCESS"}
            if errors:
                self._on_error(f"NCCL reported {', '.join(sorted(errors))}. The worker's log has its message.")
        calls: dict[FrameType, float] = {}
        # More than once, since the function's own groups make their communicators at their first use.
        while True:
            now, last = time.monotonic(), self._closing.is_set()
            calls = {frame: calls.get(frame, now) for frame in _distributed_calls()}
            if not self._abort_all() or now - min(calls.values(), default=now) > STUCK_S:
                self._on_stuck()
                return
            if last:
                return
            self._closing.wait(_ABORT_AGAIN_S)

    def _abort_all(self) -> bool:
        """All at once, since one's abort can wait for another's kernels. Returns whether they ended in time."""
        deadline = time.monotonic() + STUCK_S
        threads = [_start(_abort, backend) for backend in self._backends()]
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        return not any(thread.is_alive() for thread in threads)

    def _backends(self) -> list[Any]:
        backends = (nccl_backend(group, self._device) for group in self._groups() if group not in self.unconnected)
        return [backend for backend in backends if backend is not None]


def _abort(backend: Any) -> None:
    with contextlib.suppress(RuntimeError):
        backend.abort()


def _distributed_calls() -> list[FrameType]:
    """The calls of `torch.distributed` that this process's threads are in."""
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    return [frame for frame in frames if frame.f_globals is vars(dist.distributed_c10d)]


def _start(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name=f"shoal-nccl-{function.__name__}", daemon=True)
    thread.start()
    return thread
