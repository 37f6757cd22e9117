"""The seam between the training loop and whatever holds the parameters."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from shoal.errors import UsageError


class GroupBroken(Exception):
    """A collective failed or was aborted. The group is of no further use."""


class Group(Protocol):
    """The workers that compute one step together. Every call may raise `GroupBroken`."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_reduce(self, tensor: Tensor, *, maximum: bool = False) -> None:
        """Start to sum `tensor` in place, or to take its maximum."""

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Start to overwrite `tensor` with that of rank `source`."""

    def wait(self) -> None:
        """Wait for all that was started. Once a group breaks, it may write to those tensors at any time."""

    def check(self) -> None:
        """Raise if the group has been aborted, so that a doomed step ends early."""


class Place(NamedTuple):
    """This worker's data-parallel rank, the number of such ranks, and the number of workers that make them up."""

    data_rank: int
    data_size: int
    workers: int


@dataclass(frozen=True)
class Assignment:
    """This worker's part of a step."""

    count: int
    """The number of micro-batches in the whole step."""
    mine: Sequence[int]
    """Which of them this worker computes."""
    begin: Callable[[int], None]
    """Seeds the random draws of a micro-batch."""
    load: Callable[[int], Any]


@dataclass(frozen=True)
class Gradients:
    """The figures of a whole step, the same on every worker."""

    loss: float
    weight: float
    norm: float

    @property
    def usable(self) -> bool:
        return bool(self.weight) and math.isfinite(self.loss) and math.isfinite(self.norm)


NOTHING = Gradients(math.nan, 0.0, 0.0)
"""Those of a step with no weight."""


class Stepper(Protocol):
    """A step has two halves, so that it can be committed between them."""

    @property
    def device(self) -> torch.device: ...

    def place(self, group: Group) -> Place: ...

    def compute_gradients(self, assignment: Assignment, group: Group) -> Gradients:
        """Leave the gradient of the step's mean loss ready to apply. If this raises, nothing has changed."""

    def apply_gradients(self) -> None:
        """Step the optimizer and the schedule."""

    def skip_gradients(self) -> None:
        """Step the schedule alone."""

    def discard_gradients(self) -> None:
        """Go back to the state before `compute_gradients`."""

    def evaluate(self, assignment: Assignment, group: Group) -> float:
        """The mean loss of the micro-batches, in evaluation mode."""

    def offloaded(self) -> AbstractContextManager[None]:
        """Between steps: free what only training needs, for the length of the block."""


class StepwideLoss(ABC):
    """A loss function with a term that depends on the whole step, and not only on one micro-batch."""

    @abstractmethod
    def survey(self, assignment: Assignment, group: Group, forward: Callable[[int], tuple[Tensor, float]]) -> None:
        """Look at the step before its gradients are computed. `forward` calls the loss on one of `share.mine`."""


class Alone:
    """The group of one."""

    rank = 0
    size = 1

    def all_reduce(self, tensor: Tensor, *, maximum: bool = False) -> None:
        pass

    def broadcast(self, tensor: Tensor, source: int) -> None:
        pass

    def wait(self) -> None:
        pass

    def check(self) -> None:
        pass


def checked_loss(result: Any) -> tuple[Tensor, float]:
    if isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[0], Tensor):
        loss, weight = result
        if loss.numel() != 1:
            raise UsageError(f"loss_fn returned a loss of shape {tuple(loss.shape)}. Return its sum.")
        if not float(weight) >= 0:
            raise UsageError(f"loss_fn returned a weight of {float(weight)}. It counts samples or tokens.")
        return loss, float(weight)
    raise UsageError(
        f"loss_fn must return (summed_loss, weight), not a {type(result).__name__}. "
        "For a mean over a batch of n, return (loss * n, n)."
    )
