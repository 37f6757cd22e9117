"""Giving up a gloo group, which gloo has no call for.

A collective whose peer is frozen, or dead but not its neighbour, blocks until its timeout. `close_connections`
ends those. It cannot end one that was in the middle of a message, since gloo then signals nobody. So no thread
that matters may wait on gloo without `wait`, or drop the last reference to a group, which joins its threads.
"""

import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_POLL = timedelta(milliseconds=25)
_UNUSED_TAG = 0x53484F41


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


def reap(groups: list[Any]) -> None:
    """Empty `groups` in the background. One with a stuck collective goes when that times out."""
    threading.Thread(target=groups.clear, name="shoal-reaper", daemon=True).start()
