"""Runs a recipe, in the driver: sets the run up, starts its workers, and publishes its model."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from shoal import engine
from shoal._base import JsonLines
from shoal._data import load_tokenizer
from shoal._lm import FIRST_SCOPE, describe_model, fetch_weights, fingerprint, preload_modules
from shoal._runs import Callback, Facts, Result, RunDirectory, directory_at, facts_of_config, result_of
from shoal._step import OptimizerConfig
from shoal.cluster import Cluster, LocalCluster, RayCluster, trial_cluster
from shoal.errors import ConfigError
from shoal.recipes._run import resolving, resume, swarm
from shoal.recipes._run.config import TrainConfig, derived_settings
from shoal.recipes._run.earlier_steps import continued
from shoal.recipes._run.job import AnyJob, Job
from shoal.recipes._run.lora_embeddings import choose_scope
from shoal.recipes._run.precision import cpu_has_bfloat16
from shoal.recipes._run.publish import Publisher, check_can_publish, holds_step
from shoal.recipes._run.recipe import Recipe, is_shoals, loss_with_settings, settings_of_loss
from shoal.recipes._run.recorded_config import RecordedConfig
from shoal.recipes._run.setup import Setup
from shoal.recipes._run.tokenizing import evict_other_tokens, keep_as_private, leaving_no_tokens_if_refused, tokenize
from shoal.recipes._run.workers import run_workers
from shoal.train import PRELOAD

# Below the first, a device is not kept busy. Above the second, memory grows and speed does not.
_MICRO_BATCH_TOKENS = {"cpu": (256, 1024), "cuda": (1024, 8192)}
_GPUS_ON_RAY = 8  # that a step is cut for, since the true number changes from one resume to the next

_log = logging.getLogger("shoal")


class Watcher(Protocol):
    """Shows a run's progress."""

    def reading(self, path: Path, rows: int) -> None: ...

    def training(self, job: AnyJob) -> contextlib.AbstractContextManager[Callback]: ...

    def invite(self, text: str) -> None: ...

    def published(self, model: str) -> None: ...

    def already_finished(self, model: str) -> None: ...


class Outcome(NamedTuple):
    result: Result
    model: str | None
    """Where the exported model is. None if the run was stopped before its end."""


def launch(
    recipe: Recipe,
    given: TrainConfig,
    watcher: Watcher,
    *,
    callbacks: Sequence[Callback] = (),
    revision: str | None = None,
) -> Outcome:
    """Start the run in `given.out`, or resume it.

    Args:
        revision: The commit on the Hub that a new run takes its model from. A sweep gives all its trials the same one.
    """
    config = recipe.setup.locate(dataclasses.replace(given, may_change=()))  # which config.toml must not keep
    with cluster_for(config) as cluster, directory_at(config.out) as directory, contextlib.ExitStack() as stack:
        resume.check_ours(directory)
        member = stack.enter_context(swarm.reached(config, directory, cluster)) if config.swarm else None
        setup, config = _open_model(recipe, config, cluster, directory, revision)

        with leaving_no_tokens_if_refused(directory):
            job = _plan(recipe, setup, config, directory, watcher)
            fetch_weights(config.model, setup.source)
            weights, code = fingerprint(setup.source.folder), _facts_of_code(recipe, job.config)
            facts = resume.facts_of(job, weights) | setup.own_facts(job) | code
            resume.check_same_run(directory, job, facts, given, setup.fixes_error)
            job = continued(job, directory)
            if not holds_step(directory.model, job.steps):
                check_can_publish(directory)
            elif _has_nothing_to_do(job, directory):
                evict_other_tokens(job, directory)
                watcher.already_finished(model := directory.locate(directory.model))
                return Outcome(result_of(directory, directory.before, JsonLines(directory.metrics).rows), model)
            else:
                job = dataclasses.replace(job, export_to=None)
            job = dataclasses.replace(job, scope=resume.stored_scope(directory) or choose_scope(job, setup.tokenizer))
            if member is not None:
                job = member.enter(job, given, weights, code, watcher.invite)

        evict_other_tokens(job, directory)
        resume.record(directory, job, facts, given, setup.source.revision)
        recorded = RecordedConfig(job, directory, derived_settings(given, job.config))
        if setup.saves_samples(config):
            keep_as_private(directory.samples, *filter(None, (config.data, config.eval_data)))
        _warn_of_settings(job)

        publisher = Publisher(job, directory, setup.tokenizer, weights, watcher.published)
        with watcher.training(job) as progress, setup.beside(job) as extras:
            callbacks = [recorded, publisher, progress, *callbacks]
            result = run_workers(recipe.train, job, extras, cluster, directory, callbacks)
        if not holds_step(directory.model, job.steps):
            return Outcome(result, None)
        if member is not None:
            member.wait_for_other_peers()
        return Outcome(result, directory.locate(directory.model))


def cluster_for(config: TrainConfig) -> Cluster:
    if (shared := trial_cluster()) is not None:
        return shared
    if config.cluster == "ray":
        return RayCluster(interface=config.interface, encrypt_bulk=config.encrypt_bulk)
    return LocalCluster()


def _open_model(
    recipe: Recipe, config: TrainConfig, cluster: Cluster, directory: RunDirectory, revision: str | None
) -> tuple[Setup, TrainConfig]:
    """Read the model's config and tokenizer, and fill in the settings that depend on them and on the machine."""
    warm_up = cluster.runtime.warm_up  # the fork server imports while this process does
    module = recipe.train.partition(":")[0] if isinstance(recipe.train, str) else "shoal.recipes._run.learner"
    warm_up((*PRELOAD, module, *recipe.setup.preload, *(engine.worker_modules(config.engine) if config.engine else ())))
    model, stored_revision = resume.find_base(directory, config.model)
    source = describe_model(model, stored_revision or revision)
    # A run of the first release keeps the template that made its tokens, and that release read no processor's.
    tokenizer = load_tokenizer(model, source.revision, resume.stored_scope(directory) != FIRST_SCOPE)
    warm_up(preload_modules(source.model_type, lora=bool(config.lora)))
    if config.engine is not None:
        engine.check_model(config.engine, source.folder, config.lora)
    gpus = sum(node.gpus for node in cluster.nodes)
    setup = recipe.setup(source, tokenizer, cluster, gpus, resume.has_results(directory))
    config = setup.resolve(dataclasses.replace(config, model=model))
    return setup, resolving.resolve(config, source, cluster, gpus, recipe.rates[bool(config.lora)])


def _plan(recipe: Recipe, setup: Setup, config: TrainConfig, directory: RunDirectory, watcher: Watcher) -> AnyJob:
    """Read the data, and fill in what depends on it. None of it may depend on the workers, or the result would too."""
    rows, held_out = tokenize(setup, config, directory, watcher.reading)
    steps_per_epoch = setup.steps_per_epoch(config, rows)
    steps = config.steps or (config.epochs or 1) * steps_per_epoch
    warmup = int(0.03 * steps) if config.warmup_steps is None else config.warmup_steps
    step_tokens, together = setup.tokens(config, rows)
    least, most = _MICRO_BATCH_TOKENS[config.device]
    gpus = setup.gpus if config.cluster == "local" else _GPUS_ON_RAY
    parts = max(gpus - 1 if config.device == "cuda" else 0, 3)  # and a remainder makes one more
    budget = config.micro_batch_tokens or int(min(max(step_tokens / parts, together, least), most))
    config = dataclasses.replace(config, warmup_steps=warmup, micro_batch_tokens=budget)
    assert config.lr is not None
    return Job(
        recipe=recipe.name,
        config=config,
        loss=loss_with_settings(recipe, config),
        model_folder=setup.source.folder,
        rows=rows,
        held_out=held_out,
        steps=steps,
        steps_per_epoch=steps_per_epoch,
        seed=resume.seed_of(directory, config),
        optimizer=OptimizerConfig(
            config.lr,
            weight_decay=config.weight_decay,
            max_grad_norm=config.max_grad_norm or None,
            schedule=config.schedule,
            warmup_steps=warmup,
        ),
        dtype="bfloat16" if config.dtype == "bfloat16" else "float32",
        export_to=directory.staging / "model",
    )


def _facts_of_code(recipe: Recipe, config: TrainConfig) -> Facts:
    """What a resume must keep of a user's recipe. Shoal's own code is left out, so that Shoal can be upgraded."""
    parts = {"loss": recipe.loss, "train": recipe.train, "setup": recipe.setup}
    own: dict[str, object] = {name: code for name, code in parts.items() if code is not None and not is_shoals(code)}
    if "loss" in own and (names := set(settings_of_loss(recipe)) - config.identity().keys()):
        own["settings"] = {name: getattr(config, name) for name in names}
    return {f"own/{name}": fact for name, fact in facts_of_config(own).items()}


def _has_nothing_to_do(job: AnyJob, directory: RunDirectory) -> bool:
    """For a run whose model has been exported."""
    owes_evaluation = job.owes_evaluation(job.steps, job.evaluated)
    if directory.before.state == "finished" and not owes_evaluation:
        return True
    if resume.can_train_on(directory):
        return False
    if owes_evaluation:
        raise ConfigError(
            f"{directory.location} has finished, and has no checkpoint left to evaluate on --eval-data. Leave that "
            f"out. A new run with --model {directory.locate(directory.model)} evaluates it before its first step."
        )
    return True


def _warn_of_settings(job: AnyJob) -> None:
    if job.optimizer.warmup_steps >= job.steps:
        _log.warning(
            "--warmup-steps %d covers the whole run, so the learning rate never reaches --lr. Lower it below %d.",
            job.optimizer.warmup_steps,
            job.steps,
        )
    if job.config.device == "cpu" and job.dtype == "bfloat16" and not cpu_has_bfloat16():
        _log.warning("This CPU has no bfloat16 instructions, so --dtype bfloat16 is far slower than float32.")
