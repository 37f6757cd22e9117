"""What a trainer gives its controller to run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from shoal._runs import Inputs
from shoal.cluster import Resources
from shoal.errors import ShoalError


@dataclass(frozen=True)
class StageWork:
    """For processes beside the group."""

    role: str
    function: bytes
    count: int
    resources: Resources
    memory_advice: str


@dataclass(frozen=True)
class Work:
    function: bytes
    process_group: bool
    preload: tuple[str, ...]
    memory_advice: str
    inputs: Inputs = field(default_factory=dict)
    stages: tuple[StageWork, ...] = ()
    obstacle: Callable[[], ShoalError | None] | None = None
    """Gives the loss of something that all the processes need. No replacement mends that, so no budget covers it."""
    final_check: Callable[[list[dict[str, Any]]], ShoalError | None] | None = None
    """Takes the history of a run that has reached its end. If it gives an error, the run fails with that."""
