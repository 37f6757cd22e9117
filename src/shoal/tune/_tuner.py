"""The tuner that users construct, and the function that runs a sweep in its directory."""

import dataclasses
import math
import os
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from shoal._base import StopSwitch, check_kind, deferred_signals
from shoal._runs import Callback, checked_keys, new_name, read_identity, write_identity
from shoal._supervision import takes_config
from shoal.cluster import Cluster, ShareableRuntime, default_cluster
from shoal.errors import ConfigError, RunDirectoryError, UsageError
from shoal.train import RunConfig
from shoal.tune._config import Trainable, TuneConfig, budget_s_of, halving_of, tpe_of
from shoal.tune._directory import Plan, SweepDirectory, SweepIdentity
from shoal.tune._results import ResultGrid
from shoal.tune._same_sweep import ResumeCheck, check_same_sweep, sweep_facts
from shoal.tune._search import Space, decode, encode
from shoal.tune._sweep import Sweep, SweepSpec


class Tuner:
    """Calls one function with many configs, each in a process of its own, and shares a cluster among them.

    Args:
        trainable: The function, or what `with_resources` made of it. It takes the config.
        param_space: The config, with `grid_search`, `choice` and ranges wherever a value is to be searched.
        tune_config: The metric, the number of trials, and how they are chosen and stopped.
        run_config: The same `name` and `storage_path` resume a sweep. Its checkpoint and failure settings apply to
            each trial's own process, and its callbacks hear of every trial.
        cluster: By default Ray if this process has joined it, else this machine.
        may_change: The keys of fixed values in `param_space` that a resume may change, such as "loader/workers".
    """

    def __init__(
        self,
        trainable: Callable[..., object],
        *,
        param_space: Mapping[str, Any] | None = None,
        tune_config: TuneConfig | None = None,
        run_config: RunConfig | None = None,
        cluster: Cluster | None = None,
        may_change: Iterable[str] = (),
    ) -> None:
        check_kind("tune_config", tune_config, TuneConfig)
        check_kind("run_config", run_config, RunConfig)
        check_kind("cluster", cluster, Cluster)
        trainable = trainable if isinstance(trainable, Trainable) else Trainable(trainable)
        if isinstance(trainable.function, type):
            raise ConfigError(f"trainable must be a function, not the class {trainable.function.__name__}.")
        space = Space({} if param_space is None else param_space)
        if not takes_config("trainable", trainable.function) and space.dimensions:
            raise ConfigError("trainable takes no argument, so it would never see what is searched. Give it one.")
        tuning, config = tune_config or TuneConfig(), run_config or RunConfig()
        self._spec = SweepSpec(trainable, space, tuning, config, cluster, checked_keys(may_change))
        self._switch = StopSwitch()

    @classmethod
    def restore(
        cls,
        path: str | os.PathLike[str],
        trainable: Callable[..., object],
        *,
        resume_errored: bool = False,
        callbacks: Sequence[Callback] = (),
        cluster: Cluster | None = None,
    ) -> "Tuner":
        """The sweep at `path`. Its `fit()` keeps the trials that have ended, and resumes the rest.

        Objects in the search space are unpickled, so restore only what you trust.

        Args:
            path: The sweep's directory.
            trainable: The function, which is not stored with the sweep.
            resume_errored: Also resume the trials that failed.
            callbacks: As in `RunConfig`. They are not stored either.
            cluster: As in `Tuner`.
        """
        directory = SweepDirectory(path)
        plan = directory.read_plan()
        try:
            space = decode(plan.space, unpickle=True)
        except Exception as error:  # unpickling runs the objects' own code, which may raise anything
            raise RunDirectoryError(
                f"The search space in {directory.path} cannot be loaded: {type(error).__name__}: {error}. Make a Tuner "
                "with the same param_space, name and storage_path, which resumes it too."
            ) from error
        tuning = TuneConfig(**{field.name: getattr(plan, field.name) for field in dataclasses.fields(TuneConfig)})
        config = RunConfig(directory.path.name, directory.path.parent, callbacks, *plan.run_settings(), plan.echo_logs)
        if not isinstance(trainable, Trainable):
            trainable = Trainable(trainable, plan.resources)
        tuner = cls(trainable, param_space=space, tune_config=tuning, run_config=config, cluster=cluster)
        tuner._spec.resume_errored, tuner._spec.is_restored = resume_errored, True
        return tuner

    @staticmethod
    def can_restore(path: str | os.PathLike[str]) -> bool:
        """Whether there is a sweep at `path`."""
        return SweepDirectory(path).exists()

    def fit(self) -> ResultGrid:
        """Run every trial. One that fails is among the result's `errors`, and the others go on.

        Any thread may call this. In the main thread, SIGINT, SIGTERM and SIGHUP save the trials, and then take their
        usual effect.

        Raises:
            ClusterError: No node can hold a trial's process.
            ConfigError: The directory holds another sweep, or the search depends on a metric that is not reported.
        """
        return fit_sweep(self._spec, self._switch)

    def stop(self) -> None:
        """Make `fit()` save its trials and return. Call it from another thread, or from a callback."""
        self._switch.stop()


def fit_sweep(spec: SweepSpec, switch: StopSwitch | None = None) -> ResultGrid:
    """Run every trial, as `Tuner.fit()` describes. `switch` lets another thread stop the sweep."""
    runtime = (spec.cluster or default_cluster()).runtime
    if not isinstance(runtime, ShareableRuntime):
        raise UsageError("A trial cannot run a sweep of its own. Put both searches in one param_space.")
    spec.pickled((spec.trainable.function, spec.space.tree))  # Refuse now what could not be sent later.
    storage = os.fspath(spec.config.storage_path or "runs").rstrip("/")
    directory = SweepDirectory(f"{storage}/{spec.config.name or new_name('sweep')}")
    with directory.writing():
        sweep = Sweep(spec, _write_plan(spec, directory), runtime, directory)
        with (switch or StopSwitch()).calling(sweep.request_stop), deferred_signals(sweep.request_stop):
            return sweep.run()


def _write_plan(spec: SweepSpec, directory: SweepDirectory) -> Plan:
    """Write down what this sweep is. Raises `ConfigError` if the directory holds the trials of another."""
    stored = directory.read_plan() if directory.exists() else None
    if stored and not directory.read_trials(stored.shown_space()):  # None of its trials has begun.
        stored = None
    tuning, resources = spec.tuning, spec.trainable.resources
    failures, budget_s = dataclasses.asdict(spec.config.failure_config), budget_s_of(tuning)
    plan = Plan(
        id=stored.id if stored else secrets.token_hex(4),
        space=encode(spec.space.tree),
        seed=int(tuning.seed),
        metric=tuning.metric,
        mode=tuning.mode,
        num_samples=int(tuning.num_samples),
        max_concurrent_trials=tuning.max_concurrent_trials and int(tuning.max_concurrent_trials),
        search_alg=tpe_of(tuning),
        scheduler=halving_of(tuning),
        time_budget_s=budget_s and min(float(budget_s), 1e18),
        resources=None if resources is None else dict(resources),
        checkpoint_config=dataclasses.asdict(spec.config.checkpoint_config),
        failure_config={name: "inf" if value == math.inf else value for name, value in failures.items()},
        echo_logs=bool(spec.config.echo_logs),
    )
    if spec.is_restored:
        directory.write_plan(plan)
        return plan
    recorded = None
    if stored and directory.identity.exists():
        recorded = read_identity(directory.identity, str(directory.path), SweepIdentity)
    identity = SweepIdentity(facts=sweep_facts(spec.space, plan.seed))
    check = ResumeCheck(directory, spec.space, recorded, identity, spec.may_change)
    if spec.edit_resume_check is not None:
        spec.edit_resume_check(check)
    if stored is not None:
        check_same_sweep(check, stored, plan)
    directory.write_plan(plan)
    write_identity(directory.identity, check.identity)
    return plan
