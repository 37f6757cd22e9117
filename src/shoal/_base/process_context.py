"""What this process is a part of. A worker or a trial sets it as it starts, and the packages below them read it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any


@dataclass
class ProcessContext:
    """The values are untyped here because higher packages define them."""

    call: Any = None
    """In a trainer's worker, the call of the training function that is under way."""
    trial: Any = None
    """In a trial's process, the trial."""
    mark_progress: Callable[[], None] = lambda: None
    """Tells the process's supervisor, if it has one, that the process is not hung. Any thread may call it."""
    known_work: Callable[[], AbstractContextManager[None]] = nullcontext
    """Within its block, using a processor is no progress, so an endless loop counts as a hang."""


this_process = ProcessContext()
