"""`Setup`: what the driver does differently for each recipe."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from shoal.errors import ShoalError

if TYPE_CHECKING:  # `shoal --help` reads the recipes, and should not wait for these
    from shoal._lm import ModelSource
    from shoal._runs import ErrorStatus, Facts
    from shoal.cluster import Cluster
    from shoal.recipes._run.job import AnyJob
    from shoal.train import StageWork


@dataclass(frozen=True)
class Extras:
    """What a recipe adds to the work of a run.

    Attributes:
        arguments: For the recipe's `train`, after the job.
        stages: Processes that run beside the workers.
        inputs: The names of further files that workers may fetch, by their folder.
        memory_advice: What else to lower if a worker runs out of memory.
        obstacle: Returns an error once something that all the processes need is lost. The run then fails with it.
    """

    arguments: tuple[Any, ...] = ()
    stages: "tuple[StageWork, ...]" = ()
    inputs: Mapping[str, Sequence[str]] = field(default_factory=dict)
    memory_advice: str = ""
    obstacle: Callable[[], ShoalError | None] | None = None


@dataclass
class Setup:
    """The driver's part of a recipe. This one reads `data` as `sft` does. Extend it to read or run anything else.

    Attributes:
        source: What is known of the base model before its weights are read.
        tokenizer: The base model's.
        cluster: Where the run's processes start.
        gpus: How many GPUs the cluster has now.
        resuming: Whether the run directory has checkpoints or a model, and so tokens that the run must keep.
        preload: Further modules for the fork server to import before it starts a process.
    """

    source: "ModelSource"
    tokenizer: Any
    cluster: "Cluster"
    gpus: int
    resuming: bool
    preload: ClassVar[tuple[str, ...]] = ()

    @staticmethod
    def locate(config: Any) -> Any:
        """Make the config's paths absolute, and check what can be checked before the slow imports."""
        from shoal.recipes._run.resolving import locate

        return locate(config)

    def resolve(self, config: Any) -> Any:
        """Fill in the recipe's own defaults. Those that all recipes have are filled in afterwards."""
        return config

    def read(self, config: Any, path: Path, cache: Path, on_progress: Callable[[int], None]) -> Any:
        """Tokenize a data file into the folder `cache`, and return its rows. `on_progress` takes the count so far."""
        from shoal._data import prepare
        from shoal.recipes._run.resolving import data_options

        return prepare(path, self.tokenizer, data_options(config, self.source), cache, on_progress, self.resuming)

    def steps_per_epoch(self, config: Any, rows: Any) -> int:
        """How many steps one pass over the rows takes."""
        return math.ceil(len(rows) / int(config.batch_size))

    def tokens(self, config: Any, rows: Any) -> tuple[float, int]:
        """How many tokens a step computes, and how many should fit in one micro-batch. They size micro-batches."""
        return min(config.batch_size, len(rows)) * rows.summary.tokens / len(rows), 0

    def own_facts(self, job: "AnyJob") -> "Facts":
        """What else a resume may not change, such as the user's code that the recipe calls."""
        return {}

    def fixes_error(self, before: "Facts", error: "ErrorStatus") -> bool:
        """Whether that code differs from the stored facts only where the error that stopped the run asked for it."""
        return False

    def saves_samples(self, config: Any) -> bool:
        """Whether the run copies text from the data into `samples/`, which must then be as private as the data."""
        return False

    def beside(self, job: "AnyJob") -> contextlib.AbstractContextManager[Extras]:
        """Start what must run beside the workers, and stop it when the block ends."""
        return contextlib.nullcontext(Extras())
