"""Hugging Face language models sharded over workers, on FSDP2 or megatron-core."""

from typing import TYPE_CHECKING

from shoal._base import get_tms_env_vars, lazy_exports
from shoal._step import OptimizerConfig
from shoal.engine._allocation import ModelAllocation, ParallelStrategy, worker_modules
from shoal.engine._config import FinetuneSpec, MegatronEngineConfig, TrainEngineConfig

if TYPE_CHECKING:
    from shoal._step import Transfer, current_platform
    from shoal.engine._engine import Engine, FSDPEngine, MegatronEngine, check_model, engine_class
    from shoal.engine._state import (
        ExportFolder,
        Header,
        Pretrained,
        engine_collator,
        open_weights,
        read_header,
        write_header,
        write_shard,
    )
    from shoal.engine._stepper import ShardedStepper
else:
    __getattr__ = lazy_exports(__name__)

__all__ = [
    "Engine",
    "FSDPEngine",
    "FinetuneSpec",
    "MegatronEngine",
    "MegatronEngineConfig",
    "ModelAllocation",
    "OptimizerConfig",
    "ParallelStrategy",
    "TrainEngineConfig",
    "Transfer",
    "current_platform",
    "get_tms_env_vars",
]
