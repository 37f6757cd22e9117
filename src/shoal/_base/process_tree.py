"""Ends a process together with whatever it has started."""

import contextlib

import psutil


def kill_tree(process: psutil.Process) -> None:
    """A process that has already ended is left alone, even if another has taken its id."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for one in (*process.children(recursive=True), process):
            with contextlib.suppress(psutil.NoSuchProcess):
                one.kill()
