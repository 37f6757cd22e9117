"""What the driver works out once, and sends to every worker."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from shoal.engine import OptimizerConfig
from shoal.engine._lm.scope import DEFAULT_SCOPE, Scope
from shoal.recipes._data import StoredRows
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
    held_out_sets: tuple[str, ...] = ()
    """The fingerprint of each held-out set that the run has had, in the order that they came."""


AnyJob = Job[Any, Any]
