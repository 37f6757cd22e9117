"""Schedulers compare a sweep's trials as they report, and stop or replace the poor ones."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from shoal._base import check_choice, check_count, check_positive, check_range, refuses
from shoal.errors import ConfigError
from shoal.tune._search import is_domain

_NO_PAUSE = "It never pauses a trial."
refuses_brackets = refuses(
    brackets=(1, "It has one bracket."), stop_last_trials=(True, "Give max_t=None, and no trial stops there.")
)


@refuses_brackets
@dataclass(frozen=True, kw_only=True)
class ASHAScheduler:
    """Asynchronous successive halving: at each rung, only the best of the trials so far go on.

    Attributes:
        time_attr: The reported value that rungs are measured in. "training_iteration" counts reports.
        grace_period: The first rung. Each further one is `reduction_factor` times the last.
        reduction_factor: One in this many trials passes a rung.
        max_t: A trial that gets this far is stopped, and counts as finished.
        metric: What it compares. By default the sweep's metric.
        mode: Whether "min" or "max" is best. By default the sweep's mode.
    """

    time_attr: str = "training_iteration"
    grace_period: float = 1
    reduction_factor: float = 4
    max_t: float | None = None
    metric: str | None = None
    mode: Literal["min", "max"] | None = None

    def __post_init__(self) -> None:
        _check_shared(self)
        check_positive("grace_period", self.grace_period)
        check_positive("reduction_factor", self.reduction_factor)
        if self.reduction_factor <= 1:
            raise ConfigError(f"reduction_factor must be above 1, not {self.reduction_factor!r}.")
        if self.max_t is not None:
            check_positive("max_t", self.max_t)
            if self.max_t < self.grace_period:
                raise ConfigError(f"max_t is {self.max_t}, below the grace_period of {self.grace_period}. Raise it.")


@refuses(min_time_slice=(0, _NO_PAUSE), hard_stop=(True, _NO_PAUSE))
@dataclass(frozen=True)
class MedianStoppingRule:
    """Stops a trial whose best value is worse than the median of the other trials' means up to the same time.

    Attributes:
        time_attr: The reported value that measures time.
        metric: What it compares. By default the sweep's metric.
        mode: Whether "min" or "max" is best. By default the sweep's mode.
        grace_period: No trial is stopped before this time, and the means leave out earlier reports.
        min_samples_required: How many other trials must have got as far.
    """

    time_attr: str = "time_total_s"
    metric: str | None = None
    mode: Literal["min", "max"] | None = None
    grace_period: float = 60.0
    min_samples_required: int = 3

    def __post_init__(self) -> None:
        _check_shared(self)
        check_range("grace_period", self.grace_period)
        check_count("min_samples_required", self.min_samples_required)


@refuses(
    log_config=(True, "Each change of a config is a `trial_exploited` event in events.jsonl."),
    require_attrs=(False, "A report without the metric or the time is passed over."),
)
@dataclass(frozen=True)
class PopulationBasedTraining:
    """At intervals, a poor trial goes on from a good one's checkpoint, with a changed copy of that one's config.

    Attributes:
        time_attr: The reported value that measures time.
        metric: What it compares. By default the sweep's metric.
        mode: Whether "min" or "max" is best. By default the sweep's mode.
        perturbation_interval: A trial is compared at its first checkpoint after each such interval.
        burn_in_period: No trial is compared before this time.
        hyperparam_mutations: For each key of the config that may change: a list, a range, a function that draws a
            value, or a dict of those. A key that `param_space` lacks is first drawn from here.
        quantile_fraction: The share of the trials that count as poor, and the share that count as good.
        resample_probability: How often a value is drawn anew. Otherwise it moves to a neighbour in its list, or is
            multiplied by a factor.
        perturbation_factors: Those factors.
        custom_explore_fn: Takes the changed config, and returns the one to use.
        synch: Each trial waits for the others after an interval, so that all are compared at the same time.
    """

    time_attr: str = "time_total_s"
    metric: str | None = None
    mode: Literal["min", "max"] | None = None
    perturbation_interval: float = 60.0
    burn_in_period: float = 0.0
    hyperparam_mutations: Mapping[str, Any] = field(default_factory=dict)
    quantile_fraction: float = 0.25
    resample_probability: float = 0.25
    perturbation_factors: tuple[float, ...] = (1.2, 0.8)
    custom_explore_fn: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    synch: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        _check_shared(self)
        check_positive("perturbation_interval", self.perturbation_interval)
        check_range("burn_in_period", self.burn_in_period)
        for name, most in (("quantile_fraction", 0.5), ("resample_probability", 1)):
            check_range(name, value := getattr(self, name))
            if value > most:
                raise ConfigError(f"{name} must be at most {most}, not {value!r}.")
        for factor in self.perturbation_factors or [None]:
            check_positive("Each of perturbation_factors", factor)
        object.__setattr__(self, "hyperparam_mutations", self.hyperparam_mutations or {})
        if not self.hyperparam_mutations and self.custom_explore_fn is None:
            raise ConfigError("PopulationBasedTraining would change nothing. Give it hyperparam_mutations.")
        _check_mutations(self.hyperparam_mutations)


Scheduler = ASHAScheduler | MedianStoppingRule | PopulationBasedTraining


def check_aim(metric: object, mode: object) -> None:
    if isinstance(metric, list | tuple):
        raise ConfigError(f"Shoal does not support metric={metric!r}. Report one number that combines them.")
    if metric is not None:
        _check_name("metric", metric)
    if mode is not None:
        check_choice("mode", mode, "min", "max")


def check_measure(name: str) -> None:
    """Ray Tune adds these to each report. They would make a trial's course depend on its faults."""
    if name in ("iterations_since_restore", "time_since_restore"):
        raise ConfigError(f"Shoal does not support {name}. Use training_iteration or time_total_s.")


def _check_shared(scheduler: Scheduler) -> None:
    _check_name("time_attr", scheduler.time_attr)
    check_measure(scheduler.time_attr)
    check_aim(scheduler.metric, scheduler.mode)


def _check_name(setting: str, name: object) -> None:
    if not isinstance(name, str) or not name:
        raise ConfigError(f"{setting} must be the name of a reported value, not {name!r}.")


def _check_mutations(mutations: Mapping[str, Any]) -> None:
    for key, value in mutations.items():
        if isinstance(value, Mapping):
            _check_mutations(value)
            continue
        is_range = is_domain(value) and value.kind != "grid_search"
        if not (is_range or callable(value) or (isinstance(value, list | tuple) and value)):
            raise ConfigError(
                f"hyperparam_mutations has {value!r} for {key!r}. Give a list of values, one of shoal.tune's ranges, "
                "or a function without arguments."
            )
