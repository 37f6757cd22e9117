"""What a run needs of a vLLM server, whoever starts it."""

from dataclasses import dataclass
from pathlib import Path

from shoal._lm import read_config
from shoal.errors import ConfigError
from shoal.rollouts._settings import RolloutSettings

# In these families, vLLM has an adapter for every layer that Shoal adapts, under the same name. It would silently pass
# over an adapter whose name it cannot place, so all other families get their adapters merged into the weights.
_TAKE_ADAPTERS = ("llama", "mistral", "qwen2", "qwen3")
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


@dataclass(frozen=True)
class Needs:
    """The run's demands.

    Attributes:
        dtype: The precision of compute.
        context: The most tokens in a request with its completion. None is the model's own limit.
        adapter_rank: The least of vLLM's ranks that holds the run's adapters. It is 0 if whole weights are sent.
    """

    dtype: str
    context: int | None
    adapter_rank: int

    @classmethod
    def of(cls, settings: RolloutSettings, model_folder: Path) -> "Needs":
        config, context = settings.config, settings.context
        if not settings.episode_code:
            one_turn = settings.longest_prompt + config.max_new_tokens
            context = min(context or one_turn, one_turn)
        has_kernels = config.device == "cpu" or settings.dtype == "bfloat16"  # Those for GPUs take only 16 bits.
        has_only_adapters = not (settings.scope.tokens or settings.scope.modules)
        is_plain = has_only_adapters and read_config(model_folder).model_type in _TAKE_ADAPTERS
        ranks = (rank for rank in _RANKS if config.lora and has_kernels and is_plain and rank >= config.lora)
        return cls(settings.dtype, context, next(ranks, 0))

    @property
    def variables(self) -> dict[str, str]:
        """They turn on the routes that change the weights."""
        return {"VLLM_SERVER_DEV_MODE": "1"} | ({"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if self.adapter_rank else {})

    @property
    def arguments(self) -> list[str]:
        return [
            *("--dtype", self.dtype, "--enable-scale-out", "--logprobs-mode", "processed_logprobs"),
            *(("--max-model-len", str(self.context)) if self.context else ()),
            *(("--enable-lora", "--max-lora-rank", str(self.adapter_rank)) if self.adapter_rank else ()),
        ]


def check_can_reload(model_folder: Path, server_device: str) -> None:
    """vLLM's CPU backend packs the experts' weights only as it starts. After an update it samples nonsense."""
    config = read_config(model_folder)
    settings = config.get_text_config().to_dict().items()
    if server_device == "cpu" and any(
        "experts" in name and type(value) is int and value > 1 for name, value in settings
    ):
        raise ConfigError(
            f"On a CPU, vLLM cannot take new weights for a mixture of experts, such as this {config.model_type} model. "
            "Use --sampler builtin, or run vLLM on a GPU."
        )
