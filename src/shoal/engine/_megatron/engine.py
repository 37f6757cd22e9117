"""The engine on megatron-core, which is imported only once one is built."""

from importlib.util import find_spec
from typing import Any

from shoal._base import install_line
from shoal.engine._allocation import ParallelStrategy, check_divides
from shoal.engine._config import TrainEngineConfig
from shoal.engine._engine import Engine
from shoal.engine._state import Backend, Mesh, Pretrained
from shoal.errors import ConfigError

_FAMILIES = ("llama", "qwen2", "qwen3")
_ROTARY_KINDS = ("default", "linear", "llama3", "yarn")


class MegatronEngine(Engine):
    """Llama, Qwen2 and Qwen3, with data, tensor and pipeline parallelism and the distributed optimizer."""

    _kind = "megatron"

    @classmethod
    def _check_model(cls, model_config: Any, layout: ParallelStrategy, config: TrainEngineConfig) -> None:
        if find_spec("megatron") is None or find_spec("megatron.core") is None:
            raise ConfigError(f"megatron-core is not installed. {install_line('megatron')}")
        if config.lora_rank:
            raise ConfigError("The Megatron engine trains every weight. For LoRA, use the FSDP engine.")
        if obstacle := _obstacle(model_config):
            raise ConfigError(
                f"The Megatron engine takes Llama, Qwen2 and Qwen3 models as they are published, and {obstacle}. "
                "Use the FSDP engine, which takes any model."
            )
        counts = {
            "attention heads": model_config.num_attention_heads,
            "key-value heads": model_config.num_key_value_heads,
            "features in an MLP": model_config.intermediate_size,
        }
        check_divides("t", layout.tensor_parallel_size, counts)
        check_divides("p", layout.pipeline_parallel_size, {"layers": model_config.num_hidden_layers})

    def _backend(self, pretrained: Pretrained, mesh: Mesh) -> Backend:
        from shoal.engine._megatron.backend import MegatronBackend

        return MegatronBackend(pretrained, mesh, self.config)


def _obstacle(config: Any) -> str | None:
    if config.model_type not in _FAMILIES:
        return f"this is a {config.model_type} model"
    if (rotary := config.rope_parameters["rope_type"]) not in _ROTARY_KINDS:
        return f"this one has {rotary} rotary embeddings"
    if config.hidden_act != "silu":
        return f"this one has {config.hidden_act} activations"
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        return "this one has sliding windows"
    return next(
        (f"this one has {bias}" for bias in ("attention_bias", "mlp_bias") if getattr(config, bias, False)), None
    )
