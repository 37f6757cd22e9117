"""Named points in the code at which a test can kill, stall or fail a process. Outside tests they do nothing."""

from collections.abc import Callable
from typing import Any

fault_hooks: dict[str, Callable[..., None]] = {}
"""What to call at each point. A test sets an entry in the process that it wants to disturb."""


def fault_point(name: str, *details: Any) -> None:
    if hook := fault_hooks.get(name):
        hook(*details)
