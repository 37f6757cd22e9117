"""What a controller runs: the workers' function, and any stages beside them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from shoal._runs import Inputs
from shoal._supervision import pickled, warm_modules
from shoal.cluster import Resources
from shoal.errors import ShoalError

WORKER_MODULE = "shoal.train._worker.main"
# Optimizers import dynamo at their first step, which takes over a second.
PRELOAD = (WORKER_MODULE, "shoal.train._loop.elastic_loop", "shoal.train._worker.torch_helpers", "torch._dynamo")


@dataclass(frozen=True)
class StageWork:
    """A stage: `count` processes that run one function beside the workers, such as GRPO's samplers."""

    role: str
    function: bytes
    count: int
    resources: Resources
    memory_advice: str


@dataclass(frozen=True)
class Work:
    """What the processes of a run do. `make_work` fills in `function` and `preload`."""

    function: bytes
    """The function and its arguments, pickled."""
    preload: tuple[str, ...]
    """The modules that the fork server imports before it starts a worker."""
    memory_advice: str
    """What to tell the user if a worker runs out of memory."""
    config: Any = None
    """A trainer's `train_loop_config`, for its callbacks."""
    inputs: Inputs = field(default_factory=dict)
    """The driver's folders that workers on other machines may fetch."""
    stages: tuple[StageWork, ...] = ()
    obstacle: Callable[[], ShoalError | None] | None = None
    """Returns an error once something that all the processes need is lost. The run then fails, whatever its budget."""
    final_check: Callable[[list[dict[str, Any]]], ShoalError | None] | None = None
    """Takes the history of a run that has reached its end. If it returns an error, the run fails with that."""


def make_work(function: Callable[..., object], arguments: Sequence[object] = (), **fields: Any) -> Work:
    """The work of calling `function(*arguments)` on every worker. `fields` are the other fields of `Work`."""
    return Work(pickled("training function", (function, tuple(arguments))), (*PRELOAD, *warm_modules()), **fields)
