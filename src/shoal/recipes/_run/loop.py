"""Making up for an evaluation that a stop or a failure cut short, or that is asked for late."""

from collections.abc import Callable

from shoal._step import Group
from shoal.train import LoopHook, StepBoundary


class MissedEvaluations(LoopHook):
    """
    Args:
        owes: Whether the run still needs an evaluation after this many steps. Rank 0's answer counts.
        record: Takes that number, and the loss on `eval_dataset` if there is one.
    """

    def __init__(self, owes: Callable[[int], bool], record: Callable[[int, float | None], None]) -> None:
        self._owes, self._record = owes, record
        self._asked: Group | None = None

    def before_step(self, boundary: StepBoundary) -> None:
        if boundary.group is not self._asked:  # only a resume or a broken group leaves an evaluation undone
            self._asked, index = boundary.group, boundary.index
            if index == boundary.next_index and boundary.gather(self._owes(index), bool)[0]:
                self._record(index, boundary.evaluate())
