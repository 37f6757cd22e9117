"""Batches that are made as the run goes, in place of a dataset."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:  # `import shoal.train` loads this module, and must not load torch
    from shoal._step import Group, Stepper
    from shoal.train._loop.join_and_commit import StandaloneWorker

_Value = TypeVar("_Value")


class Turn:
    """One attempt at a step, by one group of workers. A `BatchSource` gets it with each call.

    If the group changes, its methods raise an exception, which you must not catch.

    Attributes:
        index: The number of steps committed, which is also the index of the next.
        rank: This worker's rank in the group.
        world_size: The number of workers in the group.
    """

    def __init__(
        self, index: int, group: "Group", worker: "StandaloneWorker", stepper: "Stepper", *, group_lost: bool = False
    ) -> None:
        self.index, self.rank, self.world_size = index, group.rank, group.size
        self._group, self._worker, self._stepper, self._group_lost = group, worker, stepper, group_lost

    def check(self) -> None:
        """Call this at least every few seconds while waiting or working, so that the run can regroup or stop."""
        self._worker.mark_progress()
        self._worker.check(group_lost=self._group_lost)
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
        """A context in which the optimizer's state, the gradients and an engine's weights are off the device."""
        self._worker.secure_snapshot()
        return self._stepper.offloaded()

    def warn(self, event: str, text: str) -> None:
        """Have rank 0 add a warning to the run's events."""
        self._worker.warn(event, text)


class BatchSource:
    """Gives `ElasticLoop` each step's batch. Every worker has its own source, and all get the same calls.

    A step may be asked for again, after a failure, and an earlier one after a replay. It has been trained only
    once the loop yields it. If a method raises one of Shoal's errors, the run saves, and then fails with it.
    """

    def batch(self, turn: Turn) -> Sequence[Any]:
        """The samples of step `turn.index`, the same on every worker. With none, the step is skipped."""
        raise NotImplementedError

    def computed(self, turn: Turn) -> None:
        """Called when the gradients are ready, before the step is committed."""

    def evaluate(self, turn: Turn) -> None:
        """Called before the first step, after the last, and at `eval_every`.

        If workers are lost meanwhile, each survivor that has the whole model is called again, as a group of one.
        """
