"""Sets up a run of `shoal sft`, runs it, and publishes its model."""

import contextlib
import dataclasses
import logging
import math
from pathlib import Path
from typing import Any, Protocol

from shoal.cluster._environment import visible_gpus
from shoal.cluster._local import warm_up
from shoal.errors import ConfigError, RunDirectoryError
from shoal.recipes._data import DataOptions, TokenizedRows, load_tokenizer, prepare
from shoal.recipes._settings import parse_workers
from shoal.recipes._sft.config import DataConfig, SFTConfig
from shoal.recipes._sft.job import Job
from shoal.recipes._sft.resume import record_or_refuse
from shoal.recipes._source import ModelSource, describe_model, fetch_weights
from shoal.train import Callback, CheckpointConfig, DataParallelTrainer, FailureConfig, Result, RunConfig, ScalingConfig
from shoal.train._directory import RunDirectory
from shoal.train._files import move_into_place
from shoal.train._trainer import PRELOAD

_WORKER = "shoal.recipes._sft.worker"
_DEFAULT_MAX_LENGTH = 2048
# Below the first, a device is not kept busy. Above the second, memory grows and speed does not.
_MICRO_BATCH_TOKENS = {"cpu": (256, 1024), "cuda": (1024, 8192)}

_log = logging.getLogger("shoal")


class Watcher(Protocol):
    def reading(self, path: Path, rows: int) -> None: ...

    def training(self, job: Job) -> contextlib.AbstractContextManager[Callback]: ...


def run_sft(config: SFTConfig, watcher: Watcher) -> Result:
    for path in filter(None, (config.data, config.eval_data)):
        if not Path(path).expanduser().exists():  # before the slow imports
            raise ConfigError(f"The data file {path} does not exist.")
    with RunDirectory(config.out) as directory:
        from shoal.recipes._lm import preload_modules

        warm_up((*PRELOAD, _WORKER))  # the fork server imports while this process does
        tokenizer, source = load_tokenizer(config.model), describe_model(config.model)
        warm_up(preload_modules(source.model_type, lora=bool(config.lora)))
        config = _resolve(config, source)

        def tokenize(file: str, cache: str) -> TokenizedRows:
            path, options = Path(file), data_options(config, source)
            rows = prepare(
                path, tokenizer, options, directory.path / ".tokens" / cache, lambda n: watcher.reading(path, n)
            )
            for warning in rows.summary.warnings():
                _log.warning("%s: %s", path.name, warning)
            return rows

        rows = tokenize(config.data, "train")
        held_out = None if config.eval_data is None else tokenize(config.eval_data, "eval")
        job = _plan(config, source, rows, held_out, directory.staging / "model")
        record_or_refuse(directory, job, fetch_weights(config.model, source))
        with watcher.training(job) as progress:
            return _Trainer(job, directory, [progress, _Publisher(job.export_to, directory.model, tokenizer)]).fit()


def data_options(config: DataConfig, source: ModelSource) -> DataOptions:
    context = source.context or math.inf
    if config.max_length is not None and config.max_length > context:
        raise ConfigError(f"--max-length {config.max_length} is more than the model's {context} positions. Lower it.")
    return DataOptions(
        format=config.format,
        prompt_column=config.prompt_column,
        completion_column=config.completion_column,
        messages_column=config.messages_column,
        text_column=config.text_column,
        max_length=config.max_length or int(min(_DEFAULT_MAX_LENGTH, context)),
    )


def _resolve(config: SFTConfig, source: ModelSource) -> SFTConfig:
    """Fill in what depends on the machine and the model, and make paths absolute."""
    gpus = 0 if config.device == "cpu" else len(visible_gpus())
    if config.device == "cuda" and not gpus:
        raise ConfigError("--device cuda was asked for, but torch sees no GPU here. Use --device cpu.")
    workers = config.workers or (f"1:{gpus}" if gpus > 1 else "1")
    if 0 < gpus < parse_workers(workers, "--workers")[0]:
        raise ConfigError(f"--workers {workers} needs a GPU each, and there are {gpus}. Lower it, or use --device cpu.")
    dtypes = {"auto": "bfloat16" if gpus else "float32", "fp32": "float32", "bf16": "bfloat16"}
    return dataclasses.replace(
        config,
        model=_absolute(config.model) if Path(config.model).expanduser().is_dir() else config.model,
        data=_absolute(config.data),
        eval_data=config.eval_data and _absolute(config.eval_data),
        out=_absolute(config.out),
        max_length=data_options(config, source).max_length,
        workers=workers,
        device="cuda" if gpus else "cpu",
        dtype=dtypes.get(config.dtype, config.dtype),
        epochs=None if config.steps else config.epochs or 1,
        lr=(2e-4 if config.lora else 2e-5) if config.lr is None else config.lr,
        lora_alpha=config.lora_alpha or 2.0 * config.lora or None,
    )


def _plan(
    config: SFTConfig, source: ModelSource, rows: TokenizedRows, held_out: TokenizedRows | None, export_to: Path
) -> Job:
    """Fill in what depends on the data. None of it may depend on the workers, or the result would."""
    steps = config.steps or (config.epochs or 1) * math.ceil(len(rows) / config.batch_size)
    warmup = int(0.03 * steps) if config.warmup_steps is None else config.warmup_steps
    step_tokens = min(config.batch_size, len(rows)) * rows.summary.tokens / len(rows)
    least, most = _MICRO_BATCH_TOKENS[config.device]
    budget = config.micro_batch_tokens or int(min(max(step_tokens / 3, least), most))
    assert config.lr is not None
    return Job(
        config=dataclasses.replace(config, warmup_steps=warmup, micro_batch_tokens=budget),
        model_folder=source.folder,
        rows=rows,
        held_out=held_out,
        steps=steps,
        warmup_steps=warmup,
        lr=config.lr,
        dtype="bfloat16" if config.dtype == "bfloat16" else "float32",
        export_to=export_to,
    )


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _fine_tune(job: Job) -> None:
    from shoal.recipes._sft.worker import fine_tune  # in the worker, so that the driver does without it

    fine_tune(job)


class _Trainer(DataParallelTrainer):
    _memory_advice = (
        "Lower --micro-batch-tokens or --max-length, add --activation-checkpointing or --lora 16, "
        "or on a CPU lower --workers."
    )

    def __init__(self, job: Job, directory: RunDirectory, callbacks: list[Callback]) -> None:
        config, self._open = job.config, directory
        super().__init__(
            _fine_tune,
            train_loop_config=job,
            scaling_config=ScalingConfig(parse_workers(config.workers or "1", "--workers"), config.device == "cuda"),
            run_config=RunConfig(
                callbacks=callbacks,
                checkpoint_config=CheckpointConfig(config.keep_checkpoints),
                failure_config=FailureConfig(
                    config.max_failures, config.heartbeat_timeout, step_timeout_s=config.step_timeout
                ),
                echo_logs=False,
            ),
        )

    def _directory(self) -> contextlib.AbstractContextManager[RunDirectory]:
        return contextlib.nullcontext(self._open)


class _Publisher(Callback):
    """Moves the exported model into place. As a callback, it runs before a pending Ctrl-C takes effect."""

    def __init__(self, exported: Path, target: Path, tokenizer: Any) -> None:
        self._exported, self._target, self._tokenizer = exported, target, tokenizer

    def on_end(self, result: Result) -> None:
        if not self._exported.exists():
            return
        try:
            self._tokenizer.save_pretrained(self._exported)
            move_into_place(self._exported, self._target)
        except OSError as error:
            raise RunDirectoryError(
                f"Cannot write {self._target}: {error}. Make room; the same command then exports the model again."
            ) from error
