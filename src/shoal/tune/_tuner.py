"""The tuner: what users construct, and how it tells a sweep that it may resume from another."""

import dataclasses
import io
import math
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shoal._base.checks import check_kind
from shoal._base.signals import deferred_signals
from shoal._base.stopping import StopSwitch
from shoal.cluster import Cluster
from shoal.cluster._default import default_cluster
from shoal.cluster._runtime import Divisible, runtime_of
from shoal.errors import ConfigError, RunDirectoryError, UsageError
from shoal.train import Callback, RunConfig
from shoal.train._directory import new_name
from shoal.train._function import Pickler, pickled, takes_config, warm_modules
from shoal.train._metrics import flattened
from shoal.tune._config import Trainable, TuneConfig
from shoal.tune._directory import Plan, SweepDirectory
from shoal.tune._results import ResultGrid
from shoal.tune._space import Space
from shoal.tune._sweep import Sweep
from shoal.tune._values import decode, encode, shown


class Tuner:
    """Calls one function with many configs, each in a process of its own, and shares a cluster among them.

    Args:
        trainable: The function, or what `with_resources` made of it. It takes the config.
        param_space: The config, with `grid_search`, `choice` and ranges wherever a value is to be searched.
        run_config: The same `name` and `storage_path` resume a sweep. Its checkpoint and failure settings apply to
            each trial's own process, and its callbacks hear of every trial.
        cluster: By default Ray if this process has joined it, else this machine.
    """

    def __init__(
        self,
        trainable: Callable[..., object],
        *,
        param_space: Mapping[str, Any] | None = None,
        tune_config: TuneConfig | None = None,
        run_config: RunConfig | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        check_kind("tune_config", tune_config, TuneConfig)
        check_kind("run_config", run_config, RunConfig)
        check_kind("cluster", cluster, Cluster)
        self._trainable = trainable if isinstance(trainable, Trainable) else Trainable(trainable)
        if isinstance(self._trainable.function, type):
            raise ConfigError(f"trainable must be a function, not the class {self._trainable.function.__name__}.")
        self._space = Space({} if param_space is None else param_space)
        if not takes_config("trainable", self._trainable.function) and self._space.dimensions:
            raise ConfigError("trainable takes no argument, so it would never see what is searched. Give it one.")
        self._tuning, self._config, self._cluster = tune_config or TuneConfig(), run_config or RunConfig(), cluster
        self._resume_errored = False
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
            resume_errored: Also resume the trials that failed.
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
        tuner._resume_errored = resume_errored
        return tuner

    @staticmethod
    def can_restore(path: str | os.PathLike[str]) -> bool:
        return SweepDirectory(path).exists()

    def fit(self) -> ResultGrid:
        """Run every trial. One that fails is among the result's `errors`, and the others go on.

        Any thread may call this. In the main thread, SIGINT, SIGTERM and SIGHUP save the trials, and then take their
        usual effect.

        Raises:
            ClusterError: No node can hold a trial's process.
            ConfigError: The directory holds another sweep, or the search depends on a metric that is not reported.
        """
        runtime = runtime_of(self._cluster or default_cluster())
        if not isinstance(runtime, Divisible):
            raise UsageError("A trial cannot run a sweep of its own. Put both searches in one param_space.")
        self._dumps((self._trainable.function, self._space.tree))  # refuse now what could not be sent later
        storage = os.fspath(self._config.storage_path or "runs").rstrip("/")
        directory = SweepDirectory(f"{storage}/{self._config.name or new_name('sweep')}")
        trainable = dataclasses.replace(self._trainable, preload=(*self._trainable.preload, *warm_modules()))
        with directory.writing():
            directory.write_plan(plan := self._plan(directory))
            parts = self._space, self._tuning, self._config, runtime, directory
            sweep = Sweep(plan.id, trainable, self._dumps, *parts)
            with self._switch.calling(sweep.request_stop), deferred_signals(sweep.request_stop):
                return sweep.run(resume_errored=self._resume_errored)

    def stop(self) -> None:
        """From another thread or a callback: make `fit()` save its trials and return."""
        self._switch.stop()

    def _dumps(self, value: object) -> bytes:
        return pickled("trial's function", value, lambda file: _Pickler(file, self._cluster))

    def _plan(self, directory: SweepDirectory) -> Plan:
        tuning, resources = self._tuning, self._trainable.resources
        failures = dataclasses.asdict(self._config.failure_config)
        plan = Plan(
            id=secrets.token_hex(4),
            space=encode(self._space.tree),
            seed=int(tuning.seed),
            metric=tuning.metric,
            mode=tuning.mode,
            num_samples=int(tuning.num_samples),
            max_concurrent_trials=tuning.max_concurrent_trials and int(tuning.max_concurrent_trials),
            search_alg=tuning._tpe,
            scheduler=tuning._halving,
            time_budget_s=tuning._budget_s and min(float(tuning._budget_s), 1e18),
            resources=None if resources is None else dict(resources),
            checkpoint_config=dataclasses.asdict(self._config.checkpoint_config),
            failure_config={name: "inf" if value == math.inf else value for name, value in failures.items()},
            echo_logs=bool(self._config.echo_logs),
        )
        if directory.exists():
            stored = directory.read_plan()
            if directory.read_trials(stored.shown_space()):
                _check_same_sweep(directory, stored, plan)
                plan.id = stored.id
        return plan


class _Pickler(Pickler):
    """In a trial, the sweep's cluster is the trial's share of it."""

    def __init__(self, file: io.BytesIO, cluster: Cluster | None) -> None:
        super().__init__(file)
        self._cluster = cluster

    def reducer_override(self, value: object) -> Any:
        return (default_cluster, ()) if value is self._cluster is not None else super().reducer_override(value)


def _check_same_sweep(directory: SweepDirectory, stored: Plan, plan: Plan) -> None:
    """What decides the trials' configs may not change. How many there are, and how they are judged, may."""
    before, after = (
        flattened(decode(one.space, unpickle=False)) | {"the sweep's seed": one.seed} for one in (stored, plan)
    )
    changes = [
        f"  {name} was {shown(before[name]) if name in before else 'not given'}, "
        f"and is now {shown(after[name]) if name in after else 'not given'}"
        for name in sorted(before.keys() | after.keys())
        if before.get(name, ...) != after.get(name, ...)
    ]
    if changes:
        lines = [
            f"{directory.path} holds another sweep:",
            *changes,
            "Restore these to resume it, or choose a new name.",
        ]
        raise ConfigError("\n".join(lines))
