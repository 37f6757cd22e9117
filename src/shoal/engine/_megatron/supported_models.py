"""Which models and layouts the Megatron engine takes."""

from importlib.util import find_spec
from typing import Any

from shoal._base import install_line
from shoal.engine._allocation import ParallelStrategy, check_divides
from shoal.errors import ConfigError

_FAMILIES = ("llama", "qwen2", "qwen3")
_ROTARY_KINDS = ("default", "linear", "llama3", "yarn")


def check_megatron_model(config: Any, layout: ParallelStrategy, lora_rank: int) -> None:
    if find_spec("megatron") is None or find_spec("megatron.core") is None:
        raise ConfigError(f"megatron-core is not installed. {install_line('megatron')}")
    if lora_rank:
        raise ConfigError("The Megatron engine trains every weight. For LoRA, use the FSDP engine.")
    if obstacle := _obstacle(config):
        raise ConfigError(
            f"The Megatron engine takes Llama, Qwen2 and Qwen3 models as they are published, and {obstacle}. "
            "Use the FSDP engine, which takes any model."
        )
    counts = {
        "attention heads": config.num_attention_heads,
        "key-value heads": config.num_key_value_heads,
        "features in an MLP": config.intermediate_size,
    }
    check_divides("t", layout.tensor_parallel_size, counts)
    check_divides("p", layout.pipeline_parallel_size, {"layers": config.num_hidden_layers})


def _obstacle(config: Any) -> str | None:
    if config.model_type not in _FAMILIES:
        return f"this is a {config.model_type} model"
    if (rotary := config.rope_parameters["rope_type"]) not in _ROTARY_KINDS:
        return f"this one has {rotary} rotary embeddings"
    if config.hidden_act != "silu":
        return f"this one has {config.hidden_act} activations"
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        return "this one has sliding windows"
    biases = [bias for bias in ("attention_bias", "mlp_bias") if getattr(config, bias, False)]
    return f"this one has {biases[0]}" if biases else None
