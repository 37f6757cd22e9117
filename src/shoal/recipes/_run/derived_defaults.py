"""From settings as they were given to the `Job`: fills in the defaults that depend on the model, machine and data."""

import dataclasses
import functools
import logging
import platform
from pathlib import Path
from typing import Any

from shoal import engine
from shoal._data import load_tokenizer, read_chat_template
from shoal._lm import FIRST_SCOPE, ModelSource, describe_model, preload_modules, read_config
from shoal._step import OptimizerConfig
from shoal.cluster import Cluster, SlurmRuntime, check_can_hold
from shoal.errors import ConfigError
from shoal.recipes._parse_settings import parse_workers
from shoal.recipes._run.job import Job
from shoal.recipes._run.recipe import Recipe, settings_of_loss
from shoal.recipes._run.same_run import RunIdentity, find_base
from shoal.recipes._run.setup import Setup
from shoal.recipes._run.tokenizing import Data
from shoal.train import PRELOAD

# Below the first, a device is not kept busy. Above the second, memory grows and speed does not.
_MICRO_BATCH_TOKENS = {"cpu": (256, 1024), "cuda": (1024, 8192)}
_LEAST_BFLOAT16_WIDTH = 512  # In a narrower model, the products are too small a part of a step to repay the casts.
_EVALUATIONS = 10  # that --keep-best chooses among by default
_GPUS_ON_A_CLUSTER = 8  # that a step is cut for, since the true number changes from one resume to the next

_log = logging.getLogger("shoal")


def open_model(
    recipe: Recipe,
    config: Any,
    cluster: Cluster,
    earlier: RunIdentity | None,
    revision: str | None,
    *,
    is_compared: bool,
) -> tuple[Setup, Any]:
    """Read the model's config and tokenizer, and fill in the settings that depend on them and on the machine.

    An evaluation or a sweep's trial `is_compared` with others, which may have run on another kind of CPU.
    """
    warm_up = cluster.runtime.warm_up  # the fork server imports while this process does
    of_engine = engine.worker_modules(config.engine) if config.engine else ()
    warm_up((*PRELOAD, "shoal.recipes._run.learner", *recipe.setup.preload, *of_engine))
    model, stored_revision = find_base(earlier, config.model) if earlier else (config.model, None)
    source = describe_model(model, stored_revision or revision)
    # A run of the first release keeps the template that made its tokens, and that release read no processor's.
    template = None if config.chat_template is None else read_chat_template(config.chat_template)
    tokenizer = load_tokenizer(model, source.revision, earlier is None or earlier.scope != FIRST_SCOPE, template)
    warm_up(preload_modules(source.model_type, lora=bool(config.lora)))
    if config.engine is not None:
        engine.check_model(config.engine, source.folder, config.lora)
    gpus = sum(node.gpus for node in cluster.nodes)
    if not gpus and config.device != "cpu" and (autoscaler := cluster.runtime.autoscaler()) is not None:
        gpus = autoscaler.fewest_gpus  # a cluster that scales from zero counts as if its first GPU node were up
    setup = recipe.setup(source, tokenizer, cluster, gpus, resuming=earlier is not None)

    on_gpus, workers = config.device == "cuda" or (config.device == "auto" and gpus > 0), config.workers
    if workers is None and ":" in (config.engine or ""):  # An engine's name alone leaves the choice open.
        workers = str(engine.ModelAllocation.from_str(config.engine).parallel.world_size)
    config = dataclasses.replace(config, model=model, device="cuda" if on_gpus else "cpu", workers=workers)
    config = setup.resolve(config)
    most = gpus if on_gpus else len(cluster.nodes) if isinstance(cluster.runtime, SlurmRuntime) else 1
    workers = config.workers or (f"1:{most}" if most > 1 else "1")
    check_can_hold(cluster.runtime, {"GPU" if on_gpus else "CPU": 1}, parse_workers(workers, "--workers")[0])
    if on_gpus and config.cluster == "local":  # a Ray cluster may yet grow
        if not gpus:
            raise ConfigError("--device cuda was asked for, but torch sees no GPU here. Use --device cpu.")
        if gpus < parse_workers(workers, "--workers")[0]:
            fix = "Lower it, or use --device cpu."
            raise ConfigError(f"--workers {workers} needs a GPU each, and there are {gpus}. {fix}")
    cpu_gains = not is_compared and _gains_on_this_cpu(config, source, earlier)
    return setup, dataclasses.replace(
        config,
        workers=workers,
        dtype=choose_dtype(config.dtype, on_gpus, cluster, cpu_gains),
        epochs=None if config.steps else config.epochs or 1,
        lr=recipe.rates[bool(config.lora)] if config.lr is None else config.lr,
        lora_alpha=config.lora_alpha or 2.0 * config.lora or None,
    )


def plan(recipe: Recipe, setup: Setup, config: Any, data: Data, export_to: Path | None) -> Job:
    """Fill in what depends on the data. None of it may depend on the workers, or the result would too."""
    rows = data.rows
    steps_per_epoch = setup.steps_per_epoch(config, rows)
    steps = config.steps or config.epochs * steps_per_epoch
    warmup = int(0.03 * steps) if config.warmup_steps is None else config.warmup_steps
    step_tokens, together = setup.tokens(config, rows)
    least, most = _MICRO_BATCH_TOKENS[config.device]
    gpus = setup.gpus if config.cluster == "local" else _GPUS_ON_A_CLUSTER
    parts = max(gpus - 1 if config.device == "cuda" else 0, 3)  # and a remainder makes one more
    budget = config.micro_batch_tokens or int(min(max(step_tokens / parts, together, least), most))
    every = config.eval_every or (max(steps // _EVALUATIONS, 1) if config.keep_best else None)
    config = dataclasses.replace(config, warmup_steps=warmup, micro_batch_tokens=budget, eval_every=every)
    if (loss := recipe.loss) is not None and (names := settings_of_loss(recipe)):
        loss = functools.partial(loss, **{name: getattr(config, name) for name in names})
    return Job(
        recipe=recipe.name,
        config=config,
        loss=loss,
        model_folder=setup.source.folder,
        rows=rows,
        held_out=data.held_out,
        data_files=data.files,
        aim=setup.aim,
        steps=steps,
        steps_per_epoch=steps_per_epoch,
        seed=config.seed,
        optimizer=OptimizerConfig(
            config.lr,
            kind=config.optimizer,
            betas=(config.adam_beta1, config.adam_beta2),
            eps=config.adam_epsilon,
            final_lr=config.final_lr,
            weight_decay=config.weight_decay,
            max_grad_norm=config.max_grad_norm or None,
            schedule=config.schedule,
            warmup_steps=warmup,
        ),
        dtype=config.dtype,
        export_to=export_to,
    )


def choose_dtype(given: str, on_gpus: bool, cluster: Cluster, cpu_gains: bool = False) -> str:
    """Turns `--dtype` into "float32" or "bfloat16". It is the same on all workers, so the oldest card decides."""
    dtype = {"fp32": "float32", "bf16": "bfloat16"}.get(given, given)
    if not on_gpus and dtype == "auto":
        return "bfloat16" if cpu_gains else "float32"
    if not on_gpus or dtype == "float32":
        return dtype
    if not (cards := ", ".join(cluster.runtime.cards_without_bfloat16())):
        return "bfloat16"
    if dtype == "auto":
        _log.info("Computing in float32, since these GPUs have no bfloat16: %s.", cards)
        return "float32"
    _log.warning(
        "These GPUs have no bfloat16: %s. They emulate it, which saves memory but is slower than float32. "
        "Unless memory is short, leave out --dtype bfloat16.",
        cards,
    )
    return dtype


def _gains_on_this_cpu(config: Any, source: ModelSource, earlier: RunIdentity | None) -> bool:
    """Whether bfloat16 is the better default. Nothing is known of a cluster's CPUs, and a run in float32 stays so."""
    return (
        config.cluster == "local"
        and (earlier is None or ("dtype" in earlier.facts and earlier.facts["dtype"].value == "bfloat16"))
        and getattr(config, "sampler", None) != "vllm"  # which has run on CPUs only in float32
        and platform.machine() == "x86_64"  # On Arm, it depends on the libraries that torch was built with.
        and cpu_has_bfloat16()
        and getattr(read_config(source.folder).get_text_config(), "hidden_size", 0) >= _LEAST_BFLOAT16_WIDTH
    )


def warn_of_settings(job: Job) -> None:
    if (warmup := job.optimizer.warmup_steps) >= job.steps:
        text = "--warmup-steps %d covers the whole run, so the learning rate never reaches --lr. Lower it below %d."
        _log.warning(text, warmup, job.steps)
    if job.config.device == "cpu" and job.dtype == "bfloat16" and not cpu_has_bfloat16():
        _log.warning("This CPU has no bfloat16 instructions, so --dtype bfloat16 is far slower than float32.")


def cpu_has_bfloat16() -> bool:
    try:
        return "bf16" in Path("/proc/cpuinfo").read_text()  # avx512_bf16 or amx_bf16; on Arm, bf16
    except OSError:
        return False
