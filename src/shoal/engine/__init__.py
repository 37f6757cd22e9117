"""Hugging Face language models sharded over workers, on FSDP2 or megatron-core."""

from typing import TYPE_CHECKING

from shoal._base.lazy import lazy_names
from shoal._base.memory_saver import get_tms_env_vars
from shoal.engine._allocation import ModelAllocation, ParallelStrategy
from shoal.engine._config import FinetuneSpec, MegatronEngineConfig, OptimizerConfig, TrainEngineConfig

if TYPE_CHECKING:
    from shoal.engine._engine import Engine
    from shoal.engine._fsdp import FSDPEngine
    from shoal.engine._megatron import MegatronEngine
    from shoal.engine._offload import Transfer
    from shoal.engine._platform import current_platform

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

# These import torch, which a driver can do without.
_LAZY = {
    "Engine": "_engine",
    "FSDPEngine": "_fsdp",
    "MegatronEngine": "_megatron",
    "Transfer": "_offload",
    "current_platform": "_platform",
}

if not TYPE_CHECKING:
    __getattr__ = lazy_names(__name__, _LAZY)
