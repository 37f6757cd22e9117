"""What the driver works out once, and sends to every worker."""

import math
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from shoal._lm import DEFAULT_SCOPE, Scope
from shoal._runs import value_of
from shoal._step import OptimizerConfig
from shoal.recipes._run.loss import Loss
from shoal.wire import Address


@dataclass(frozen=True)
class Job:
    """What the driver has worked out for a run. A recipe's `train` gets it.

    Attributes:
        recipe: The recipe's name.
        config: The settings, as an instance of the recipe's `config`, with their defaults filled in.
        model_folder: Where the driver has the base model.
        rows: The tokenized rows of `data`, as the recipe's `Setup.read` returned them.
        held_out: Those of `eval_data`.
        steps: The length of the whole run.
        seed: For the order of rows and for random draws. In a swarm, each peer has its own.
        optimizer: The optimizer's settings, and the schedule.
        dtype: What the model computes in.
        export_to: Where the finished model waits for the driver to publish it. None if it has been published.
        loss: The recipe's loss, as a function of `(logprobs, rows)` alone.
        steps_per_epoch: How many steps one pass over `rows` takes.
        data_files: The files on the driver's machine that `rows` and `held_out` were read from.
        aim: As in `Setup`.
        only_evaluates: Whether the workers are only to evaluate `held_out`, and then return.
        peer: In a swarm, where workers reach the driver's peer.
        scope: Which of the model's weights are trained.
        start: The steps that the run had done when this driver began.
        held_out_sets: The fingerprint of each held-out set that the run has had, in the order that they came.
        eval_prefix: What the names of `held_out`'s metrics begin with.
        evaluated: After which steps `held_out` had been evaluated when this driver began.
    """

    recipe: str
    config: Any
    model_folder: Path
    rows: Any
    held_out: Any
    steps: int
    seed: int
    optimizer: OptimizerConfig
    dtype: Literal["float32", "bfloat16"]
    export_to: Path | None
    loss: Loss | None
    steps_per_epoch: int
    data_files: tuple[Path, ...] = ()
    aim: tuple[str, Literal["min", "max"]] = "loss", "min"
    only_evaluates: bool = False
    peer: Address | None = None
    scope: Scope = DEFAULT_SCOPE
    start: int = 0
    held_out_sets: tuple[str, ...] = ()
    eval_prefix: str = "eval_"
    evaluated: Set[int] = frozenset()

    @property
    def best_by(self) -> tuple[str, Literal["min", "max"]]:
        """The metric by which a step is the best, and which end of it is best."""
        return self.eval_prefix + self.aim[0], self.aim[1]

    def owes_evaluation(self, step: int, evaluated: Set[int]) -> bool:
        """Whether an evaluation is due after this step, and missing. A new held-out set is due where a run resumes."""
        every = self.config.eval_every
        due = step == self.steps or bool(every and step % every == 0) or (step == self.start and not evaluated)
        return self.held_out is not None and (step > 0 or self.only_evaluates) and due and step not in evaluated


def best_step(history: Iterable[Mapping[str, Any]], metric: str, order: str) -> tuple[int, float] | None:
    """The first step with the best finite value of a metric, and that value."""
    values = ((row["step"], value_of(row, metric)) for row in history if "step" in row)
    finite = [(step, value) for step, value in values if value is not None and not math.isnan(value)]
    return (min if order == "min" else max)(finite, key=lambda one: one[1], default=None)


def evaluated_in(row: Mapping[str, Any], prefix: str) -> set[int]:
    """The steps after which the evaluations in a line of metrics were made. The one before training is after step 0."""
    steps = {prefix: row["step"], f"initial_{prefix}": 0}
    return {step for start, step in steps.items() if any(name.startswith(start) for name in row)}
