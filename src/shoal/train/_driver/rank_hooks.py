"""Calls `after_report` and `after_exception`, the hooks of a `Callback` that see every rank."""

import copy
from collections import deque
from typing import Any

from shoal._runs import Callback, Checkpoint, EventLog, RunContext, overrides
from shoal._supervision import Raised
from shoal.errors import ConfigError, TrainingFailedError
from shoal.train._config import RunConfig

_HOOKS = [name for name in vars(Callback) if name.startswith(("on_", "after_"))]


def check_hooks(config: RunConfig) -> None:
    """Refuse a callback with a hook that a trainer would never call."""
    of_a_sweep = vars(config) | vars(config.failure_config)
    for name in filter(of_a_sweep.get, ("stop", "verbose", "chdir_to_trial_dir", "fail_fast")):
        raise ConfigError(f"Shoal's trainer does not support {name}=, which is for a Tuner. Leave it out.")
    for callback in config.callbacks or ():
        foreign = ["after_health_decision"]
        if not any(overrides(callback, hook) for hook in _HOOKS):
            foreign += [name for name in dir(callback) if name.startswith(("on_trial_", "on_experiment_"))]
        for hook in foreign:
            owner = next((kind for kind in type(callback).__mro__ if hook in vars(kind)), Callback)
            if not owner.__module__.startswith("shoal."):
                raise ConfigError(
                    f"Shoal's trainer does not support {hook}, a method of {type(callback).__name__}. "
                    f"It calls {', '.join(_HOOKS)}."
                )


class RankHooks:
    def __init__(self, log: EventLog, context: RunContext) -> None:
        self._tell, self._context = log.tell, context
        self._wanted = any(overrides(callback, "after_report") for callback in context.run_config.callbacks or ())
        self._reports: list[deque[dict[str, Any]]] = []  # each rank's that have not been told yet
        self._checkpoints: deque[Checkpoint | None] = deque()  # of those of rank 0's reports that are settled
        self._returned: set[int] = set()
        self._errors: dict[str, tuple[int, Raised]] = {}  # by worker. A peer's death may yet explain one.

    def begin(self, world_size: int) -> None:
        """End a generation, and start the next."""
        self._returned.update(range(len(self._reports)))
        self._tell_reports(closing=True)
        self._reports, self._checkpoints, self._returned = [deque() for _ in range(world_size)], deque(), set()

    def reported(self, rank: int, metrics: dict[str, Any]) -> None:
        if self._wanted and rank < len(self._reports):
            self._reports[rank].append(metrics)
            self._tell_reports()

    def settled(self, checkpoint: Checkpoint | None) -> None:
        """The checkpoint of rank 0's next report is whole, or there is none."""
        if self._wanted:
            self._checkpoints.append(checkpoint)
            self._tell_reports()

    def returned(self, rank: int) -> None:
        self._returned.add(rank)
        self._tell_reports()

    def raised(self, worker: str, rank: int, error: Raised) -> None:
        self._errors[worker] = rank, error

    def counted(self, worker: str) -> None:
        """The worker's exception was its own."""
        if worker in self._errors:
            rank, raised = self._errors.pop(worker)
            self._tell_error(rank, TrainingFailedError(f"{raised}\n\n{raised.traceback}", raised.type, raised.message))

    def lost(self, rank: int, text: str) -> None:
        self._tell_error(rank, TrainingFailedError(text, None, text))

    def _tell_error(self, rank: int, error: Exception) -> None:
        self._tell(
            lambda callback: callback.after_exception(run_context=self._context, worker_exceptions={rank: error})
        )

    def _tell_reports(self, *, closing: bool = False) -> None:
        while any(self._reports) and (self._checkpoints or closing):
            if not all(waiting or rank in self._returned for rank, waiting in enumerate(self._reports)):
                return
            metrics = [waiting.popleft() if waiting else {} for waiting in self._reports]
            self._tell_report(metrics, self._checkpoints.popleft() if self._checkpoints else None)

    def _tell_report(self, metrics: list[dict[str, Any]], checkpoint: Checkpoint | None) -> None:
        self._tell(
            lambda callback: callback.after_report(
                run_context=self._context, metrics=copy.deepcopy(metrics), checkpoint=checkpoint
            )
        )
