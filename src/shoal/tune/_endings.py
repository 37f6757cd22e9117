"""Decides what a report means for its trial: to go on, to end, or with a population to be compared."""

import math
from collections.abc import Mapping
from typing import Any

from shoal._runs import value_of
from shoal.tune._config import Outcome, StopCondition, TuneConfig, aim_of, scheduler_of
from shoal.tune._population import Population
from shoal.tune._schedulers import ASHAScheduler, MedianStoppingRule, PopulationBasedTraining
from shoal.tune._search import Halving, Median
from shoal.tune.stopper import Stopper


class Endings:
    """Trials are known by number.

    Attributes:
        compared: The names that trials must report for the scheduler to have any effect.
        limited: The names that the stop condition has limits for.
        watches: Whether any report may be a trial's last, so that the trial must wait for the decision.
    """

    def __init__(self, tuning: TuneConfig, stop: StopCondition, seed: int) -> None:
        self._stop, self._scheduler = stop, scheduler_of(tuning)
        self._rule: Halving | Median | None = None
        self.population: Population | None = None
        self.compared: list[str] = []
        self.limited = list(stop) if isinstance(stop, Mapping) else []
        self.watches = stop is not None or self._scheduler is not None
        match self._scheduler:
            case ASHAScheduler() as halving:
                self._rule = Halving(halving.grace_period, halving.reduction_factor)
            case MedianStoppingRule() as median:
                self._rule = Median(median.grace_period, median.min_samples_required)
            case PopulationBasedTraining() as settings:
                self.population = Population(settings, seed)
        if self._scheduler is not None:
            self._metric, self._mode = aim_of(tuning, self._scheduler)
            self.compared = [self._metric, self._scheduler.time_attr]

    def outcome(self, number: int, trial_id: str, result: dict[str, Any]) -> Outcome | None:
        """How the trial ends, if this report is to be its last."""
        if result["done"] is True or self._meets_stop(trial_id, result):
            return "finished"
        return self.scheduled(number, result)

    def scheduled(self, number: int, row: dict[str, Any]) -> Outcome | None:
        """The scheduler's part of `outcome`. A restored sweep replays its reports through this."""
        if self._rule is None or (time := self._time_of(row)) is None:
            return None
        if isinstance(self._scheduler, ASHAScheduler) and time >= (self._scheduler.max_t or math.inf):
            return "finished"
        score = self._score_of(row)
        return "pruned" if score is not None and self._rule.is_poor(number, time, score) else None

    def stops_all(self) -> bool:
        return isinstance(self._stop, Stopper) and bool(self._stop.stop_all())

    def is_due(self, number: int, row: dict[str, Any]) -> bool:
        """Whether there is a population, and it is time to compare the trial with it."""
        return self.population is not None and self.population.is_due(number, self._time_of(row) or 0)

    def score(self, number: int, row: dict[str, Any]) -> bool:
        """Gives the population the trial's score if that is due, and returns whether it was."""
        if self.population is None or not self.is_due(number, row) or (score := self._score_of(row)) is None:
            return False
        self.population.score(number, self._time_of(row) or 0, score)
        return True

    def _time_of(self, row: dict[str, Any]) -> float | None:
        assert self._scheduler is not None
        time = value_of(row, self._scheduler.time_attr)
        return None if time is None or math.isnan(time) else time

    def _score_of(self, row: dict[str, Any]) -> float | None:
        value = value_of(row, self._metric)
        return -value if value is not None and self._mode == "min" else value

    def _meets_stop(self, trial_id: str, result: dict[str, Any]) -> bool:
        if not isinstance(self._stop, Mapping):
            return self._stop is not None and bool(self._stop(trial_id, result))
        values = ((value_of(result, name), limit) for name, limit in self._stop.items())
        return any(value is not None and value >= limit for value, limit in values)
