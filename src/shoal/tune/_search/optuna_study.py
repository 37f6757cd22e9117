"""TPE, through an Optuna study in memory. A restored sweep replays its trials into it."""

import math
import random
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from shoal._runs import last_value
from shoal.tune._search.space import Distribution, Domain, Draws, Options, Space


class Study:
    """Trials are known by their numbers."""

    def __init__(self, space: Space, metric: str, mode: str, *, startup: int, seed: int, begun: int) -> None:
        self._space, self._metric, self._mode, self._startup, self._seed = space, metric, mode, startup, seed
        self._trials: dict[int, optuna.Trial] = {}
        self._distributions = {name: _distribution(domain) for name, domain in space.dimensions.items()}
        seed = random.Random(f"{self._seed}:{begun}").getrandbits(32)  # so that a restore does not draw again
        sampler = optuna.samplers.TPESampler(n_startup_trials=self._startup, seed=seed)
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        direction: Any = "minimize" if self._mode == "min" else "maximize"
        self._study = optuna.create_study(sampler=sampler, direction=direction)
        optuna.logging.set_verbosity(verbosity)

    def propose(self, number: int) -> Draws:
        fixed = self._space.grid_point(number) if number >= self._startup else self._space.draw(self._seed, number)
        return self.recall(number, fixed).params | fixed

    def recall(self, number: int, fixed: Draws) -> optuna.Trial:
        """Begin a trial with these draws, such as one of an earlier `fit()`."""
        if fixed:
            self._study.enqueue_trial(fixed)
        trial = self._trials[number] = self._study.ask(self._distributions)
        return trial

    def ended(self, number: int, outcome: str, rows: list[dict[str, Any]]) -> None:
        if (trial := self._trials.pop(number, None)) is None:  # It had ended, and has failed since.
            return
        if outcome == "failed" or (value := last_value(rows, self._metric)) is None:
            self._study.tell(trial, state=TrialState.FAIL)
        elif outcome == "pruned":
            trial.report(value, len(rows))  # TPE ranks pruned trials by how far they got.
            self._study.tell(trial, state=TrialState.PRUNED)
        else:  # TPE should keep away from where training diverges
            worst = math.inf if self._mode == "min" else -math.inf
            self._study.tell(trial, worst if math.isnan(value) else value)


def _distribution(domain: Domain) -> BaseDistribution:
    if isinstance(domain, Options):
        return CategoricalDistribution(range(len(domain.values)))
    if isinstance(domain, Distribution):
        return FloatDistribution(0, 1)
    if domain.kind == "randint":
        return IntDistribution(int(domain.lower), int(domain.upper) - 1)
    return FloatDistribution(domain.lower, domain.upper, log=domain.kind == "loguniform")
