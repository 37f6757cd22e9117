"""From settings as they were given to those that a run uses: absolute paths, and defaults filled in."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Any, cast

from shoal._base import absolute, expand, kept_exports, model_folder, require
from shoal._data import DataOptions
from shoal._lm import ModelSource
from shoal._runs import url_of
from shoal.cluster import Cluster
from shoal.engine import ModelAllocation
from shoal.errors import ConfigError
from shoal.recipes._rows_in_memory import IN_MEMORY
from shoal.recipes._run.config import DataConfig, TrainConfig
from shoal.recipes._run.job import Config
from shoal.recipes._run.precision import choose_dtype
from shoal.recipes._settings import flag, parse_workers


def locate(config: Config) -> Config:
    """Make paths absolute, and refuse what is missing, and inputs that the run would replace."""
    for tracker in config.report_to:
        require(tracker, tracker)
    # Another run's model/ may be gone, and this run may be based on an export that it has kept.
    is_gone = not expand(config.model).exists() and bool(kept_exports(expand(config.model)))
    model = None if is_gone else model_folder(config.model) and config.model
    inputs = {"data": config.data, "eval_data": config.eval_data, "model": model}
    paths: dict[str, Any] = {name: absolute(path) for name, path in inputs.items() if path}
    out = url_of(config.out) or absolute(config.out.removeprefix("file://"))
    for name, path in paths.items():
        if inputs[name] == IN_MEMORY:
            raise ConfigError(
                f"That run's {name} was rows in memory. Give them again, or a file of them, as {flag(name)}."
            )
        if not Path(path).exists():
            raise ConfigError(f"The data file {inputs[name]} does not exist.")
        if Path(path).resolve().is_relative_to(os.path.realpath(Path(out, "model"))):
            raise ConfigError(f"{flag(name)} {path} is where the run would put its own model. Choose another --out.")
    return dataclasses.replace(config, out=out, **paths)


def resolve(config: Config, source: ModelSource, cluster: Cluster, gpus: int, rate: float) -> Config:
    on_gpus = uses_gpus(config, gpus)
    workers = config.workers or default_workers(config) or (f"1:{gpus}" if on_gpus and gpus > 1 else "1")
    if on_gpus and config.cluster == "local":  # a Ray cluster may yet grow
        if not gpus:
            raise ConfigError("--device cuda was asked for, but torch sees no GPU here. Use --device cpu.")
        if gpus < parse_workers(workers, "--workers")[0]:
            raise ConfigError(
                f"--workers {workers} needs a GPU each, and there are {gpus}. Lower it, or use --device cpu."
            )
    return dataclasses.replace(
        config,
        workers=workers,
        device="cuda" if on_gpus else "cpu",
        dtype=cast(Any, choose_dtype(config.dtype, on_gpus, cluster)),
        epochs=None if config.steps else config.epochs or 1,
        lr=rate if config.lr is None else config.lr,
        lora_alpha=config.lora_alpha or 2.0 * config.lora or None,
    )


def data_options(config: DataConfig, source: ModelSource) -> DataOptions:
    context = source.context or math.inf
    if config.max_length is not None and config.max_length > context:
        raise ConfigError(f"--max-length {config.max_length} is more than the model's {context} positions. Lower it.")
    names = {field.name for field in dataclasses.fields(DataOptions)} - {"context"}
    return DataOptions(**{name: getattr(config, name) for name in names}, context=source.context)


def uses_gpus(config: TrainConfig, gpus: int) -> bool:
    return config.device == "cuda" or (config.device == "auto" and gpus > 0)


def default_workers(config: TrainConfig) -> str | None:
    """As many as the layout of `--engine` has. An engine's name alone leaves the choice open."""
    if config.engine is None or ":" not in config.engine:
        return None
    return str(ModelAllocation.from_str(config.engine).parallel.world_size)
