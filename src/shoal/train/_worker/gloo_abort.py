"""Aborting a gloo process group, for which gloo has no call.

A collective whose peer is frozen, or dead but not its neighbour, blocks until its timeout. `close_connections`
ends those. It cannot end one that was in the middle of a message, since gloo then signals nobody. So no thread
that matters may wait on gloo without `wait`, or drop the last reference to a group, which joins its threads.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_POLL = timedelta(milliseconds=25)
_UNUSED_TAG = 0x53484F41
# Every member is known to be present before connecting starts, so this is only reached if one cannot be reached.
_CONNECT_S = 60.0


@contextlib.contextmanager
def abortable_connect(check: Callable[[], None]) -> Iterator[None]:
    """Have `init_process_group` connect in a thread, which is left behind if `check` raises.

    Only the backend is made there: a thread that finished late must not register a default group.
    """
    c10d: Any = dist.distributed_c10d
    backend = c10d.ProcessGroupGloo

    def make(*args: Any, **kwargs: Any) -> Any:
        c10d.ProcessGroupGloo, made = backend, futures.Future[list[Any]]()

        def connect(keep_alive: object) -> None:
            try:
                made.set_result([backend(*args, **kwargs)])
            except Exception as error:
                made.set_exception(RuntimeError(str(error)))

        # The thread holds `check`, and through it the store, which must outlive the attempt to connect.
        threading.Thread(target=connect, args=[check], name="shoal-connect", daemon=True).start()
        deadline = time.monotonic() + _CONNECT_S
        while not futures.wait([made], _POLL.total_seconds()).done:
            check()
            if time.monotonic() > deadline:
                raise RuntimeError(f"The workers could not connect to each other in {_CONNECT_S:g} s.")
        return made.result().pop()

    c10d.ProcessGroupGloo = make
    try:
        yield
    finally:
        c10d.ProcessGroupGloo = backend


def close_connections(group: dist.ProcessGroup) -> None:
    """Let a receive time out, at which gloo closes the group's connections and fails what is pending on them."""
    if group.size() > 1:
        with contextlib.suppress(RuntimeError):
            group.recv_anysource([torch.empty(1)], _UNUSED_TAG).wait(timedelta(milliseconds=1))


def wait(work: dist.Work, check: Callable[[], None]) -> None:
    """Wait for a collective, unless `check` raises."""
    while not work.is_completed():
        check()
        with contextlib.suppress(RuntimeError):  # still going, or a failure that the last line raises
            work.wait(_POLL)
    work.wait()


@contextlib.contextmanager
def abortable_waits(check: Callable[[], None], *, on_gpu: bool) -> Iterator[None]:
    """For collectives that other libraries wait for: a thread does the waiting, and is left behind if `check` raises.

    They cannot be polled as in `wait`, since a send or a receive closes its connections when a wait times out.
    """
    original: Any = dist.Work.wait
    waiter, caller = futures.ThreadPoolExecutor(1, "shoal-wait"), threading.get_ident()

    def abortable(work: dist.Work, *timeout: Any) -> Any:
        if timeout or threading.get_ident() != caller or work.is_completed():
            return original(work, *timeout)
        waited = waiter.submit(original, work)
        while not futures.wait([waited], _POLL.total_seconds()).done:
            check()
        result = waited.result()
        return original(work) if on_gpu else result  # which makes this thread's stream wait for the copies

    dist.Work.wait = abortable  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        dist.Work.wait = original  # type: ignore[method-assign]
        waiter.shutdown(wait=False)


def free_in_background(groups: list[Any]) -> None:
    """Empty `groups` in another thread, since freeing a group with a stuck collective blocks until that times out."""
    threading.Thread(target=groups.clear, name="shoal-reaper", daemon=True).start()
