"""Runs a job's workers to the end, in the run directory that the driver has open."""

import functools
import pkgutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from shoal._base import files_in
from shoal._lm import files_to_load
from shoal._runs import Callback, CheckpointConfig, Result, RunDirectory, url_of
from shoal.cluster import Cluster
from shoal.recipes._run.config import TrainConfig
from shoal.recipes._run.job import AnyJob
from shoal.recipes._run.setup import Extras
from shoal.recipes._run.untrained import untrained_error
from shoal.recipes._settings import parse_workers
from shoal.train import FailureConfig, RunConfig, ScalingConfig, TensorBoardCallback, WandbCallback, make_work, run_work

_MEMORY_ADVICE = (
    "Lower --micro-batch-tokens or --max-length, add --activation-checkpointing or --lora 16, "
    "or on a CPU lower --workers. --engine fsdp shards the model over the workers."
)


def run_workers(
    train: Callable[..., None] | str,
    job: AnyJob,
    extras: Extras,
    cluster: Cluster,
    directory: RunDirectory,
    callbacks: list[Callback],
) -> Result:
    config = job.config
    inputs = {str(rows.folder): files_in(rows.folder) for rows in filter(None, (job.rows, job.held_out))}
    inputs[str(job.model_folder)] = files_to_load(job.model_folder)
    for folder, names in extras.inputs.items():
        inputs[folder] = [*inputs.get(folder, ()), *names]
    work = make_work(
        functools.partial(_call_by_name, train) if isinstance(train, str) else train,
        (job, *extras.arguments),
        memory_advice=f"{_MEMORY_ADVICE} {extras.memory_advice}".rstrip(),
        inputs=inputs,
        stages=extras.stages,
        obstacle=extras.obstacle,
        final_check=functools.partial(untrained_error, job),
    )
    scaling = ScalingConfig(parse_workers(config.workers or "1", "--workers"), config.device == "cuda")
    run_config = RunConfig(
        callbacks=[*callbacks, *_trackers(config)],
        checkpoint_config=CheckpointConfig(config.keep_checkpoints),
        failure_config=FailureConfig(config.max_failures, config.heartbeat_timeout, step_timeout_s=config.step_timeout),
        echo_logs=False,
    )
    return run_work(work, directory, cluster.runtime, scaling, run_config)


def _call_by_name(function: str, *arguments: Any) -> None:
    pkgutil.resolve_name(function)(*arguments)


def _trackers(config: TrainConfig) -> Iterator[Callback]:
    if "tensorboard" in config.report_to:
        yield TensorBoardCallback(Path("tensorboard", config.out.rpartition("/")[2]) if url_of(config.out) else None)
    if "wandb" in config.report_to:
        yield WandbCallback(config=config.recorded())
