"""In a worker: saves a checkpoint after each evaluation that is the best so far. The driver then spares it."""

from collections.abc import Mapping
from typing import Any

from shoal.recipes._run.job import Job, best_step
from shoal.train import LoopHook, StepBoundary

_STATE = "best"


class KeepBest(LoopHook):
    """The next step waits for that save. So if its writer is lost, the others still have the state to write."""

    def __init__(self, job: Job) -> None:
        (self._metric, self._order), self._every = job.best_by, job.config.eval_every
        self._best: dict[str, float] = {}  # by metric, since each held-out set has its own
        self._unsaved: tuple[int, bool] | None = None  # the step, and whether its evaluation came late
        self._group: object = None

    def note(self, metrics: Mapping[str, Any], *, is_late: bool = False) -> None:
        """Takes a step's metrics. A checkpoint from before a late evaluation lacks them, and is written again."""
        best = best_step([{"step": -1, **self._best}, metrics], self._metric, self._order)
        if best is not None and best[0] > 0:
            self._best[self._metric], self._unsaved = best[1], (best[0], is_late)

    def before_step(self, boundary: StepBoundary) -> None:
        is_new, self._group = boundary.group is not self._group, boundary.group
        if not is_new and boundary.index % self._every:
            return
        # A worker that has just joined knows of no evaluation.
        unsaved = boundary.gather(self._unsaved, tuple[int, bool] | None)
        if late := [is_late for step, is_late in filter(None, unsaved) if step == boundary.index]:
            boundary.save(again=any(late))
        self._unsaved = None

    def state_dict(self) -> dict[str, Any]:
        return {_STATE: dict(self._best)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best = dict(state.get(_STATE, {}))
