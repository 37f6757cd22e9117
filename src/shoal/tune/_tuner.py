"""The tuner: what users construct, and how it tells a sweep that it may resume from another."""

import dataclasses
import io
import math
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from shoal._base import StopSwitch, check_kind, deferred_signals
from shoal._runs import (
    Callback,
    Fact,
    Facts,
    checked_keys,
    differences,
    facts_of_config,
    is_within,
    kind_fact,
    new_name,
    refuse_changes,
    write_identity,
)
from shoal._supervision import Pickler, pickled, takes_config, warm_modules
from shoal.cluster import Cluster, Divisible, default_cluster, runtime_of
from shoal.errors import ConfigError, RunDirectoryError, UsageError
from shoal.train import RunConfig
from shoal.tune._config import Trainable, TuneConfig
from shoal.tune._directory import Plan, SweepDirectory, SweepIdentity
from shoal.tune._results import ResultGrid
from shoal.tune._search import Options, Range, Space, decode, encode
from shoal.tune._sweep import Sweep

_SPACE = "param_space/"


class Tuner:
    """Calls one function with many configs, each in a process of its own, and shares a cluster among them.

    Args:
        trainable: The function, or what `with_resources` made of it. It takes the config.
        param_space: The config, with `grid_search`, `choice` and ranges wherever a value is to be searched.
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
        self._trainable = trainable if isinstance(trainable, Trainable) else Trainable(trainable)
        if isinstance(self._trainable.function, type):
            raise ConfigError(f"trainable must be a function, not the class {self._trainable.function.__name__}.")
        self._space = Space({} if param_space is None else param_space)
        if not takes_config("trainable", self._trainable.function) and self._space.dimensions:
            raise ConfigError("trainable takes no argument, so it would never see what is searched. Give it one.")
        self._tuning, self._config, self._cluster = tune_config or TuneConfig(), run_config or RunConfig(), cluster
        self._may_change = checked_keys(may_change)
        self._resume_errored = self._is_restored = False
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
        tuner._resume_errored, tuner._is_restored = resume_errored, True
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
            plan = self._record(directory)
            parts = self._space, self._tuning, self._config, runtime, directory
            sweep = Sweep(plan.id, trainable, self._dumps, *parts)
            with self._switch.calling(sweep.request_stop), deferred_signals(sweep.request_stop):
                return sweep.run(resume_errored=self._resume_errored)

    def stop(self) -> None:
        """From another thread or a callback: make `fit()` save its trials and return."""
        self._switch.stop()

    def _dumps(self, value: object) -> bytes:
        return pickled("trial's function", value, lambda file: _Pickler(file, self._cluster))

    def _record(self, directory: SweepDirectory) -> Plan:
        """Refuse to add trials to those of another sweep, and write down what this one is."""
        plan = self._plan()
        if (stored := directory.begun_plan()) is not None:
            plan.id = stored.id
        if self._is_restored:  # Its space is the stored one.
            directory.write_plan(plan)
            return plan
        recorded = directory.read_identity() if stored else None
        identity = self._identify(directory, recorded)
        if stored is not None:
            self._check_same_sweep(directory, (stored, plan), recorded, identity)
        directory.write_plan(plan)
        write_identity(directory.identity, identity)
        return plan

    def _identify(self, directory: SweepDirectory, recorded: SweepIdentity | None) -> SweepIdentity:
        """`recorded` is that of the sweep that this one resumes."""
        return SweepIdentity(facts=_facts(self._space.tree, int(self._tuning.seed)))

    def _check_same_sweep(
        self,
        directory: SweepDirectory,
        plans: tuple[Plan, Plan],
        recorded: SweepIdentity | None,
        identity: SweepIdentity,
    ) -> None:
        """`plans` are the stored one and the new one."""
        if recorded is not None:
            before, after = recorded.facts, identity.facts
        else:  # The first release recorded only the space, with a line of text for each object in it.
            before, after = (_facts(one.shown_space().tree, one.seed) for one in plans)
        searched = [*plans[0].shown_space().dimensions, *self._space.dimensions]  # trials' draws depend on them

        def is_fixed(name: str) -> bool:
            key = name.removeprefix(_SPACE)
            holds_a_search = any(is_within(one, [key]) for one in searched)
            return key != name and not holds_a_search and not is_within(key, searched)

        changes = differences(before, after, _label)
        free = [_SPACE + key for key in self._may_change]
        refused = [name for name in changes if not (is_fixed(name) and is_within(name, free))]
        if refused:
            advice = self._advice(directory, [_label(name) for name in refused if is_fixed(name)])
            refuse_changes(str(directory.path), "sweep", [changes[name] for name in refused], advice)

    def _advice(self, directory: SweepDirectory, fixed: list[str]) -> Iterator[str]:
        """The ways on from a refusal. `fixed` are the keys of the fixed values that differ."""
        yield "To start afresh, give RunConfig a new name."
        yield (
            "To start a new sweep from a trial's weights, also load its checkpoint in your function. "
            f"ResultGrid.from_path({str(directory.path)!r}) has each trial's."
        )
        if fixed:
            yield f"If a change is meant, give the tuner may_change={[*self._may_change, *fixed[:5]]}."

    def _plan(self) -> Plan:
        tuning, resources = self._tuning, self._trainable.resources
        failures = dataclasses.asdict(self._config.failure_config)
        return Plan(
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


class _Pickler(Pickler):
    """In a trial, the sweep's cluster is the trial's share of it."""

    def __init__(self, file: io.BytesIO, cluster: Cluster | None) -> None:
        super().__init__(file)
        self._cluster = cluster

    def reducer_override(self, value: object) -> Any:
        return (default_cluster, ()) if value is self._cluster is not None else super().reducer_override(value)


def _facts(tree: Mapping[str, Any], seed: int) -> Facts:
    """What decides the trials' configs. How many trials there are, and how they are judged, may change."""
    found = facts_of_config(tree, whole=(Options, Range))
    own = kind_fact("sweep") | {"seed": Fact(str(seed), str(seed))}
    return {f"{_SPACE}{key}": fact for key, fact in found.items()} | own


def _label(name: str) -> str:
    return "the sweep's seed" if name == "seed" else name.removeprefix(_SPACE)
