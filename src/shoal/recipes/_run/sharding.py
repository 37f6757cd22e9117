"""What `--engine` changes: the number of workers, what they import, and the engine that they build."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal import engine
from shoal._lm import read_config
from shoal.engine import ModelAllocation, TrainEngineConfig
from shoal.recipes._run.config import TrainConfig
from shoal.recipes._run.job import AnyJob

if TYPE_CHECKING:
    from shoal.engine import Engine


def default_workers(config: TrainConfig) -> str | None:
    """An engine's name alone leaves the choice open."""
    if config.engine is None or ":" not in config.engine:
        return None
    return str(ModelAllocation.from_str(config.engine).parallel.world_size)


def preload_modules(config: TrainConfig) -> tuple[str, ...]:
    if config.engine is None:
        return ()
    kind = ModelAllocation.from_str(config.engine).backend
    # Megatron imports TransformerEngine if it can, which starts CUDA.
    backend = () if find_spec("transformer_engine") else (f"shoal.engine._{kind}.backend",)
    return "shoal.engine._state.stepper", *backend


def check_model(config: TrainConfig, folder: Path) -> None:
    """Refuse a model or a layout that the engine would, before any weights are fetched."""
    if config.engine is not None:
        allocation = ModelAllocation.from_str(config.engine)
        settings = TrainEngineConfig(folder, lora_rank=config.lora)
        _class_of(allocation)._check_model(read_config(folder), allocation.parallel, settings)


def build_engine(job: AnyJob, folder: Path, **options: Any) -> "Engine":
    config = job.config
    assert config.engine is not None
    settings = TrainEngineConfig(
        folder,
        backend=config.engine,
        dtype=job.dtype,
        device=config.device,
        optimizer=job.optimizer,
        activation_checkpointing=config.activation_checkpointing,
        lora_rank=config.lora,
        lora_alpha=config.lora_alpha,
        lora_tokens=job.scope.tokens,
        seed=config.seed,
        **options,
    )
    built = _class_of(ModelAllocation.from_str(config.engine))(settings)
    built._progress.scope = job.scope
    return built


def _class_of(allocation: ModelAllocation) -> "type[Engine]":
    return engine.FSDPEngine if allocation.backend == "fsdp" else engine.MegatronEngine
