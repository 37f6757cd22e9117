"""Opens a sweep's directory and runs the sweep in it. `Tuner.fit()` and `shoal tune` both call this."""

import dataclasses
import io
import math
import os
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from shoal._base import StopSwitch, deferred_signals
from shoal._runs import new_name, write_identity
from shoal._supervision import Pickler, pickled, warm_modules
from shoal.cluster import Cluster, Divisible, default_cluster, runtime_of
from shoal.errors import UsageError
from shoal.train import RunConfig
from shoal.tune._config import Trainable, TuneConfig
from shoal.tune._directory import Plan, SweepDirectory
from shoal.tune._results import ResultGrid
from shoal.tune._same_sweep import ResumeCheck, checked_identity
from shoal.tune._search import Space, encode
from shoal.tune._sweep import Sweep


@dataclass(frozen=True)
class SweepSpec:
    """A `Tuner`'s arguments, once they are checked."""

    trainable: Trainable
    space: Space
    tuning: TuneConfig
    config: RunConfig
    cluster: Cluster | None = None
    may_change: Sequence[str] = ()
    resume_errored: bool = False
    is_restored: bool = False
    """Whether the space was read from the directory, so that there is nothing to compare."""
    edit_resume_check: Callable[[ResumeCheck], None] | None = None
    """Called once the directory is locked, for a new sweep too, and before the function is sent to any trial."""


def fit_sweep(spec: SweepSpec, switch: StopSwitch | None = None) -> ResultGrid:
    """Run every trial, as `Tuner.fit()` describes. `switch` lets another thread stop the sweep."""
    runtime = runtime_of(spec.cluster or default_cluster())
    if not isinstance(runtime, Divisible):
        raise UsageError("A trial cannot run a sweep of its own. Put both searches in one param_space.")

    def dumps(value: object) -> bytes:
        return pickled("trial's function", value, lambda file: _Pickler(file, spec.cluster))

    dumps((spec.trainable.function, spec.space.tree))  # Refuse now what could not be sent later.
    storage = os.fspath(spec.config.storage_path or "runs").rstrip("/")
    directory = SweepDirectory(f"{storage}/{spec.config.name or new_name('sweep')}")
    trainable = dataclasses.replace(spec.trainable, preload=(*spec.trainable.preload, *warm_modules()))
    with directory.writing():
        plan = _record(spec, directory)
        sweep = Sweep(plan.id, trainable, dumps, spec.space, spec.tuning, spec.config, runtime, directory)
        with (switch or StopSwitch()).calling(sweep.request_stop), deferred_signals(sweep.request_stop):
            return sweep.run(resume_errored=spec.resume_errored)


def _record(spec: SweepSpec, directory: SweepDirectory) -> Plan:
    """Write down what this sweep is, unless the directory holds the trials of another."""
    tuning, resources, stored = spec.tuning, spec.trainable.resources, directory.begun_plan()
    failures = dataclasses.asdict(spec.config.failure_config)
    plan = Plan(
        id=stored.id if stored else secrets.token_hex(4),
        space=encode(spec.space.tree),
        seed=int(tuning.seed),
        metric=tuning.metric,
        mode=tuning.mode,
        num_samples=int(tuning.num_samples),
        max_concurrent_trials=tuning.max_concurrent_trials and int(tuning.max_concurrent_trials),
        search_alg=tuning._tpe,
        scheduler=tuning._halving,
        time_budget_s=tuning._budget_s and min(float(tuning._budget_s), 1e18),
        resources=None if resources is None else dict(resources),
        checkpoint_config=dataclasses.asdict(spec.config.checkpoint_config),
        failure_config={name: "inf" if value == math.inf else value for name, value in failures.items()},
        echo_logs=bool(spec.config.echo_logs),
    )
    if spec.is_restored:
        directory.write_plan(plan)
    else:
        identity = checked_identity(directory, stored, plan, spec.space, spec.may_change, spec.edit_resume_check)
        directory.write_plan(plan)
        write_identity(directory.identity, identity)
    return plan


class _Pickler(Pickler):
    """If a trial's function refers to the sweep's cluster, it gets the trial's share of that cluster instead."""

    def __init__(self, file: io.BytesIO, cluster: Cluster | None) -> None:
        super().__init__(file)
        self._cluster = cluster

    def reducer_override(self, value: object) -> Any:
        return (default_cluster, ()) if value is self._cluster is not None else super().reducer_override(value)
