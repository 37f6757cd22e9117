"""Checks what a recipe's loss returns. The loop adds up its further sums, and a recipe records their means."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from shoal._step import Evaluation, LossResult, Metrics, checked_loss
from shoal.errors import UsageError
from shoal.recipes._run.loss import Loss, Row
from shoal.train import LoopHook, StepBoundary, Turn

_HELD_OUT_NAME = re.compile(r"(initial_)?eval\d*_")


def with_checks(loss: Loss) -> Loss:
    def checked(logprobs: Sequence[Tensor], rows: Sequence[Row]) -> LossResult:
        result = checked_loss(loss(logprobs, rows), "The recipe's loss")
        if torch.is_grad_enabled() and not result.loss.requires_grad and result.loss != 0:
            raise UsageError("The recipe's loss has no gradient. Compute it from logprobs, without detach() or item().")
        if name := next(filter(_HELD_OUT_NAME.match, result.sums), None):
            raise UsageError(
                f"The recipe's loss cannot name a metric {name!r}. Use one that does not begin with eval_."
            )
        return result

    return checked


def means(sums: Metrics, weight: float) -> Metrics:
    return {name: total / weight for name, total in sums.items()} if weight else {}


class HeldOutMeans(LoopHook):
    """Keeps the means of each evaluation since the latest step began, by the number of steps before it."""

    def __init__(self) -> None:
        self.by_step: dict[int, Metrics] = {}

    def before_step(self, boundary: StepBoundary) -> None:
        self.by_step = {}

    def evaluated(self, turn: Turn, evaluation: Evaluation) -> None:
        self.by_step[turn.index] = means(evaluation.metrics, evaluation.weight)
