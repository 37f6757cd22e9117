"""Conditions that end a trial or a whole sweep. Give one as `RunConfig(stop=...)`."""

import collections
import datetime
import math
import statistics
import time
from typing import Any, Literal

from shoal._base import check_choice, check_count, check_positive, check_range, refusing_names
from shoal._runs import ITERATION, value_of
from shoal.errors import ConfigError
from shoal.tune._unsupported import STOPPERS

__getattr__ = refusing_names(__name__, STOPPERS)


class Stopper:
    """Subclass it, and override one method or both. They are called in the tuner's process."""

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        """Whether this report is to be the trial's last."""
        return False

    def stop_all(self) -> bool:
        """Whether the sweep is to stop its trials, and start no more."""
        return False


class CombinedStopper(Stopper):
    """Stops when any of these does."""

    def __init__(self, *stoppers: Stopper) -> None:
        for stopper in stoppers:
            if not isinstance(stopper, Stopper):
                raise ConfigError(f"CombinedStopper takes instances of shoal.tune.Stopper, not {stopper!r}.")
        self._stoppers = stoppers

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return any(stopper(trial_id, result) for stopper in self._stoppers)

    def stop_all(self) -> bool:
        """Whether any of the stoppers stops the sweep."""
        return any(stopper.stop_all() for stopper in self._stoppers)


class MaximumIterationStopper(Stopper):
    """Ends each trial when its `training_iteration` reaches `max_iter`."""

    def __init__(self, max_iter: int) -> None:
        check_count("max_iter", max_iter)
        self._limit = max_iter

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return bool(result[ITERATION] >= self._limit)


class TimeoutStopper(Stopper):
    """Stops the sweep once `fit()` has run for `timeout` seconds."""

    def __init__(self, timeout: float | datetime.timedelta) -> None:
        self._seconds = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
        check_positive("timeout", self._seconds)
        self._deadline: float | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_deadline": None}

    def stop_all(self) -> bool:
        """Whether the time is up."""
        self._deadline = self._deadline or time.monotonic() + self._seconds
        return time.monotonic() >= self._deadline


class TrialPlateauStopper(Stopper):
    """Ends a trial whose metric has stopped changing.

    Args:
        metric: The reported value to watch.
        std: The standard deviation below which it has stopped.
        num_results: How many of the latest values that is taken over.
        grace_period: A trial makes at least this many reports.
        metric_threshold: Only a trial whose value is at least this good is ended.
        mode: Whether "min" or "max" is good. The threshold needs it.
    """

    def __init__(
        self,
        metric: str,
        std: float = 0.01,
        num_results: int = 4,
        grace_period: int = 4,
        metric_threshold: float | None = None,
        mode: Literal["min", "max"] | None = None,
    ) -> None:
        check_range("std", std)
        check_count("num_results", num_results)
        if metric_threshold is not None:
            check_choice("mode", mode, "min", "max")
        self._metric, self._std, self._count, self._grace = metric, std, num_results, grace_period
        self._threshold, self._sign = metric_threshold, -1 if mode == "min" else 1
        self._latest: dict[str, collections.deque[float]] = {}

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        if (value := value_of(result, self._metric)) is None:
            return False
        latest = self._latest.setdefault(trial_id, collections.deque(maxlen=self._count))
        latest.append(value)
        if result[ITERATION] < self._grace or len(latest) < self._count or any(map(math.isnan, latest)):
            return False
        is_good = self._threshold is None or self._sign * value >= self._sign * self._threshold
        return is_good and statistics.pstdev(latest) < self._std


class ExperimentPlateauStopper(Stopper):
    """Stops the sweep once the best values that its trials have reported are all close.

    Args:
        metric: The reported value to watch.
        std: The standard deviation within which they are close.
        top: How many of the best values that is taken over.
        mode: Whether "min" or "max" is best.
        patience: For how many reports in a row they must be close.
    """

    def __init__(
        self, metric: str, std: float = 0.001, top: int = 10, mode: Literal["min", "max"] = "min", patience: int = 0
    ) -> None:
        check_positive("std", std)
        check_count("top", top, 2)
        check_choice("mode", mode, "min", "max")
        check_count("patience", patience, 0)
        self._metric, self._std, self._top, self._mode, self._patience = metric, std, top, mode, patience
        self._best: list[float] = []
        self._close_for = 0

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        if (value := value_of(result, self._metric)) is not None and not math.isnan(value):
            self._best = sorted([*self._best, value], reverse=self._mode == "max")[: self._top]
            are_close = len(self._best) == self._top and statistics.pstdev(self._best) <= self._std
            self._close_for = self._close_for + 1 if are_close else 0
        return self.stop_all()

    def stop_all(self) -> bool:
        """Whether the best values have been close for long enough."""
        return self._close_for >= max(self._patience, 1)
