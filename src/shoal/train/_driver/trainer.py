"""The trainers: what users construct, and how `fit()` meets signals."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shoal._base import StopSwitch, check_kind, deferred_signals
from shoal._runs import (
    Identity,
    Result,
    RunDirectory,
    check_same_kind,
    checked_keys,
    differences,
    directory_at,
    facts_of_config,
    is_occupied,
    is_within,
    kind_fact,
    new_name,
    read_identity,
    refuse_changes,
    scan,
    write_identity,
)
from shoal._supervision import takes_config
from shoal.cluster import Cluster, Runtime, default_cluster, runtime_of
from shoal.errors import ClusterError
from shoal.train._config import RunConfig, ScalingConfig, resources_of, worker_range
from shoal.train._driver.controller import Controller
from shoal.train._driver.work import Work, make_work
from shoal.train._worker import current_trial

_CONFIG = "train_loop_config"
_AFRESH = "To start afresh, give RunConfig a new name."


class DataParallelTrainer:
    """Runs one function on a group of workers, and keeps it running as they come and go.

    Args:
        train_loop_per_worker: The function. It takes the config, or nothing.
        train_loop_config: Its argument. A run resumes only with the config that it was started with.
        may_change: The keys of the config that a resume may change, such as "epochs" or "optimizer/lr".
        cluster: Where workers run. By default the enclosing trial's, else Ray if this process has joined it, else
            this machine.
    """

    _process_group = False
    _memory_advice = "Lower micro_batch_size (the batch size, in a plain function), or run fewer workers a machine."

    def __init__(
        self,
        train_loop_per_worker: Callable[..., object],
        *,
        train_loop_config: Any = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        cluster: Cluster | None = None,
        may_change: Iterable[str] = (),
    ) -> None:
        self._function = train_loop_per_worker
        config = {} if train_loop_config is None else train_loop_config
        self._arguments = (config,) if takes_config("train_loop_per_worker", train_loop_per_worker) else ()
        check_kind("scaling_config", scaling_config, ScalingConfig)
        check_kind("run_config", run_config, RunConfig)
        check_kind("cluster", cluster, Cluster)
        self._scaling, self._config = scaling_config or ScalingConfig(), run_config or RunConfig()
        self._cluster, self._may_change = cluster, checked_keys(may_change)
        self._switch = StopSwitch()

    def fit(self) -> Result:
        """Run to the end, resuming the run directory if it exists. Any thread may call this.

        In the main thread, SIGINT, SIGTERM and SIGHUP save the run and then take their usual effect:
        `KeyboardInterrupt`, `SystemExit`, or the handler that was set before.

        Raises:
            ConfigError: The directory holds a run with another config.
            TrainingFailedError: The failure budget ran out.
        """
        work, runtime = self._work(), self._runtime()
        with self._directory() as directory:
            return run_work(work, directory, runtime, self._scaling, self._config, self._switch)

    def stop(self) -> None:
        """From another thread or a callback: make `fit()` save and return."""
        self._switch.stop()

    def _directory(self) -> contextlib.AbstractContextManager[RunDirectory]:
        return self._as_same_run(self._locate())

    @contextlib.contextmanager
    def _as_same_run(self, unopened: RunDirectory) -> Iterator[RunDirectory]:
        with unopened as directory:
            self._check_same_run(directory)
            yield directory

    def _locate(self) -> RunDirectory:
        name, storage = self._config.name, os.fspath(self._config.storage_path or "")
        if name is None and (trial := current_trial()) is not None:
            return directory_at(trial.locate_run(storage or None))
        directory = directory_at(f"{(storage or 'runs').rstrip('/')}/{name or new_name('run')}")
        if (trial := current_trial()) is not None:
            trial.adopt_run(directory.location)
        return directory

    def _check_same_run(self, directory: RunDirectory) -> None:
        """Refuse to go on from results of another config, and record this one."""
        facts = kind_fact("trainer")
        for config in self._arguments:
            facts |= {f"{_CONFIG}/{key}".removesuffix("/"): fact for key, fact in facts_of_config(config).items()}
        if directory.identity.exists():  # The first release recorded no config, so its runs take the one that is given.
            stored = read_identity(directory.identity, directory.location, Identity)
            check_same_kind(directory.location, stored, "trainer", _AFRESH)
            if is_occupied(directory.checkpoints) or _has_history(directory):
                self._check_changes(directory, differences(stored.facts, facts, _label))
        write_identity(directory.identity, Identity(facts=facts))

    def _check_changes(self, directory: RunDirectory, changes: dict[str, str]) -> None:
        keys = {name.removeprefix(_CONFIG).removeprefix("/"): change for name, change in changes.items()}
        if refused := {key: change for key, change in keys.items() if not is_within(key, self._may_change)}:
            advice = [_AFRESH]
            if saved := scan(directory.checkpoints)[0]:
                advice.append(
                    f"To start a new run from its weights, also load {directory.locate(saved[-1].path)} in your "
                    "function when get_checkpoint() gives none."
                )
            named = [*self._may_change, *refused][: len(self._may_change) + 5]
            advice.append(f"If a change is meant, such as more epochs, give the trainer may_change={named}.")
            refuse_changes(directory.location, "run", refused.values(), advice)
        for change in changes.values():
            directory.news.put(("change_allowed", f"{change}.", False))

    def _work(self) -> Work:
        return make_work(
            self._function, self._arguments, memory_advice=self._memory_advice, process_group=self._process_group
        )

    def _runtime(self) -> Runtime:
        if self._cluster is not None:
            return runtime_of(self._cluster)
        cluster = default_cluster()
        if runtime_of(cluster).spans_machines or current_trial() is not None:
            return runtime_of(cluster)
        # Nobody can add a node to this one, so waiting for what it lacks would be for ever.
        minimum, _ = worker_range("num_workers", self._scaling.num_workers)
        for name, amount in resources_of(self._scaling).items():
            present = cluster.nodes[0].gpus if name == "GPU" else 0
            if name != "CPU" and amount * minimum > present + 1e-9:
                raise ClusterError(
                    f"The run needs at least {amount * minimum:g} {name}, and this machine has {present}. "
                    "Ask for less, or pass a cluster= that has or will get them."
                )
        return runtime_of(cluster)


def run_work(
    work: Work,
    directory: RunDirectory,
    runtime: Runtime,
    scaling: ScalingConfig,
    config: RunConfig,
    switch: StopSwitch | None = None,
) -> Result:
    """Run `work` to its end in a run directory that is open. Signals and errors are as `fit()` describes.

    `config.name` and `config.storage_path` are not used. `switch` lets another thread make the run save and return.
    """
    controller = Controller(work, runtime, directory, scaling, config)
    deferring = deferred_signals if (trial := current_trial()) is None else trial.deferring
    with (switch or StopSwitch()).calling(controller.request_stop), deferring(controller.request_stop):
        result = controller.run()
    if result.error is not None:
        raise result.error
    return result


def _has_history(directory: RunDirectory) -> bool:
    return directory.metrics.is_file() and directory.metrics.stat().st_size > 0


def _label(name: str) -> str:
    return name.replace(f"{_CONFIG}/", f"{_CONFIG}'s ", 1)


class TorchTrainer(DataParallelTrainer):
    """A `DataParallelTrainer` whose function finds torch's default process group ready."""

    _process_group = True
