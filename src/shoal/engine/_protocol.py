"""The seam between the training loop and whatever holds the parameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn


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


@dataclass(frozen=True)
class Share:
    """This worker's part of a step."""

    count: int
    """The number of micro-batches in the whole step."""
    mine: Sequence[int]
    """Which of them this worker computes."""
    forward: Callable[[nn.Module, int], tuple[Tensor, float]]
    """Gives the summed loss and the weight of one micro-batch."""


@dataclass(frozen=True)
class Gradients:
    """The figures of a whole step, the same on every worker."""

    loss: float
    weight: float
    norm: float


class Engine(Protocol):
    """A step has two halves, so that it can be committed between them."""

    @property
    def device(self) -> torch.device: ...

    def compute_gradients(self, share: Share, group: Group) -> Gradients:
        """Leave the gradient of the step's mean loss ready to apply. If this raises, nothing has changed."""

    def apply_gradients(self) -> None:
        """Step the optimizer and the schedule."""

    def skip_gradients(self) -> None:
        """Step the schedule alone."""

    def discard_gradients(self) -> None:
        """Go back to the state before `compute_gradients`."""

    def evaluate(self, share: Share, group: Group) -> float:
        """The mean loss of the micro-batches, in evaluation mode."""

    def state_dict(self) -> dict[str, Any]:
        """All that another process needs to carry on. Its tensors are live, not copies."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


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
