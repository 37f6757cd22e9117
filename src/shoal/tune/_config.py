"""The tuner's settings. Each checks itself when it is made."""

import datetime
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from shoal._base import check_choice, check_count, check_positive
from shoal.cluster import check_resources
from shoal.errors import ConfigError

Outcome = Literal["finished", "pruned", "stopped", "failed"]
"""How a trial has ended."""


@dataclass(frozen=True)
class OptunaSearch:
    """Optuna's TPE: each config is chosen in the light of the trials that have ended.

    Attributes:
        n_startup_trials: Until this many have ended, configs are random.
    """

    n_startup_trials: int = 10

    def __post_init__(self) -> None:
        check_count("n_startup_trials", self.n_startup_trials)


@dataclass(frozen=True, kw_only=True)
class ASHAScheduler:
    """Optuna's asynchronous successive halving: at each rung, only the best of the trials so far go on.

    Attributes:
        time_attr: The reported value that rungs are measured in. "training_iteration" counts reports.
        grace_period: The first rung. Each further one is `reduction_factor` times the last.
        reduction_factor: One in this many trials passes a rung.
        max_t: A trial that gets this far is stopped, and counts as finished.
    """

    time_attr: str = "training_iteration"
    grace_period: int = 1
    reduction_factor: int = 4
    max_t: int | None = None

    def __post_init__(self) -> None:
        _check_name("time_attr", self.time_attr)
        check_count("grace_period", self.grace_period)
        check_count("reduction_factor", self.reduction_factor, 2)
        if self.max_t is not None:
            check_count("max_t", self.max_t, self.grace_period)


@dataclass(frozen=True)
class TuneConfig:
    """What a sweep looks for, and how.

    Attributes:
        metric: The reported value by which trials are compared.
        mode: Whether "min" or "max" is best.
        num_samples: How many trials to run for each point of the grid. -1 goes on until `time_budget_s`.
        max_concurrent_trials: By default, as many as the cluster has room for.
        search_alg: "random" (the default), "tpe", or an `OptunaSearch`.
        scheduler: "asha" or an `ASHAScheduler`, to stop poor trials early.
        time_budget_s: After this long, `fit()` saves and stops the running trials, and returns.
        seed: Fixes the random draws.
    """

    metric: str | None = None
    mode: Literal["min", "max"] | None = None
    num_samples: int = 1
    max_concurrent_trials: int | None = None
    search_alg: OptunaSearch | Literal["random", "tpe"] | None = None
    scheduler: ASHAScheduler | Literal["asha"] | None = None
    time_budget_s: float | datetime.timedelta | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.metric is not None:
            _check_name("metric", self.metric)
        if self.mode is not None:
            check_choice("mode", self.mode, "min", "max")
        if self.num_samples != -1:
            check_count("num_samples", self.num_samples)
        elif self.time_budget_s is None:
            raise ConfigError("num_samples=-1 would never end. Give a time_budget_s.")
        if self.max_concurrent_trials is not None:
            check_count("max_concurrent_trials", self.max_concurrent_trials)
        if self.time_budget_s is not None:
            check_positive("time_budget_s", budget_s_of(self))
        check_count("seed", self.seed, 0)
        if not (isinstance(self.search_alg, OptunaSearch) or self.search_alg in (None, "random", "tpe")):
            raise ConfigError(f"search_alg must be 'random', 'tpe' or an OptunaSearch, not {self.search_alg!r}.")
        if not (isinstance(self.scheduler, ASHAScheduler) or self.scheduler in (None, "asha")):
            raise ConfigError(f"scheduler must be 'asha' or an ASHAScheduler, not {self.scheduler!r}.")
        if ((tpe := tpe_of(self)) or self.scheduler) and not (self.metric and self.mode):
            raise ConfigError(f"{'TPE' if tpe else 'The scheduler'} compares trials. Give a metric and a mode.")


def tpe_of(config: TuneConfig) -> OptunaSearch | None:
    if isinstance(config.search_alg, str):
        return OptunaSearch() if config.search_alg == "tpe" else None
    return config.search_alg


def halving_of(config: TuneConfig) -> ASHAScheduler | None:
    return ASHAScheduler() if isinstance(config.scheduler, str) else config.scheduler


def budget_s_of(config: TuneConfig) -> float | None:
    budget = config.time_budget_s
    return budget.total_seconds() if isinstance(budget, datetime.timedelta) else budget


def _check_name(setting: str, name: object) -> None:
    if not isinstance(name, str) or not name:
        raise ConfigError(f"{setting} must be the name of a reported value, not {name!r}.")


@dataclass(frozen=True)
class Trainable:
    """A trial's function, with what its process needs."""

    function: Callable[..., object]
    resources: Mapping[str, float] | None = None
    """None is one CPU, which passes to the trial's trainer."""
    preload: tuple[str, ...] = ()
    trains: bool = False
    """Whether every trial is known to start a trainer."""

    def __call__(self, *arguments: Any) -> object:
        return self.function(*arguments)


def with_resources(trainable: Callable[..., object], resources: Mapping[str, float]) -> Trainable:
    """Reserve these for each trial's own process, in place of one CPU. Its trainers reserve their workers apart.

    Args:
        trainable: The trial's function.
        resources: Amounts of "CPU", "GPU" or custom resources, whole or not. With none, trials run on this machine.
    """
    if not isinstance(resources, Mapping) or not all(isinstance(name, str) for name in resources):
        raise ConfigError(f"with_resources takes amounts by name, such as {{'CPU': 2}}, not {resources!r}.")
    check_resources(resources, "with_resources")
    amounts = {name.upper() if name in ("cpu", "gpu") else name: amount for name, amount in resources.items() if amount}
    if (gpus := amounts.get("GPU", 0)) > 1 and gpus != int(gpus):
        raise ConfigError(f"with_resources: GPU must be a whole number or below 1, not {gpus}.")
    return Trainable(trainable.function if isinstance(trainable, Trainable) else trainable, amounts)
