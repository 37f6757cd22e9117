"""The interface between the training loop and a stepper, which holds the parameters and computes gradients."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from shoal._step.loss_result import Evaluation, Metrics
from shoal._step.micro_batches import balance


class GroupBroken(Exception):
    """A collective failed or was aborted. The group is of no further use."""


class Group:
    """The workers that compute one step together. Every call may raise `GroupBroken`."""

    rank: int
    size: int

    def all_reduce(self, tensor: Tensor, *, maximum: bool = False) -> None:
        """Start to sum `tensor` in place, or to take its maximum."""

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Start to overwrite `tensor` with that of rank `source`."""

    def wait(self) -> None:
        """Wait for all that was started. A group that has broken may still write to those tensors at any time."""

    def check(self) -> None:
        """Raise if the group has been aborted, so that a doomed step ends early."""


class GroupOfOne(Group):
    """The `Group` of a worker that trains by itself. Its collectives do nothing."""

    rank, size = 0, 1


class DataParallelRanks(NamedTuple):
    """This worker's data-parallel rank, the number of such ranks, and the number of workers that make them up."""

    data_rank: int
    data_size: int
    workers: int


@dataclass(frozen=True)
class Assignment:
    """A step's micro-batches, of which this worker computes a part.

    Attributes:
        costs: The size of each micro-batch of the whole step, in samples or tokens.
        begin: Seeds the random draws of the micro-batch with this index.
        load: Loads the micro-batch with this index.
        expect: Takes the indices that this worker is about to load, in order, so that they can be loaded ahead.
        check: Raises if the run is stopping. A group that has only lost a worker can still use a micro-batch.
        resumes: Whether this worker has had the very same micro-batches before, in a group that broke.
        await_state: Returns once this worker has the loop's state. A newcomer's may still be on its way.
        late_s: How long that may take.
    """

    costs: Sequence[int]
    place: DataParallelRanks
    begin: Callable[[int], None]
    load: Callable[[int], Any]
    expect: Callable[[Sequence[int]], None] = lambda _: None
    check: Callable[[], None] = lambda: None
    resumes: bool = False
    await_state: Callable[[], None] = lambda: None
    late_s: float = 0.0

    @property
    def count(self) -> int:
        return len(self.costs)

    def even_share(self) -> list[int]:
        """This worker's micro-batches, if every data-parallel rank gets as much."""
        return balance(self.costs, [1] * self.place.data_size)[self.place.data_rank]


@dataclass(frozen=True)
class Gradients:
    """The mean loss, the total weight and the gradient's norm of a whole step. They are the same on every worker.

    Attributes:
        metrics: The totals of the further sums that the loss function has returned.
        overflowed: The gradient is not finite, and a smaller loss scale may mend that.
    """

    loss: float
    weight: float
    norm: float
    metrics: Metrics = field(default_factory=dict)
    overflowed: bool = False

    @classmethod
    def of_sums(cls, loss: float, weight: float, norm: float, metrics: Metrics) -> "Gradients":
        """From the step's summed loss, and the norm of that sum's gradient."""
        return cls(loss / weight, weight, norm / weight, metrics) if weight else cls(math.nan, 0.0, 0.0, metrics)

    def factor(self, max_norm: float | None) -> float:
        """What turns the summed loss's gradients into the clipped ones of the mean loss."""
        return (1.0 if max_norm is None else min(max_norm / (self.norm + 1e-6), 1.0)) / self.weight

    def average_and_clip(self, gradients: list[Tensor], max_norm: float | None) -> None:
        """Turn the summed loss's gradients into the clipped ones of the mean loss, in place."""
        if gradients:
            torch._foreach_mul_(gradients, self.factor(max_norm))

    @property
    def usable(self) -> bool:
        return bool(self.weight) and math.isfinite(self.loss) and math.isfinite(self.norm)

    @property
    def is_faulty(self) -> bool:
        """Whether a figure is not finite, and the loss scale does not explain it."""
        return bool(self.weight) and not (self.usable or self.overflowed)


NO_GRADIENTS = Gradients(math.nan, 0.0, 0.0)
"""The result of a step that has no samples."""


@dataclass(frozen=True)
class Contribution:
    """One worker's part in a step.

    Attributes:
        kept: How many of the step's micro-batches the workers had finished in an earlier group.
        pace: How many times as long as the usual worker this one takes.
        by_speed: Whether the deal now goes by the paces.
        behind_s: How much longer than the usual worker this one has computed.
        nan_s: If this worker computed a NaN where others then did not, how long they took for that.
    """

    kept: int = 0
    pace: float = 1.0
    by_speed: bool = False
    behind_s: float = 0.0
    nan_s: float | None = None


class Stepper(Protocol):
    """Computes a step's gradients, and applies them in a separate call, so that the step can be committed between."""

    @property
    def device(self) -> torch.device: ...

    def place(self, group: Group) -> DataParallelRanks: ...

    def likely_share(self, assignment: Assignment, group: Group) -> list[int]:
        """The micro-batches that this worker will probably be dealt, of a step that has not begun."""

    def compute_gradients(self, assignment: Assignment, group: Group) -> tuple[Gradients, Contribution]:
        """Leave the gradient of the step's mean loss ready to apply. If this raises, nothing has changed."""

    def apply_gradients(self) -> None:
        """Step the optimizer and the schedule."""

    def skip_gradients(self) -> None:
        """Step the schedule alone."""

    def discard_gradients(self) -> None:
        """Go back to the state before `compute_gradients`."""

    def evaluate(self, assignment: Assignment, group: Group) -> Evaluation:
        """Run the loss on the micro-batches, in evaluation mode."""

    def offloaded(self) -> AbstractContextManager[None]:
        """Between steps: free what only training needs, for the length of the block."""


@runtime_checkable
class StepwideLoss(Protocol):
    """A loss function with a term that depends on the whole step, and not only on one micro-batch."""

    def survey(self, measure_step: Callable[[Callable[[], Tensor], int], Tensor]) -> None:
        """Look at the whole step before its gradients are computed.

        `measure_step(measure, size)` calls the loss on each micro-batch with no gradients, and after each takes `size`
        numbers from `measure()`. Every worker gets the same table, with a row for each micro-batch: its loss, its
        weight, and those numbers.
        """
