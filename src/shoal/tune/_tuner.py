"""The tuner that users construct, and the function that runs a sweep in its directory."""

import dataclasses
import math
import os
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from shoal import train
from shoal._base import StopSwitch, check_kind, deferred_signals, refuses
from shoal._runs import (
    Callback,
    Facts,
    Place,
    checked_keys,
    drive_or_join,
    facts_of_config,
    new_name,
    read_identity,
    write_identity,
)
from shoal.cluster import Cluster, ShareableRuntime, default_cluster
from shoal.errors import ConfigError, RunDirectoryError, UsageError
from shoal.tune._callbacks import check_hooks
from shoal.tune._config import RunConfig, TuneConfig, budget_s_of, concurrency_of, scheduler_of, tpe_of, trial_function
from shoal.tune._directory import Plan, SweepDirectory, SweepIdentity
from shoal.tune._population import with_first_values
from shoal.tune._results import ResultGrid
from shoal.tune._same_sweep import ResumeCheck, check_same_sweep, sweep_facts
from shoal.tune._schedulers import ASHAScheduler, PopulationBasedTraining
from shoal.tune._search import Space, decode, encode
from shoal.tune._spec import SweepSpec
from shoal.tune._sweep import Sweep

_IN_A_FOLDER = "A sweep's directory is a folder."


class Tuner:
    """Calls one function with many configs, each in a process of its own, and shares a cluster among them.

    Args:
        trainable: The function, or what `with_resources` or `with_parameters` made of it. It takes the config. A
            dict or a number that it returns or yields is reported.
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
        run_config: train.RunConfig | None = None,
        cluster: Cluster | None = None,
        may_change: Iterable[str] = (),
    ) -> None:
        check_kind("tune_config", tune_config, TuneConfig)
        check_kind("run_config", run_config, train.RunConfig)
        check_kind("cluster", cluster, Cluster)
        trainable = trial_function(trainable)
        tuning, config = tune_config or TuneConfig(), run_config or RunConfig()
        config = config if isinstance(config, RunConfig) else RunConfig(**vars(config))
        space = Space({} if param_space is None else param_space)
        if isinstance(tuning.scheduler, PopulationBasedTraining):
            space = Space(with_first_values(space.tree, tuning.scheduler.hyperparam_mutations))
        if not trainable.takes_config and space.dimensions:
            raise ConfigError("trainable takes no argument, so it would never see what is searched. Give it one.")
        for callback in config.callbacks or ():
            check_hooks(callback)
        self._spec = SweepSpec(trainable, space, tuning, config, cluster, checked_keys(may_change))
        self._switch = StopSwitch()
        self._grid: ResultGrid | None = None

    @classmethod
    @refuses(
        resume_unfinished=(True, "To read the results so far, use ResultGrid.from_path."),
        restart_errored=(False, "Give resume_errored=True, or delete a trial's folder to run it from its start."),
        storage_filesystem=_IN_A_FOLDER,
    )
    def restore(
        cls,
        path: str | os.PathLike[str],
        trainable: Callable[..., object],
        *,
        resume_errored: bool = False,
        callbacks: Sequence[Callback] = (),
        cluster: Cluster | None = None,
        param_space: Mapping[str, Any] | None = None,
    ) -> "Tuner":
        """The sweep at `path`. Its `fit()` keeps the trials that have ended, and resumes the rest.

        Objects in the search space are unpickled, so restore only what you trust.

        Args:
            path: The sweep's directory.
            trainable: The function, which is not stored with the sweep.
            resume_errored: Also resume the trials that failed.
            callbacks: As in `RunConfig`. They are not stored either.
            cluster: As in `Tuner`.
            param_space: The sweep's space again, in place of the stored one. `fit()` refuses another.
        """
        directory = SweepDirectory(path)
        plan = directory.read_plan()
        try:
            scheduler, stop = decode([plan.other_scheduler, plan.stop], unpickle=True)
            space = decode(plan.space, unpickle=True) if param_space is None else param_space
        except Exception as error:  # unpickling runs the objects' own code, which may raise anything
            raise RunDirectoryError(
                f"The search space in {directory.path} cannot be loaded: {type(error).__name__}: {error}. Make a Tuner "
                "with the same param_space, name and storage_path, which resumes it too."
            ) from error
        stored = {field.name: getattr(plan, field.name) for field in dataclasses.fields(TuneConfig)}
        stored["scheduler"] = scheduler or plan.scheduler
        tuning = TuneConfig(**stored)
        shared = directory.path.name, directory.path.parent, callbacks, *plan.run_settings(), plan.echo_logs
        config = RunConfig(*shared, stop=stop, chdir_to_trial_dir=plan.chdir_to_trial_dir)
        trainable = trial_function(trainable)
        if trainable.resources is None:
            trainable = dataclasses.replace(trainable, resources=plan.resources)
        tuner = cls(trainable, param_space=space, tune_config=tuning, run_config=config, cluster=cluster)
        tuner._spec.resume_errored, tuner._spec.is_restored = resume_errored, param_space is None
        return tuner

    @staticmethod
    @refuses(storage_filesystem=_IN_A_FOLDER)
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
        self._grid = fit_sweep(self._spec, self._switch)
        return self._grid

    def get_results(self) -> ResultGrid:
        """What `fit()` returned, or else what the sweep's directory holds. No trial is run."""
        if self._grid is not None:
            return self._grid
        if self._spec.config.name is None:
            raise UsageError("This tuner has no results yet. Call fit() first.")
        return ResultGrid.from_path(_directory_of(self._spec.config).path)

    def stop(self) -> None:
        """Make `fit()` save its trials and return. Call it from another thread, or from a callback."""
        self._switch.stop()


def fit_sweep(spec: SweepSpec, switch: StopSwitch | None = None) -> ResultGrid:
    """Run every trial, as `Tuner.fit()` describes. `switch` lets another thread stop the sweep."""
    runtime = (spec.cluster or default_cluster()).runtime
    if not isinstance(runtime, ShareableRuntime):
        raise UsageError("A trial cannot run a sweep of its own. Put both searches in one param_space.")
    spec.pickled((spec.trainable.function, spec.space.tree))  # Refuse now what could not be sent later.
    directory = _directory_of(spec.config)
    place = Place(directory.path, directory.writing, directory.saved, is_named=bool(spec.config.name))
    with drive_or_join(runtime, place, lambda: _command(spec)) as drives:
        if not drives:
            return ResultGrid.from_path(directory.path)
        sweep = Sweep(spec, _write_plan(spec, directory), runtime, directory)
        with (switch or StopSwitch()).calling(sweep.request_stop), deferred_signals(sweep.request_stop):
            return sweep.run()


def _command(spec: SweepSpec) -> Facts:
    return sweep_facts(spec.space, int(spec.tuning.seed)) | facts_of_config({"tune_config": spec.tuning})


def _directory_of(config: RunConfig) -> SweepDirectory:
    storage = os.fspath(config.storage_path or "runs").rstrip("/")
    return SweepDirectory(f"{storage}/{config.name or new_name('sweep')}")


def _write_plan(spec: SweepSpec, directory: SweepDirectory) -> Plan:
    """Write down what this sweep is. Raises `ConfigError` if the directory holds the trials of another."""
    stored = directory.read_plan() if directory.exists() else None
    if stored and not directory.read_trials(stored.shown_space()):  # None of its trials has begun.
        stored = None
    tuning, resources = spec.tuning, spec.trainable.resources
    failures, budget_s = dataclasses.asdict(spec.config.failure_config), budget_s_of(tuning)
    scheduler, stop = scheduler_of(tuning), spec.config.stop
    spec.space.first_grid_fastest = stored is None or stored.first_grid_fastest
    plan = Plan(
        id=stored.id if stored else secrets.token_hex(4),
        space=encode(spec.space.tree),
        seed=int(tuning.seed),
        metric=tuning.metric,
        mode=tuning.mode,
        num_samples=int(tuning.num_samples),
        max_concurrent_trials=concurrency_of(tuning),
        search_alg=tpe_of(tuning),
        scheduler=scheduler if isinstance(scheduler, ASHAScheduler) else None,
        other_scheduler=None if isinstance(scheduler, ASHAScheduler) else encode(scheduler),
        stop=encode(dict(stop) if isinstance(stop, Mapping) else stop),
        chdir_to_trial_dir=bool(spec.config.chdir_to_trial_dir),
        first_grid_fastest=spec.space.first_grid_fastest,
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
