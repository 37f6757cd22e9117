"""Batches that are made as the run goes, in place of a dataset."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from shoal._step import Group, Stepper
    from shoal.train._loop.join_and_commit import Solo

_Value = TypeVar("_Value")


class Turn:
    """One attempt at a step, by one group of workers. If the group changes, its calls raise: let that pass.

    Attributes:
        index: The steps committed, which is also the index of the next.
    """

    def __init__(
        self, index: int, group: "Group", peers: "Solo", stepper: "Stepper", *, orphaned: bool = False
    ) -> None:
        self.index, self.rank, self.world_size = index, group.rank, group.size
        self._group, self._peers, self._stepper, self._orphaned = group, peers, stepper, orphaned

    def check(self) -> None:
        """Call this at least every few seconds while waiting or working, so that the run can regroup or stop."""
        self._peers.mark_progress()
        self._peers.check(orphaned=self._orphaned)
        self._group.check()

    def gather(self, value: _Value, kind: Any = Any) -> list[_Value]:
        """Every worker's value, by rank. All must call it. Values travel as msgpack, and are decoded as `kind`."""
        from shoal._step import gather

        if self.world_size == 1:
            return [value]
        link: Any = self._group
        self.check()
        with link.guarded():
            return gather(link, value, kind)

    def offloaded(self) -> AbstractContextManager[None]:
        """Free the device for the block: of a whole model's optimizer state and gradients, or of all of an engine."""
        self._peers.secure_snapshot()
        return self._stepper.offloaded()

    def warn(self, event: str, text: str) -> None:
        """Have rank 0 add a warning to the run's events."""
        self._peers.warn(event, text)


class BatchSource:
    """Gives `ElasticLoop` each step's batch. Every worker has its own, and they are all called alike.

    A step may be asked for again, after a failure, and an earlier one after a replay. It has been trained only
    once the loop yields it. If a method raises one of Shoal's errors, the run saves, and then fails with it.
    """

    def batch(self, turn: Turn) -> Sequence[Any]:
        """The samples of step `turn.index`, the same on every worker. With none, the weights are left alone."""
        raise NotImplementedError

    def computed(self, turn: Turn) -> None:
        """The gradients are ready, and the step is not committed yet."""

    def evaluate(self, turn: Turn) -> None:
        """Called before the first step, after the last, and at `eval_every`.

        If workers are lost meanwhile, each survivor that has the whole model is called again, as a group of one.
        """
