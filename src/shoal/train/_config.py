"""The trainer's settings. Each checks itself when it is made."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from shoal._base import check_choice, check_count, check_positive, refuses
from shoal._runs import Callback, CheckpointConfig, check_folder_name, url_of
from shoal.cluster import check_resources
from shoal.errors import ConfigError

_BY_RESOURCE = 'Give the nodes a custom resource, and ask for it, as in resources_per_worker={"NAME": 0.001}.'
_NO_TPU = "Shoal trains on CPUs and GPUs."
_BY_NOTICE = "A worker that has notice to leave does not count as a failure, and leaves at the next checkpoint."
_IN_LOGS = "What workers print is in the run's logs/ folder, and echo_logs=False keeps it off the screen."


def worker_range(name: str, value: int | Sequence[int]) -> tuple[int, int]:
    """The minimum and maximum that a count or a pair stands for."""
    pair = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2:
        raise ConfigError(f"{name} must be a count or a (minimum, maximum) pair, not {value!r}.")
    for count in pair:
        check_count(name, count)
    if pair[0] > pair[1]:
        raise ConfigError(f"{name} has a minimum of {pair[0]} above its maximum of {pair[1]}. Swap them.")
    return int(pair[0]), int(pair[1])


@refuses(
    accelerator_type='Ask for resources_per_worker={"accelerator_type:A100": 0.001}.',
    placement_strategy=("PACK", "To spread the workers, let each ask for over half of a node in resources_per_worker."),
    label_selector=_BY_RESOURCE,
    trainer_resources="The driver reserves nothing, so leave it out.",
    use_tpu=(False, _NO_TPU),
    topology=_NO_TPU,
)
@dataclass(frozen=True)
class ScalingConfig:
    """How many workers, and what each reserves.

    Attributes:
        num_workers: A count, or (minimum, maximum). Below the minimum the run waits.
        use_gpu: Reserve one GPU and no CPU for each worker, in place of one CPU.
        resources_per_worker: Amounts of "CPU", "GPU" or custom resources, which override those defaults.
        elastic_resize_monitor_interval_s: How long new capacity must have been free before the run grows
            into it. A lost worker is replaced without this wait.
    """

    num_workers: int | tuple[int, int] = 1
    use_gpu: bool = False
    resources_per_worker: Mapping[str, float] | None = None
    elastic_resize_monitor_interval_s: float = 5.0

    def __post_init__(self) -> None:
        worker_range("num_workers", self.num_workers)
        if self.elastic_resize_monitor_interval_s != 0:
            check_positive("elastic_resize_monitor_interval_s", self.elastic_resize_monitor_interval_s)
        resources = resources_of(self)
        check_resources(resources, "resources_per_worker")
        if miscased := {"cpu", "gpu"} & resources.keys():
            raise ConfigError(f"resources_per_worker: write {min(miscased).upper()!r}, in capitals.")
        gpus = resources.get("GPU", 0)
        if bool(gpus) != bool(self.use_gpu):
            raise ConfigError(f"use_gpu={self.use_gpu} contradicts resources_per_worker's GPU={gpus}.")
        if gpus > 1 and gpus != int(gpus):
            raise ConfigError(f"resources_per_worker: GPU must be a whole number or below 1, not {gpus}.")


def resources_of(scaling: ScalingConfig) -> dict[str, float]:
    return {"GPU" if scaling.use_gpu else "CPU": 1, **(scaling.resources_per_worker or {})}


@dataclass(frozen=True)
class TorchConfig:
    """The default process group of a `TorchTrainer`.

    Attributes:
        backend: "gloo" sends all tensors over gloo. "nccl", which needs a whole GPU for each worker, sends CUDA
            tensors over NCCL. By default it is "nccl" where that can work.
        init_method: "env" or "tcp". Under both, the workers meet through the driver.
        timeout_s: For how long a collective waits for a living worker. A dead one is noticed much sooner.
    """

    backend: str | None = None
    init_method: str = "env"
    timeout_s: float = 3600

    def __post_init__(self) -> None:
        if self.backend not in (None, "gloo", "nccl", "cpu:gloo,cuda:nccl"):
            raise ConfigError(f"Shoal's TorchConfig does not support backend={self.backend!r}. Use 'gloo' or 'nccl'.")
        check_choice("init_method", self.init_method, "env", "tcp")
        check_positive("timeout_s", self.timeout_s)


@refuses(
    execution_options="Set them on each dataset's context, since the driver computes it as any other.",
    enable_shard_locality=(True, "Every node reads its rows from the driver's copy."),
    dataset_checkpoint_configs="Save a checkpoint at the end of an epoch, or use ElasticLoop.",
)
@dataclass(frozen=True)
class DataConfig:
    """How a trainer's `datasets` reach its workers.

    Attributes:
        datasets_to_split: The names of those that are divided among the workers. Each worker gets all of the others.
    """

    datasets_to_split: Literal["all"] | Sequence[str] = "all"

    def __post_init__(self) -> None:
        if self.datasets_to_split != "all" and not isinstance(self.datasets_to_split, list | tuple):
            raise ConfigError(f"datasets_to_split must be 'all' or a list of names, not {self.datasets_to_split!r}.")


@refuses(
    fail_fast=(False, "max_failures=0 ends a run at its first failure."),
    controller_failure_limit=(-1, "The controller is in the driver. To resume, run the script again."),
    max_preemption_failures=(-1, _BY_NOTICE),
    relax_collectives_on_preemption=(False, _BY_NOTICE),
    preemption_grace_s=(0.0, _BY_NOTICE),
)
@dataclass(frozen=True)
class FailureConfig:
    """What counts as a failure, and how many a run survives.

    Attributes:
        max_failures: None survives lost workers until three failures come in a row without progress, and
            ends on an exception at once. A number is a budget for both kinds, and -1 has no limit.
        heartbeat_timeout_s: A worker that is silent for this long is evicted.
        health_check_interval_s: The time between a worker's heartbeats. It is at most a quarter of either timeout.
        step_timeout_s: A worker that sends heartbeats but holds up all progress for this long is evicted, and
            its stack is logged. Start-up, recovery, saves and the code after a loop get ten times as long. None
            learns the limit from the run: it is at least 90 s, and a long evaluation or compilation does not count.
    """

    max_failures: int | None = None
    heartbeat_timeout_s: float = 10.0
    health_check_interval_s: float = 1.0
    step_timeout_s: float | None = None

    def __post_init__(self) -> None:
        if self.max_failures is not None:
            check_count("max_failures", self.max_failures, -1)
        check_positive("heartbeat_timeout_s", self.heartbeat_timeout_s)
        check_positive("health_check_interval_s", self.health_check_interval_s)
        if self.step_timeout_s is not None:
            check_positive("step_timeout_s", self.step_timeout_s)


@refuses(
    storage_filesystem="Give an fsspec URL as storage_path.",
    worker_runtime_env="Set variables in os.environ at the start of the function, or give ray.init a runtime_env.",
    logging_config='Set the level of the "shoal" logger.',
    health_config="FailureConfig has the timeouts for silent and hung workers.",
    sync_config="A storage_path that is a URL is kept up to date as the run goes.",
    stop="Return from the function, or call the trainer's stop() from a callback. A sweep takes tune.RunConfig(stop=).",
    verbose=_IN_LOGS,
    progress_reporter="Use `shoal status`, or a Callback.",
    log_to_file=_IN_LOGS,
)
@dataclass(frozen=True)
class RunConfig:
    """Where a run lives and how it is watched. The same `name` and `storage_path` resume it.

    Attributes:
        name: The run's folder in `storage_path`. By default a new, unique name.
        storage_path: A folder on the driver's machine, "runs" by default, or an fsspec URL such as "s3://bucket/runs".
        callbacks: They are told of the run's start, reports, events and end.
        checkpoint_config: Which checkpoints are kept.
        failure_config: What counts as a failure, and how many the run survives.
        echo_logs: Copy what workers print to this process's standard error. It is in `logs/` either way.
    """

    name: str | None = None
    storage_path: str | os.PathLike[str] | None = None
    callbacks: Sequence[Callback] | None = ()
    checkpoint_config: CheckpointConfig = field(default_factory=CheckpointConfig)
    failure_config: FailureConfig = field(default_factory=FailureConfig)
    echo_logs: bool = True

    def __post_init__(self) -> None:
        for name, kind in (("checkpoint_config", CheckpointConfig), ("failure_config", FailureConfig)):
            if (value := getattr(self, name)) is None:
                object.__setattr__(self, name, kind())
            elif not isinstance(value, kind):
                raise ConfigError(f"{name} must be a {kind.__name__}, not {value!r}.")
        if self.name is not None:
            check_folder_name("name", self.name)
        if not isinstance(self.storage_path, str | os.PathLike | None):
            raise ConfigError(f"storage_path must be a path or a URL, not {self.storage_path!r}.")
        if isinstance(self.storage_path, os.PathLike) and re.match(r"\w\w+:/", os.fspath(self.storage_path)):
            raise ConfigError(f"storage_path {self.storage_path!r} is a URL that Path has mangled. Give it as a str.")
        url_of(self.storage_path or "")
        for callback in self.callbacks or ():
            if not isinstance(callback, Callback):
                raise ConfigError(f"callbacks takes instances of shoal.train.Callback, not {callback!r}.")
