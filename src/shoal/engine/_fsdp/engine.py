"""The engine on FSDP2."""

from typing import Any

from shoal.engine._allocation import ParallelStrategy
from shoal.engine._config import TrainEngineConfig
from shoal.engine._engine import Engine
from shoal.engine._fsdp.backend import FSDPBackend
from shoal.engine._fsdp.tensor_parallel import check_splittable
from shoal.engine._state import Backend, Mesh, Pretrained


class FSDPEngine(Engine):
    """Any Hugging Face causal language model, with data, tensor and hybrid parallelism, and LoRA."""

    _kind = "fsdp"

    @classmethod
    def _check_model(cls, model_config: Any, layout: ParallelStrategy, config: TrainEngineConfig) -> None:
        if layout.tensor_parallel_size > 1:
            check_splittable(model_config, layout)

    def _backend(self, pretrained: Pretrained, mesh: Mesh) -> Backend:
        return FSDPBackend(pretrained, mesh, self.config)
