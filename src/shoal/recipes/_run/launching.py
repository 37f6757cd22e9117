"""Runs a recipe, in the driver: sets the run up, starts its workers, and publishes its model."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from shoal import _lm
from shoal._base import JsonLines, counted, files_in
from shoal._lm import fetch_weights, files_to_load, fingerprint
from shoal._runs import (
    Callback,
    CheckpointConfig,
    Facts,
    Place,
    Result,
    RunDirectory,
    directory_at,
    drive_or_join,
    facts_of_config,
    open_for_reading,
    result_of,
    url_of,
)
from shoal.cluster import Cluster, LocalCluster, RayCluster, SlurmCluster, trial_cluster
from shoal.errors import ConfigError, TrainingFailedError
from shoal.recipes._parse_settings import flag, parse_workers
from shoal.recipes._run import derived_defaults, memory, same_run, swarm
from shoal.recipes._run.carry_over import continued
from shoal.recipes._run.config import TrainConfig
from shoal.recipes._run.job import Job
from shoal.recipes._run.lora_scope import choose_scope, named_scope
from shoal.recipes._run.no_gradient_check import untrained_error
from shoal.recipes._run.publish import Publisher, check_can_publish, holds_step
from shoal.recipes._run.recipe import Recipe
from shoal.recipes._run.recorded_config import RecordedConfig
from shoal.recipes._run.setup import Extras
from shoal.recipes._run.tokenizing import (
    ReadingWatcher,
    evict_other_tokens,
    keep_as_private,
    leaving_no_tokens_if_refused,
    tokenize,
)
from shoal.train import FailureConfig, RunConfig, ScalingConfig, TensorBoardCallback, WandbCallback, make_work, run_work

_MEMORY_ADVICE = (
    "Lower --micro-batch-tokens or --max-length, add --activation-checkpointing, --lora 16 or --quantize nf4, "
    "or on a CPU lower --workers. --engine fsdp shards the model over the workers."
)


class Watcher(ReadingWatcher, Protocol):
    """Shows a run's progress."""

    def training(self, job: Job, publisher: Publisher) -> contextlib.AbstractContextManager[Callback]: ...


def launch(
    recipe: Recipe,
    given: TrainConfig,
    watcher: Watcher,
    callbacks: Sequence[Callback],
    pinned: Mapping[str, str] | None = None,
) -> tuple[Result, str | None]:
    """Start the run in `given.out`, or resume it. Also returns where its model is, unless it was stopped early.

    `pinned` has the revisions that a new run takes its model and its data from. A sweep gives all its trials the same.
    """
    if given.quantize is not None and not given.lora:
        raise ConfigError("Quantized weights cannot be trained, so --quantize needs adapters. Add --lora 16.")
    config = recipe.setup.locate(dataclasses.replace(given, may_change=()))  # which config.toml must not keep
    with cluster_for(config) as cluster, contextlib.ExitStack() as stack:
        directory = directory_at(config.out)
        model, command = directory.locate(directory.model), functools.partial(_command, recipe, config)
        if not stack.enter_context(drive_or_join(cluster.runtime, Place.of_run(directory), command)):
            watcher.say(f"The run that this job had joined has ended. It is in {directory.location}")
            with open_for_reading(directory.location) as ended:
                result = result_of(ended, status := ended.read_status(), JsonLines(ended.metrics).rows)
            if result.error is not None:
                raise result.error
            return result, model if status.state == "finished" else None
        same_run.check_ours(directory)
        earlier = same_run.earlier_run(directory)
        member = stack.enter_context(swarm.reached(config, directory, cluster, earlier)) if config.swarm else None
        pinned = {**(pinned or {}), **(earlier.revisions if earlier else {})}
        revision, is_trial = pinned.get(config.model), trial_cluster() is not None
        setup, config = derived_defaults.open_model(recipe, config, cluster, earlier, revision, is_compared=is_trial)
        size = None if earlier else _lm.measure_model(setup.source.folder, named_scope(config), config.lora_dropout)

        with leaving_no_tokens_if_refused(directory) if earlier else contextlib.nullcontext():
            data = tokenize(setup, config, directory, pinned, watcher)
            setup.check(job := derived_defaults.plan(recipe, setup, config, data, directory.staging / "model"))
            if size is not None:
                memory.check_memory(job, size, setup.gpus, watcher.say)
            fetch_weights(config.model, setup.source)
            weights, code = fingerprint(setup.source.folder), same_run.facts_of_code(recipe, job.config)
            facts = same_run.facts_of(job, weights) | setup.own_facts(job) | code
            if earlier:
                same_run.check_same_run(earlier, directory, job, facts, given, setup)
            job = continued(job, directory, earlier.held_out if earlier else [])
            if not holds_step(directory.model, job.steps):
                check_can_publish(directory)
            elif _has_nothing_to_do(job, directory):
                evict_other_tokens(job, directory)
                watcher.say(f"This run has already finished. The model is in {model}")
                return result_of(directory, directory.before, JsonLines(directory.metrics).rows), model
            else:
                job = dataclasses.replace(job, export_to=None)
            trains_head = size is not None and size.trains_head
            scope = earlier.scope if earlier else choose_scope(job, setup.tokenizer, trains_head=trains_head)
            job = dataclasses.replace(job, scope=scope)
            if member is not None:
                job = member.enter(job, given, weights, code, watcher.say)

        evict_other_tokens(job, directory)
        same_run.record(directory, job, facts, given, setup, data.revisions)
        recorded = RecordedConfig(job, directory, given)
        derived_defaults.warn_of_settings(job)

        publisher = Publisher(job, directory, setup.tokenizer, weights)
        with watcher.training(job, publisher) as progress, setup.beside(job) as extras:
            result = _run_workers(recipe, job, extras, cluster, directory, [recorded, publisher, progress, *callbacks])
        if not holds_step(directory.model, job.steps):
            return result, None
        if member is not None:
            member.wait_for_other_peers()
        return result, model


def evaluate_only(recipe: Recipe, given: TrainConfig, watcher: Watcher) -> dict[str, Any]:
    """Evaluate the model on `data`, as a run evaluates held-out rows before its first step. `out` is a new folder."""
    config = recipe.setup.locate(given)
    with cluster_for(config) as cluster, directory_at(config.out) as directory:
        setup, config = derived_defaults.open_model(recipe, config, cluster, None, None, is_compared=True)
        data = tokenize(setup, config, directory, {}, watcher)
        job = derived_defaults.plan(recipe, setup, config, data._replace(held_out=data.rows), None)
        setup.check(job := dataclasses.replace(job, only_evaluates=True))
        fetch_weights(config.model, setup.source)
        setup.own_facts(job)  # which reads the user's code
        watcher.say(f"Evaluating {counted(len(job.rows), 'row')}, {config.device}, {job.dtype}.")
        with setup.beside(job) as extras:
            result = _run_workers(recipe, job, extras, cluster, directory, [])
    if not result.history:
        raise TrainingFailedError("The evaluation was stopped before it had finished.")
    figures = {name.removeprefix("initial_"): value for name, value in result.history[-1].items()}
    named = {name.removeprefix(job.eval_prefix): value for name, value in figures.items() if name != "step"}
    return named | {"rows": len(job.rows)}


def cluster_for(config: TrainConfig) -> Cluster:
    if (shared := trial_cluster()) is not None:
        return shared
    if config.cluster == "ray":
        return RayCluster(interface=config.interface, encrypt_bulk=config.encrypt_bulk)
    if config.cluster == "slurm":
        return SlurmCluster(interface=config.interface, encrypt_bulk=config.encrypt_bulk)
    return LocalCluster()


def _command(recipe: Recipe, config: TrainConfig) -> Facts:
    return facts_of_config({"the recipe": recipe.name} | {flag(name): one for name, one in config.recorded().items()})


def _has_nothing_to_do(job: Job, directory: RunDirectory) -> bool:
    """For a run whose model has been exported."""
    owes_evaluation = job.owes_evaluation(job.steps, job.evaluated)
    if directory.before.state == "finished" and not owes_evaluation:
        return True
    if same_run.can_train_on(directory):
        return False
    if owes_evaluation:
        raise ConfigError(
            f"{directory.location} has finished, and has no checkpoint left to evaluate on --eval-data. Leave that "
            f"out. A new run with --model {directory.locate(directory.model)} evaluates it before its first step."
        )
    return True


def _run_workers(
    recipe: Recipe, job: Job, extras: Extras, cluster: Cluster, directory: RunDirectory, callbacks: list[Callback]
) -> Result:
    config = job.config
    if extras.saves_samples:
        keep_as_private(directory.samples, job.data_files)
    inputs = {str(rows.folder): files_in(rows.folder) for rows in filter(None, (job.rows, job.held_out))}
    inputs[str(job.model_folder)] = files_to_load(job.model_folder)
    for folder, names in extras.inputs.items():
        inputs[folder] = [*inputs.get(folder, ()), *names]
    work = make_work(
        recipe.train,
        (job, *extras.arguments),
        memory_advice=f"{_MEMORY_ADVICE} {extras.memory_advice}".rstrip(),
        inputs=inputs,
        stages=extras.stages,
        obstacle=extras.obstacle,
        final_check=functools.partial(untrained_error, job),
    )
    if "tensorboard" in config.report_to:
        local = Path("tensorboard", config.out.rpartition("/")[2]) if url_of(config.out) else None
        callbacks.append(TensorBoardCallback(local))
    if "wandb" in config.report_to:
        callbacks.append(WandbCallback(config=config.recorded()))
    scaling = ScalingConfig(parse_workers(config.workers, "--workers"), config.device == "cuda")
    metric, order = job.best_by if config.keep_best else (None, job.aim[1])
    run_config = RunConfig(
        callbacks=callbacks,
        checkpoint_config=CheckpointConfig(config.keep_checkpoints, metric, order, keep_newest=config.keep_best),
        failure_config=FailureConfig(config.max_failures, config.heartbeat_timeout, step_timeout_s=config.step_timeout),
        echo_logs=False,
    )
    return run_work(work, directory, cluster.runtime, scaling, run_config)
