"""What the driver works out once, and sends to every worker."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from shoal._lm import DEFAULT_SCOPE, Scope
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
        optimizer: AdamW's settings, and the schedule.
        dtype: What the model computes in.
        export_to: Where the finished model waits for the driver to publish it. None if it has been published.
        loss: The recipe's loss, as a function of `(logprobs, rows)` alone.
        steps_per_epoch: How many steps one pass over `rows` takes.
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
    peer: Address | None = None
    scope: Scope = DEFAULT_SCOPE
    start: int = 0
    held_out_sets: tuple[str, ...] = ()
    eval_prefix: str = "eval_"
    evaluated: Set[int] = frozenset()

    def owes_evaluation(self, step: int, evaluated: Set[int]) -> bool:
        """Whether an evaluation is due after this step, and missing. A new held-out set is due where a run resumes."""
        every = self.config.eval_every
        due = step == self.steps or bool(every and step % every == 0) or (step == self.start and not evaluated)
        return self.held_out is not None and step > 0 and due and step not in evaluated


def evaluated_in(row: Mapping[str, Any], prefix: str) -> set[int]:
    """The steps after which the evaluations in a line of metrics were made. The one before training is after step 0."""
    steps = {prefix: row["step"], f"initial_{prefix}": 0}
    return {step for start, step in steps.items() if any(name.startswith(start) for name in row)}
