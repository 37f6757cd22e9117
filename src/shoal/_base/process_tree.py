"""Ends a process together with whatever it has started."""

import contextlib
import ctypes
import os
import signal

import psutil

_PR_SET_PDEATHSIG = 1


def kill_tree(process: psutil.Process) -> None:
    """A process that has already ended is left alone, even if another has taken its id."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for one in (*process.children(recursive=True), process):
            with contextlib.suppress(psutil.NoSuchProcess):
                one.kill()


def follow_parent(parent: int) -> None:
    """In a fork: end with the parent, and leave it to the parent to act on Ctrl-C and on a closed terminal."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
