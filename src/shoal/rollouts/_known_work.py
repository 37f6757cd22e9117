"""Tells the controller when a stage's process holds rows."""

import contextlib
from collections.abc import Iterator

from shoal._base import this_process


@contextlib.contextmanager
def known_work() -> Iterator[None]:
    """Within the block, only marks and new code are progress, so an endless loop counts as a hang."""
    pulse = this_process.call.controller.pulse
    this_process.mark_progress()
    pulse.in_known_work = True
    try:
        yield
    finally:
        pulse.in_known_work = False
        this_process.mark_progress()
