"""Estimates a worker's memory before the first step, and finds flags with which a run that is too large would fit."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from shoal._base import available_memory, total_memory
from shoal.cluster import smallest_gpu_memory
from shoal.engine import ModelAllocation
from shoal.errors import ConfigError
from shoal.recipes._parse_settings import flag, parse_workers
from shoal.recipes._run.job import Job

if TYPE_CHECKING:
    from shoal._lm import ModelSize

_OPTIMIZER_BYTES = {"adamw": 8, "adamw-8bit": 2, "adafactor": 0, "sgd": 0}  # for each trained weight
_NF4_BYTES = 0.5 + 4 / 64  # four bits, and a float32 scale for each block of 64
_RUNTIME_BYTES = 0.5e9  # torch itself, or CUDA's context
_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 27}  # that are held at once
_RANK, _FEW_TOKENS = 16, 512

_log = logging.getLogger("shoal")


class Need(NamedTuple):
    """One worker's bytes. The first two are counted, and the last is a guess."""

    weights: float
    training: float  # The gradients and the optimizer's state.
    activations: float

    @property
    def total(self) -> float:
        return sum(self) + _RUNTIME_BYTES


def estimate(size: "ModelSize", config: Any, longest_row: int) -> Need:
    width, workers = 2 if config.dtype == "bfloat16" else 4, parse_workers(config.workers, "--workers")[0]
    trained = size.adapters * config.lora + size.whole if config.lora else size.text
    frozen = size.total - (size.whole if config.lora else size.text)
    quantized = size.quantizable if config.quantize else 0
    frozen_bytes = (frozen - quantized) * (width if config.lora or config.engine else 4) + quantized * _NF4_BYTES
    weights, training = 4.0 * trained + frozen_bytes, (4.0 + _OPTIMIZER_BYTES[config.optimizer]) * trained

    tokens = max(config.micro_batch_tokens, longest_row)
    layer = tokens * (8 * size.width + 3 * size.mlp_width) * width
    kept = tokens * size.width * 4 if config.activation_checkpointing else layer
    activations = size.layers * kept + 2 * layer + 2 * 4 * min(tokens * size.vocabulary, _LOGITS[config.device])
    if config.engine is not None:
        shards = workers // ModelAllocation.from_str(config.engine).parallel.replicas
        return Need(weights / shards, training / shards, activations + 2 * width * size.gathered)
    casts = 2 * trained if width == 2 else 0  # autocast keeps each weight's copy for the backward pass
    return Need(weights, training + 4 * trained * (workers > 1), activations + casts)


def check_memory(job: Job, size: "ModelSize", gpus: int, say: Callable[[str], None]) -> None:
    """Refuses a run only if what is counted cannot fit. One that probably does not fit gets a warning."""
    config, longest = job.config, int(job.rows.lengths.max())
    need, on_cpu = estimate(size, config, longest), config.device == "cpu"
    parts = f"{_gb(need.weights)} of weights, {_gb(need.training)} of gradients and optimizer state"
    text = f"A worker needs about {_gb(need.total)}, with {parts} and {_gb(need.activations)} of activations."
    most = None if config.cluster != "local" else total_memory() if on_cpu else smallest_gpu_memory()
    if most is None:
        say(text)
        return

    def sharing(settings: Any) -> int:
        return parse_workers(settings.workers, "--workers")[0] if on_cpu else 1

    free = available_memory() if on_cpu else most
    if need.total * sharing(config) <= free:
        say(text)
        return
    has = f"This machine has {_gb(free)} free" if on_cpu else f"The GPU has {_gb(most)}"
    text += f" {has}{f', for {sharing(config)} workers' * (sharing(config) > 1)}."
    fitting: list[dict[str, Any]] = []
    for changes in _changes(config, gpus):
        other = dataclasses.replace(config, **changes)
        is_new = not any(found.items() <= changes.items() for found in fitting)
        if is_new and (other_need := estimate(size, other, longest)).total * sharing(other) <= free:
            fitting.append(changes)
            text += "\nIt should fit with:" * (len(fitting) == 1) + f"\n  {_flags(changes)} ({_gb(other_need.total)})"
        if len(fitting) == 3:
            break
    if not fitting:
        text += " No flag would make it fit here. Use a smaller model, a lower --max-length, or --engine fsdp on more "
        text += "machines." if on_cpu else "GPUs."
    if (need.weights + need.training) * sharing(config) > most:
        raise ConfigError(f"This run does not fit in memory. {text}")
    _log.warning("This run may not fit in memory. %s", text)


def _changes(config: Any, gpus: int) -> Iterator[dict[str, Any]]:
    """Valid changes of the settings, the fewest first. Among as many, those that leave the result alone come first."""
    whole = config.engine is None
    singles: list[dict[str, Any]] = [{"activation_checkpointing": True}, {"micro_batch_tokens": _FEW_TOKENS}]
    if config.device == "cpu":
        singles.append({"workers": "1"})
    elif gpus > 1:
        singles.append({"engine": config.engine or "fsdp", "workers": str(gpus)})
    singles += [{"lora": _RANK}] * (not config.lora) + [{"optimizer": "adamw-8bit"}, {"quantize": "nf4"}] * whole
    singles = [one for one in singles if any(getattr(config, name) != value for name, value in one.items())]
    for count in range(1, len(singles) + 1):
        for chosen in itertools.combinations(singles, count):
            changes = {name: value for one in chosen for name, value in one.items()}
            try:
                other = dataclasses.replace(config, **changes)
            except ConfigError:
                continue
            if other.lora or not other.quantize:
                yield changes


def _flags(changes: dict[str, Any]) -> str:
    return " ".join(flag(name) if value is True else f"{flag(name)} {value}" for name, value in changes.items())


def _gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
