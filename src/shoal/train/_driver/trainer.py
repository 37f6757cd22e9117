"""The trainers that users construct, and the function that runs their work in a run directory."""

import dataclasses
import logging
import os
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from shoal._base import StopSwitch, check_kind, deferred_signals, refuses
from shoal._runs import (
    Facts,
    Place,
    Result,
    RunDirectory,
    checked_keys,
    directory_at,
    drive_or_join,
    facts_of_config,
    new_name,
)
from shoal._supervision import pickled, takes_config
from shoal.cluster import Cluster, Runtime, default_cluster
from shoal.errors import ClusterError, ConfigError
from shoal.train._config import DataConfig, RunConfig, ScalingConfig, TorchConfig, resources_of, worker_range
from shoal.train._driver.controller import Controller
from shoal.train._driver.datasets import check_datasets, store_datasets
from shoal.train._driver.rank_hooks import check_hooks
from shoal.train._driver.same_run import check_same_run
from shoal.train._driver.work import Work, make_work
from shoal.train._worker import RETURN_VALUE, call_user_function, current_trial

_MEMORY_ADVICE = "Lower micro_batch_size (the batch size, in a plain function), or run fewer workers a machine."
_log = logging.getLogger("shoal")
_RESUMES = "A trainer with the same name and storage_path in its RunConfig resumes that run."
_refuses_rays_others = refuses(
    resume_from_checkpoint="Pass its path in train_loop_config, and load it if get_checkpoint() gives none.",
    metadata="Pass it in train_loop_config.",
    validation_config="Evaluate in the function, and report those metrics with the checkpoint.",
    backend_config="Use TorchTrainer, with its torch_config.",
)


@_refuses_rays_others
class DataParallelTrainer:
    """Runs one function on a group of workers, and keeps it running as they come and go.

    Args:
        train_loop_per_worker: The function. It takes the config, or nothing.
        train_loop_config: Its argument. A run resumes only with the config that it was started with.
        scaling_config: How many workers there are, and what each reserves.
        run_config: Where the run is stored, which checkpoints it keeps, and how many failures it survives.
        cluster: Where workers run. By default the enclosing trial's, else Ray if this process has joined it, else
            this machine.
        may_change: The keys of the config that a resume may change, such as "epochs" or "optimizer/lr".
        datasets: Ray Data datasets by name, for `get_dataset_shard`. The driver computes each once in `fit()`.
        dataset_config: Which of them are divided among the workers. By default all are.
    """

    _torch_config: TorchConfig | None = None

    def __init__(
        self,
        train_loop_per_worker: Callable[..., object],
        *,
        train_loop_config: Any = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        cluster: Cluster | None = None,
        may_change: Iterable[str] = (),
        datasets: Mapping[str, Any] | None = None,
        dataset_config: DataConfig | None = None,
    ) -> None:
        self._function = train_loop_per_worker
        config = {} if train_loop_config is None else train_loop_config
        self._arguments = (config,) if takes_config("train_loop_per_worker", train_loop_per_worker) else ()
        check_kind("scaling_config", scaling_config, ScalingConfig)
        check_kind("run_config", run_config, RunConfig)
        check_kind("cluster", cluster, Cluster)
        self._scaling, self._config = scaling_config or ScalingConfig(), run_config or RunConfig()
        self._cluster, self._may_change = cluster, checked_keys(may_change)
        check_hooks(self._config)
        check_kind("dataset_config", dataset_config, DataConfig)
        self._datasets, self._data_config = dict(datasets or {}), dataset_config or DataConfig()
        check_datasets(self._datasets, self._data_config)
        self._loop_config, self._switch = train_loop_config, StopSwitch()

    def fit(self) -> Result:
        """Run to the end, resuming the run directory if it exists. Any thread may call this.

        In the main thread, SIGINT, SIGTERM and SIGHUP save the run and then take their usual effect:
        `KeyboardInterrupt`, `SystemExit`, or the handler that was set before.

        Raises:
            ConfigError: The directory holds a run with another config.
            TrainingFailedError: The failure budget ran out.
        """
        function = pickled("training function", (self._function, self._arguments))
        runtime = (self._cluster or _default_cluster_for(self._scaling)).runtime
        directory = _directory_for(self._config)
        with drive_or_join(runtime, Place.of_run(directory, is_named=bool(self._config.name)), self._command) as drives:
            if not drives:
                if (ended := Result.from_path(directory.location)).error is not None:
                    raise ended.error
                return ended
            check_same_run(directory, self._arguments, self._may_change)
            datasets = store_datasets(self._datasets, self._data_config, directory.staging)
            work = make_work(
                call_user_function,
                (function, self._torch_config, datasets),
                memory_advice=_MEMORY_ADVICE,
                config=self._loop_config,
                inputs={str(one.folder): list(one.blocks) for one in datasets.values()},
            )
            result = run_work(work, directory, runtime, self._scaling, self._config, self._switch)
            if (returned := directory.staging / RETURN_VALUE).exists():
                try:
                    return dataclasses.replace(result, return_value=pickle.loads(returned.read_bytes()))
                except Exception as error:  # as for a model in DDP, or a CUDA tensor where there is no GPU
                    _log.warning("The function's value cannot be loaded here, so return_value is None: %s", error)
            return result

    def _command(self) -> Facts:
        return facts_of_config({"train_loop_config": self._loop_config, "scaling_config": self._scaling})

    def stop(self) -> None:
        """Make `fit()` save and return. Call it from another thread, or from a callback."""
        self._switch.stop()

    @classmethod
    def restore(cls, *arguments: object, **keywords: object) -> None:
        """It is refused, since the same `name` and `storage_path` resume a run."""
        raise ConfigError(f"Shoal's {cls.__name__} does not support restore or can_restore. {_RESUMES}")

    can_restore = restore


@_refuses_rays_others
class TorchTrainer(DataParallelTrainer):
    """A `DataParallelTrainer` whose function finds torch's default process group ready.

    Args:
        torch_config: That group's backend and timeout. The other arguments are `DataParallelTrainer`'s.
    """

    def __init__(
        self,
        train_loop_per_worker: Callable[..., object],
        *,
        train_loop_config: Any = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        cluster: Cluster | None = None,
        may_change: Iterable[str] = (),
        datasets: Mapping[str, Any] | None = None,
        dataset_config: DataConfig | None = None,
        torch_config: TorchConfig | None = None,
    ) -> None:
        super().__init__(
            train_loop_per_worker,
            train_loop_config=train_loop_config,
            scaling_config=scaling_config,
            run_config=run_config,
            cluster=cluster,
            may_change=may_change,
            datasets=datasets,
            dataset_config=dataset_config,
        )
        check_kind("torch_config", torch_config, TorchConfig)
        self._torch_config = torch_config or TorchConfig()
        if "nccl" in (self._torch_config.backend or "") and resources_of(self._scaling).get("GPU", 0) < 1:
            raise ConfigError("NCCL needs a whole GPU for each worker. Give use_gpu=True, or use the backend 'gloo'.")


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


def _directory_for(config: RunConfig) -> RunDirectory:
    storage, trial = os.fspath(config.storage_path or ""), current_trial()
    if config.name is None and trial is not None:
        return directory_at(trial.locate_run(storage or None))
    directory = directory_at(f"{(storage or 'runs').rstrip('/')}/{config.name or new_name('run')}")
    if trial is not None:
        trial.adopt_run(directory.location)
    return directory


def _default_cluster_for(scaling: ScalingConfig) -> Cluster:
    """If that is this machine, nobody can add a node to it, so what it lacks is refused and not waited for."""
    cluster = default_cluster()
    if not cluster.runtime.spans_machines and current_trial() is None:
        minimum, _ = worker_range("num_workers", scaling.num_workers)
        for name, amount in resources_of(scaling).items():
            present = cluster.nodes[0].gpus if name == "GPU" else 0
            if name != "CPU" and amount * minimum > present + 1e-9:
                raise ClusterError(
                    f"The run needs at least {amount * minimum:g} {name}, and this machine has {present}. "
                    "Ask for less, or pass a cluster= that has or will get them."
                )
    return cluster
