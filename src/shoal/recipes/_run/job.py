"""What the driver works out once, and sends to every worker."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from shoal._data import StoredRows
from shoal._lm import DEFAULT_SCOPE, Scope
from shoal._step import OptimizerConfig
from shoal.recipes._run.config import TrainConfig
from shoal.wire import Address

Config = TypeVar("Config", bound=TrainConfig)
Rows = TypeVar("Rows", bound=StoredRows[Any])


@dataclass(frozen=True)
class Job(Generic[Config, Rows]):
    recipe: str
    config: Config
    """With its defaults resolved."""
    model_folder: Path
    rows: Rows
    held_out: Rows | None
    steps: int
    seed: int
    """For rows and random draws. In a swarm, each peer has its own."""
    optimizer: OptimizerConfig
    dtype: Literal["float32", "bfloat16"]
    export_to: Path | None
    """Where the finished model waits for the driver to publish it. None if that has been done."""
    peer: Address | None = None
    """Where the driver's part in a swarm is, if it has one."""
    scope: Scope = DEFAULT_SCOPE
    start: int = 0
    """The steps that the run had done when this driver began."""
    held_out_sets: tuple[str, ...] = ()
    """The fingerprint of each held-out set that the run has had, in the order that they came."""
    eval_prefix: str = "eval_"
    """What the names of `held_out`'s metrics begin with."""
    evaluated: Set[int] = frozenset()
    """After which steps `held_out` had been evaluated when this driver began."""

    def owes_evaluation(self, step: int, evaluated: Set[int]) -> bool:
        """Whether one is due after this step, and missing. A new held-out set's curve begins where the run resumes."""
        every = self.config.eval_every
        due = step == self.steps or bool(every and step % every == 0) or (step == self.start and not evaluated)
        return self.held_out is not None and step > 0 and due and step not in evaluated


def evaluated_in(row: Mapping[str, Any], prefix: str) -> set[int]:
    """The steps after which the evaluations in a line of metrics were made. The one before training is after step 0."""
    steps = {prefix: row["step"], f"initial_{prefix}": 0}
    return {step for start, step in steps.items() if any(name.startswith(start) for name in row)}


AnyJob = Job[Any, Any]
