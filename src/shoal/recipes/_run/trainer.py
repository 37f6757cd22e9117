"""The trainer that runs a recipe's job, in the directory that its driver has open."""

import contextlib
import dataclasses
import functools
import pkgutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from shoal._base import files_in
from shoal._lm import files_to_load
from shoal._runs import Callback, CheckpointConfig, RunDirectory, url_of
from shoal.cluster import Cluster
from shoal.recipes._run.job import AnyJob
from shoal.recipes._run.untrained import untrained_error
from shoal.recipes._settings import parse_workers
from shoal.train import (
    DataParallelTrainer,
    FailureConfig,
    RunConfig,
    ScalingConfig,
    TensorBoardCallback,
    WandbCallback,
    Work,
)


class Entry:
    """A call of `module:function` that pickles without importing the module, so that the driver does without it."""

    def __init__(self, function: str, *arguments: Any) -> None:
        self._function, self._arguments = function, arguments

    def __call__(self) -> None:
        pkgutil.resolve_name(self._function)(*self._arguments)


class RecipeTrainer(DataParallelTrainer):
    _memory_advice = (
        "Lower --micro-batch-tokens or --max-length, add --activation-checkpointing or --lora 16, "
        "or on a CPU lower --workers. --engine fsdp shards the model over the workers."
    )

    def __init__(
        self,
        entry: Entry,
        job: AnyJob,
        amend: Callable[[Work], Work],
        cluster: Cluster,
        directory: RunDirectory,
        callbacks: list[Callback],
    ) -> None:
        config, self._job, self._amend, self._open = job.config, job, amend, directory
        super().__init__(
            entry,
            cluster=cluster,
            scaling_config=ScalingConfig(parse_workers(config.workers or "1", "--workers"), config.device == "cuda"),
            run_config=RunConfig(
                callbacks=[*callbacks, *_trackers(job)],
                checkpoint_config=CheckpointConfig(config.keep_checkpoints),
                failure_config=FailureConfig(
                    config.max_failures, config.heartbeat_timeout, step_timeout_s=config.step_timeout
                ),
                echo_logs=False,
            ),
        )

    def _directory(self) -> contextlib.AbstractContextManager[RunDirectory]:
        return contextlib.nullcontext(self._open)

    def _work(self) -> Work:
        job = self._job
        inputs = {str(rows.folder): files_in(rows.folder) for rows in filter(None, (job.rows, job.held_out))}
        inputs[str(job.model_folder)] = files_to_load(job.model_folder)
        check = functools.partial(untrained_error, job)
        return self._amend(dataclasses.replace(super()._work(), inputs=inputs, final_check=check))


def _trackers(job: AnyJob) -> Iterator[Callback]:
    config = job.config
    if "tensorboard" in config.report_to:
        yield TensorBoardCallback(Path("tensorboard", config.out.rpartition("/")[2]) if url_of(config.out) else None)
    if "wandb" in config.report_to:
        yield WandbCallback(config=dataclasses.asdict(config))
