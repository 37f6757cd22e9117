"""Checks what a recipe's loss returns, and turns its further sums into metrics of the whole step."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shoal.errors import UsageError
from shoal.recipes._run.loss import Loss, Row
from shoal.train import LoopHook, StepBoundary, Turn

_Sums = tuple[float, dict[str, float]]
"""A micro-batch's weight, and its further sums."""
_HELD_OUT_NAME = re.compile(r"(initial_)?eval\d*_")


class MeteredLoss(LoopHook):
    """Wraps a loss. As a hook of the loop, it gathers the sums before a step commits, so no failure loses them.

    A micro-batch may be computed more than once, and by several workers. Each counts once.

    Attributes:
        of_step: The metrics of the latest step.
        of_evaluations: Those of each evaluation since that step began.
    """

    def __init__(self, loss: Loss) -> None:
        self._loss = loss
        self._of_micro_batches: dict[int, _Sums] = {}  # of the step
        self._recording, self._index = self._of_micro_batches, 0
        self.of_step: dict[str, float] = {}
        self.of_evaluations: dict[int, dict[str, float]] = {}

    def __call__(self, logprobs: Sequence[Tensor], rows: Sequence[Row]) -> tuple[Tensor, float]:
        loss, weight, sums = _checked(self._loss(logprobs, rows))
        self._recording[self._index] = weight, sums
        return loss, weight

    def before_step(self, boundary: StepBoundary) -> None:
        self._recording, self.of_evaluations = self._of_micro_batches, {}

    def begin_micro_batch(self, index: int) -> None:
        self._index = index
        self._recording.pop(index, None)

    def counted(self, micro_batches: Collection[int]) -> None:
        for index in self._of_micro_batches.keys() - micro_batches:
            del self._of_micro_batches[index]

    def computed(self, turn: Turn) -> None:
        self.of_step = self._means(turn, self._of_micro_batches)

    def evaluating(self, turn: Turn) -> None:
        self._recording = {}

    def evaluated(self, turn: Turn) -> None:
        self.of_evaluations[turn.index] = self._means(turn, self._recording)
        self._recording = self._of_micro_batches

    def _means(self, turn: Turn, mine: dict[int, _Sums]) -> dict[str, float]:
        parts = {
            index: part for worker in turn.gather(mine, dict[int, _Sums]) for index, part in worker.items()
        }.values()
        if not (weight := _total([weight for weight, _ in parts])):
            return {}
        names = sorted({name for _, sums in parts for name in sums})
        return {name: _total([sums.get(name, 0.0) for _, sums in parts]) / weight for name in names}


def _total(values: list[float]) -> float:
    """The same whichever worker computed which value. `fsum` refuses infinities of both signs."""
    return math.fsum(values) if all(map(math.isfinite, values)) else sum(values)


def _checked(result: Any) -> tuple[Tensor, float, dict[str, float]]:
    match result:
        case (Tensor() as loss, weight):
            sums: Mapping[Any, Any] = {}
        case (Tensor() as loss, weight, Mapping() as sums):
            pass
        case _:
            kinds = [type(one).__name__ for one in (result if isinstance(result, tuple | list) else [result])]
            raise UsageError(
                "A recipe's loss must return (summed_loss, weight), or (summed_loss, weight, {name: sum}), where the "
                f"first is a tensor. It returned ({', '.join(kinds)}). For a mean over n tokens, return (mean * n, n)."
            )
    if loss.numel() != 1:
        raise UsageError(f"The recipe's loss returned a tensor of shape {tuple(loss.shape)}. Return its sum.")
    if torch.is_grad_enabled() and not loss.requires_grad and loss != 0:
        raise UsageError("The recipe's loss has no gradient. Compute it from logprobs, without detach() or item().")
    if not 0 <= (weight := _number("the weight", weight)) < math.inf:
        raise UsageError(f"The recipe's loss returned a weight of {weight}. It counts tokens or examples.")
    for name in sums:
        if not isinstance(name, str) or _HELD_OUT_NAME.match(name):
            fix = "Use text that does not begin with eval_."
            raise UsageError(f"The recipe's loss cannot name a metric {name!r}. {fix}")
    return loss, weight, {name: _number(f"the metric {name!r}", value) for name, value in sums.items()}


def _number(what: str, value: Any) -> float:
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"The recipe's loss must return one number as {what}, not {value!r:.200}.") from None
