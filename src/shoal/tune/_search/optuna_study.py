"""TPE and successive halving, through an Optuna study in memory. A restored sweep replays its trials into it."""

import math
import random
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from shoal._runs import ITERATION, last_value, value_of
from shoal.tune._config import Outcome, TuneConfig, halving_of, tpe_of
from shoal.tune._search.space import Domain, Draws, Options, Space


class Study:
    """Trials are known by their numbers."""

    def __init__(self, space: Space, config: TuneConfig, begun: int) -> None:
        self._space, self._config = space, config
        assert config.metric is not None
        self._metric, self._tpe, self._halving = config.metric, tpe_of(config), halving_of(config)
        self._trials: dict[int, optuna.Trial] = {}
        # Where each trial is next compared. Optuna gets only those reports, since it copies them all at each.
        self._rungs: dict[int, int] = {}
        self._distributions = {name: _distribution(domain) for name, domain in space.dimensions.items()}
        sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler()
        pruner: optuna.pruners.BasePruner = optuna.pruners.NopPruner()
        if self._tpe:
            seed = random.Random(f"{config.seed}:{begun}").getrandbits(32)  # so that a restore does not draw again
            sampler = optuna.samplers.TPESampler(n_startup_trials=self._tpe.n_startup_trials, seed=seed)
        if self._halving:
            pruner = optuna.pruners.SuccessiveHalvingPruner(
                min_resource=self._halving.grace_period, reduction_factor=self._halving.reduction_factor
            )
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        direction: Any = "minimize" if config.mode == "min" else "maximize"
        self._study = optuna.create_study(sampler=sampler, pruner=pruner, direction=direction)
        optuna.logging.set_verbosity(verbosity)

    def propose(self, number: int) -> Draws:
        informed = self._tpe is not None and number >= self._tpe.n_startup_trials
        fixed = self._space.grid_point(number) if informed else self._space.draw(self._config.seed, number)
        return self._ask(number, fixed).params | fixed

    def recall(self, number: int, draws: Draws, rows: list[dict[str, Any]]) -> None:
        """An earlier `fit()` began this trial."""
        self._ask(number, draws)
        for count, row in enumerate(rows, 1):
            self.early_end(number, row, count)  # it keeps the rungs that it has passed

    def early_end(self, number: int, row: dict[str, Any], count: int) -> Outcome | None:
        """How the trial should end, if this report, its `count`-th, is to be its last."""
        if (halving := self._halving) is None:
            return None
        time = value_of({ITERATION: count} | row, halving.time_attr)
        if time is None or math.isnan(time):
            return None
        if halving.max_t is not None and time >= halving.max_t:
            return "finished"
        if time < self._rungs[number] or (value := value_of(row, self._metric)) is None:
            return None
        while self._rungs[number] <= time:
            self._rungs[number] *= halving.reduction_factor
        self._trials[number].report(value, int(time))
        return "pruned" if self._trials[number].should_prune() else None

    def ended(self, number: int, outcome: Outcome, rows: list[dict[str, Any]]) -> None:
        trial, value = self._trials.pop(number), last_value(rows, self._metric)
        if outcome == "failed" or value is None:
            self._study.tell(trial, state=TrialState.FAIL)
        elif outcome == "pruned":
            self._study.tell(trial, state=TrialState.PRUNED)
        else:  # TPE should keep away from where training diverges
            worst = math.inf if self._config.mode == "min" else -math.inf
            self._study.tell(trial, worst if math.isnan(value) else value)

    def _ask(self, number: int, fixed: Draws) -> optuna.Trial:
        if self._tpe and fixed:
            self._study.enqueue_trial(fixed)
        trial = self._trials[number] = self._study.ask(self._distributions if self._tpe else None)
        self._rungs[number] = self._halving.grace_period if self._halving else 0
        return trial


def _distribution(domain: Domain) -> BaseDistribution:
    if isinstance(domain, Options):
        return CategoricalDistribution(range(len(domain.values)))
    if domain.kind == "randint":
        return IntDistribution(int(domain.lower), int(domain.upper) - 1)
    return FloatDistribution(domain.lower, domain.upper, log=domain.kind == "loguniform")
