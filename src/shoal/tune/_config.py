"""The tuner's settings. Each checks itself when it is made."""

import datetime
import functools
import inspect
import numbers
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

from shoal import train
from shoal._base import check_count, check_positive, refuses
from shoal._supervision import takes_config
from shoal.cluster import check_resources
from shoal.errors import ConfigError
from shoal.tune._schedulers import ASHAScheduler, PopulationBasedTraining, Scheduler, check_aim, check_measure
from shoal.tune.stopper import Stopper

RETURNED = "_metric"
"""The name under which a number that a trial returns is reported."""
_NAMED_BY_ID = "A trial and its folder are named by its id. `TrialResult.searched` has its values."
StopCondition = Mapping[str, float] | Callable[[str, dict[str, Any]], bool] | None
Outcome = Literal["finished", "pruned", "stopped", "failed"]
"""How a trial has ended."""


@refuses(
    space="Give the search as param_space.",
    sampler="It is always Optuna's TPESampler, which takes n_startup_trials and seed from here.",
    points_to_evaluate="Run those configs first, as a grid_search.",
    evaluated_rewards="Raise num_samples in the earlier sweep, which then goes on from its own trials.",
    study_name="The study is rebuilt from the sweep's directory.",
    storage="The study is rebuilt from the sweep's directory.",
)
@dataclass(frozen=True)
class OptunaSearch:
    """Optuna's TPE: each config is chosen in the light of the trials that have ended.

    Attributes:
        n_startup_trials: Until this many have ended, configs are random.
        metric: What it optimizes. By default the sweep's metric.
        mode: Whether "min" or "max" is best. By default the sweep's mode.
        seed: By default the sweep's.
    """

    n_startup_trials: int = 10
    metric: str | None = None
    mode: Literal["min", "max"] | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        check_count("n_startup_trials", self.n_startup_trials)
        check_aim(self.metric, self.mode)
        if self.seed is not None:
            check_count("seed", self.seed, 0)


@refuses(batch=(False, "A trial starts as soon as another has ended."))
@dataclass(frozen=True)
class ConcurrencyLimiter:
    """Ray Tune's other way to give `TuneConfig` a `search_alg` and a `max_concurrent_trials`.

    Attributes:
        searcher: What chooses the configs.
        max_concurrent: At most this many trials run at once.
    """

    searcher: OptunaSearch
    max_concurrent: int

    def __post_init__(self) -> None:
        if not isinstance(self.searcher, OptunaSearch):
            raise _foreign("searcher", self.searcher, "shoal.tune's OptunaSearch")
        check_count("max_concurrent", self.max_concurrent)


@dataclass(frozen=True)
class FailureConfig(train.FailureConfig):
    """A trainer's `FailureConfig`, with what only a sweep has.

    Attributes:
        fail_fast: Once a trial has failed for good, save and stop the others, and return.
    """

    fail_fast: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.fail_fast, bool):
            raise ConfigError(
                f"Shoal's FailureConfig does not support fail_fast={self.fail_fast!r}. Give True, and raise the first "
                "of ResultGrid.errors."
            )


@refuses(
    local_dir="Give storage_path.",
    progress_reporter="Give verbose=1, or a Callback.",
    log_to_file=(False, "Each trial's output is always in the logs/ of its folder."),
    sync_config="Trials send their checkpoints to the tuner, so nothing needs syncing.",
    storage_filesystem="A sweep's directory is a folder. Its trainers' runs can be at fsspec URLs.",
)
@dataclass(frozen=True)
class RunConfig(train.RunConfig):
    """A trainer's `RunConfig`, with what only a sweep has.

    Attributes:
        stop: Ends a trial at a report. A dict ends it once any of those values is reached, as in
            `{"training_iteration": 10}`. A function or a `Stopper` takes the trial's id and the report.
        verbose: Above 0, print a line when a trial starts and when it ends.
        chdir_to_trial_dir: Give each trial a working directory of its own, in its folder. Otherwise all have this
            process's.
    """

    _: KW_ONLY
    stop: StopCondition = None
    verbose: int | None = 0
    chdir_to_trial_dir: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.verbose, bool | None):
            check_count("verbose", self.verbose, 0)
        if isinstance(self.stop, Mapping):
            for name, limit in self.stop.items():
                if not isinstance(name, str) or not isinstance(limit, numbers.Real):
                    raise ConfigError(f"stop takes numbers by name, such as {{'eval/loss': 2}}, not {self.stop!r}.")
                check_measure(name)
        elif self.stop is not None and (not callable(self.stop) or type(self.stop).__module__.startswith("ray.")):
            raise _foreign("stop", self.stop, "a dict, a function or one of shoal.tune's stoppers")
        elif hasattr(self.stop, "stop_all") and not isinstance(self.stop, Stopper):
            raise _foreign("stop", self.stop, "an instance of a subclass of shoal.tune.Stopper")


@refuses(
    reuse_actors=(False, "A trial's process is forked, which takes milliseconds. Leave it out."),
    chdir_to_trial_dir="Give it to RunConfig.",
    trial_name_creator=_NAMED_BY_ID,
    trial_dirname_creator=_NAMED_BY_ID,
)
@dataclass(frozen=True)
class TuneConfig:
    """What a sweep looks for, and how.

    Attributes:
        metric: The reported value by which trials are compared. With only a mode, it is the number that they return.
        mode: Whether "min" or "max" is best.
        num_samples: How many trials to run for each point of the grid. -1 goes on until `time_budget_s`.
        max_concurrent_trials: By default, as many as the cluster has room for.
        search_alg: "random" (the default), "tpe", or an `OptunaSearch`, which may be in a `ConcurrencyLimiter`.
        scheduler: "asha", an `ASHAScheduler`, a `MedianStoppingRule` or `PopulationBasedTraining`.
        time_budget_s: After this long, `fit()` saves and stops the running trials, and returns.
        seed: Fixes the random draws.
    """

    metric: str | None = None
    mode: Literal["min", "max"] | None = None
    num_samples: int = 1
    max_concurrent_trials: int | None = None
    search_alg: OptunaSearch | ConcurrencyLimiter | Literal["random", "tpe"] | None = None
    scheduler: Scheduler | Literal["asha"] | None = None
    time_budget_s: float | datetime.timedelta | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        check_aim(self.metric, self.mode)
        if self.num_samples != -1:
            check_count("num_samples", self.num_samples)
        elif self.time_budget_s is None:
            raise ConfigError("num_samples=-1 would never end. Give a time_budget_s.")
        if self.max_concurrent_trials is not None:
            check_count("max_concurrent_trials", self.max_concurrent_trials)
        if self.time_budget_s is not None:
            check_positive("time_budget_s", budget_s_of(self))
        check_count("seed", self.seed, 0)
        searcher = self.search_alg
        if not (isinstance(searcher, OptunaSearch | ConcurrencyLimiter) or searcher in (None, "random", "tpe")):
            raise _foreign("search_alg", searcher, "'random', 'tpe' or shoal.tune's OptunaSearch")
        if not (isinstance(self.scheduler, Scheduler) or self.scheduler in (None, "asha")):
            ours = "'asha', or shoal.tune's ASHAScheduler, MedianStoppingRule or PopulationBasedTraining"
            raise _foreign("scheduler", self.scheduler, ours)
        for part in filter(None, (tpe_of(self), scheduler_of(self))):
            aim_of(self, part)
        if isinstance(self.scheduler, PopulationBasedTraining) and (tpe_of(self) or self.num_samples == -1):
            raise ConfigError("PopulationBasedTraining needs a fixed num_samples, and no search_alg.")


def _foreign(setting: str, value: object, ours: str) -> ConfigError:
    is_plain = type(value).__module__ == "builtins"
    name = f"{value!r:.80}" if is_plain else f"{type(value).__name__} of {type(value).__module__}"
    return ConfigError(f"Shoal does not support {name} here: {setting} must be {ours}.")


def aim_of(config: TuneConfig, part: OptunaSearch | Scheduler) -> tuple[str, Literal["min", "max"]]:
    """The metric and the mode that a part of the search goes by."""
    if (mode := part.mode or config.mode) is None:
        raise ConfigError(f"{type(part).__name__} compares trials. Give a metric and a mode, to it or to TuneConfig.")
    return part.metric or config.metric or RETURNED, mode


def tpe_of(config: TuneConfig) -> OptunaSearch | None:
    if isinstance(config.search_alg, str):
        return OptunaSearch() if config.search_alg == "tpe" else None
    return config.search_alg.searcher if isinstance(config.search_alg, ConcurrencyLimiter) else config.search_alg


def concurrency_of(config: TuneConfig) -> int | None:
    limiter = config.search_alg.max_concurrent if isinstance(config.search_alg, ConcurrencyLimiter) else None
    return min((int(limit) for limit in (limiter, config.max_concurrent_trials) if limit), default=None)


def scheduler_of(config: TuneConfig) -> Scheduler | None:
    return ASHAScheduler() if isinstance(config.scheduler, str) else config.scheduler


def budget_s_of(config: TuneConfig) -> float | None:
    budget = config.time_budget_s
    return budget.total_seconds() if isinstance(budget, datetime.timedelta) else budget


@dataclass(frozen=True)
class TrialFunction:
    """A trial's function, with what its process needs."""

    function: Callable[..., object]
    resources: Mapping[str, float] | None = None
    """None is one CPU, which passes to the trial's trainer."""
    preload: tuple[str, ...] = ()
    trains: bool = False
    """Whether every trial is known to start a trainer."""

    @property
    def takes_config(self) -> bool:
        if inspect.isgeneratorfunction(self.function):  # What it yields is reported.
            return takes_config("trainable", functools.wraps(self.function)(lambda: None))
        return takes_config("trainable", self.function)

    def __call__(self, *arguments: Any) -> object:
        return self.function(*arguments)


def trial_function(trainable: object) -> TrialFunction:
    """Refuses what else Ray Tune takes as a trainable."""
    if isinstance(trainable, TrialFunction):
        return trainable
    if isinstance(trainable, type):
        raise ConfigError(
            f"Shoal does not support Trainable classes, such as {trainable.__name__}. trainable must be a function: "
            "write a loop that calls the class's step(), and gives report() each result."
        )
    if isinstance(trainable, train.DataParallelTrainer):
        raise ConfigError(
            f"Shoal does not support {type(trainable).__name__} as a trainable, which must be a function. Write one "
            "that makes the trainer and fits it."
        )
    if not callable(trainable):
        raise _foreign("trainable", trainable, "a function")
    if inspect.isfunction(trainable) and hasattr(trainable, "_resources"):  # Ray notes them on the function.
        raise ConfigError("Shoal does not support with_resources of ray.tune. Import it from shoal.tune.")
    return TrialFunction(trainable)


def with_resources(trainable: Callable[..., object], resources: Mapping[str, float]) -> TrialFunction:
    """Reserve these for each trial's own process, in place of one CPU. Its trainers reserve their workers apart.

    Args:
        trainable: The trial's function.
        resources: Amounts of "CPU", "GPU" or custom resources, whole or not. With none, trials run on this machine.
    """
    if not isinstance(resources, Mapping) or not all(isinstance(name, str) for name in resources):
        raise ConfigError(
            f"Shoal's with_resources does not support resources={resources!r:.80}. Give amounts by name, such as "
            "{'CPU': 2}. For amounts that depend on the config, start a trainer in the trial."
        )
    if "custom_resources" in resources:
        raise ConfigError("Shoal's with_resources does not support custom_resources. Put them beside 'CPU' and 'GPU'.")
    check_resources(resources, "with_resources")
    amounts = {name.upper() if name in ("cpu", "gpu") else name: amount for name, amount in resources.items() if amount}
    if (gpus := amounts.get("GPU", 0)) > 1 and gpus != int(gpus):
        raise ConfigError(f"with_resources: GPU must be a whole number or below 1, not {gpus}.")
    return replace(trial_function(trainable), resources=amounts)


def with_parameters(trainable: Callable[..., object], **kwargs: Any) -> TrialFunction:
    """Call the trial's function with these keywords too. They are no part of its config, and are not stored."""
    given = trial_function(trainable)
    try:
        inspect.signature(given.function).bind_partial(**kwargs)
    except TypeError as error:
        raise ConfigError(f"with_parameters has keywords that do not fit the function: {error}.") from None
    return replace(given, function=functools.partial(given.function, **kwargs))
