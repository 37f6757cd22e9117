"""The settings that `shoal grpo` adds to those of `shoal sft`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from shoal.errors import ConfigError
from shoal.recipes._parse_settings import about
from shoal.recipes._run import DataConfig, TrainConfig
from shoal.rollouts import REWARD_KINDS, RewardSpec, parse_rewards

MAX_PROCESSES = 4096
_FIXED = ("group_size", "temperature", "iterations", "clip_low", "clip_high", "max_importance", "kl", "scale_rewards")


@dataclass(frozen=True, kw_only=True)
class PromptConfig(DataConfig):
    """What decides which prompts are kept. `shoal data --prompts` takes these too."""

    max_new_tokens: Annotated[int | None, about("the most tokens in a completion (default: 256)", ge=1)] = None


@dataclass(frozen=True, kw_only=True)
class GRPOSettings:
    """The settings that GRPO adds, and those that it defines in its own way."""

    max_length: Annotated[
        int | None, about("leave out prompts that with a completion would have more tokens than this", ge=2)
    ] = None
    batch_size: Annotated[int, about("prompts in a step, over all workers", ge=1)] = 8
    lr: Annotated[float | None, about("peak learning rate (default: 1e-6; 1e-5 with LoRA)", ge=0)] = None
    schedule: Annotated[Literal["cosine", "linear", "constant"], about("the decay after warm-up")] = "constant"

    reward: Annotated[
        Sequence[str | RewardSpec],
        about(f"{REWARD_KINDS}; repeat it to sum several", "REWARD[@WEIGHT]"),
    ] = ()
    group_size: Annotated[int, about("completions of each prompt", ge=2, lt=1 << 16)] = 8
    temperature: Annotated[float, about("the temperature of sampling, which the loss uses too", ge=0.01)] = 1.0
    eval_temperature: Annotated[float, about("the temperature for held-out prompts; 0 is greedy", ge=0)] = 0.0

    scale_rewards: Annotated[bool, about("divide advantages by their group's standard deviation")] = True
    iterations: Annotated[int, about("steps trained on each batch of samples", ge=1)] = 1
    clip_low: Annotated[float, about("how far below 1 the ratio is clipped", ge=0, lt=1)] = 0.2
    clip_high: Annotated[float, about("how far above 1 the ratio is clipped", ge=0)] = 0.28
    max_importance: Annotated[float, about("the cap on the correction for stale samples", ge=1)] = 2.0
    kl: Annotated[float, about("the weight of a KL penalty towards the first model", ge=0)] = 0.0

    samplers: Annotated[
        int | None, about("processes that only sample (default: none; the workers do it)", ge=0, lt=MAX_PROCESSES)
    ] = None
    max_staleness: Annotated[
        int | None, about("batches that samplers may run ahead (default: 1 with samplers)", ge=0, lt=1024)
    ] = None
    sampler_rows: Annotated[int, about("completions that a sampler works on at once", ge=1)] = 64
    offload: Annotated[
        bool | None, about("move what is idle off the device while workers sample or train (default: on a GPU)")
    ] = None
    reward_workers: Annotated[int, about("processes that call the rewards", ge=1, lt=MAX_PROCESSES)] = 2
    reward_timeout: Annotated[float, about("give up a reward's call after this many seconds", "SECONDS", gt=0)] = 30.0
    saved_prompts: Annotated[int, about("prompts of each batch whose completions go to samples/", ge=0)] = 16


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(GRPOSettings, PromptConfig, TrainConfig):
    """The settings of `grpo`. `help(grpo)` describes them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.rewards:
            raise ConfigError(f"Give a --reward: {REWARD_KINDS}.")
        if self.max_staleness and self.samplers == 0:
            raise ConfigError("--max-staleness needs --samplers: workers that sample for themselves cannot run ahead.")
        if self.max_staleness and self.deterministic:
            raise ConfigError("--deterministic needs --max-staleness 0, or timing would decide which weights sample.")

    @property
    def rewards(self) -> list[RewardSpec]:
        """The entries of `reward`, each with its name and its weight."""
        return parse_rewards(self.reward)

    def recorded(self) -> dict[str, Any]:
        return super().recorded() | {"reward": [str(one) for one in self.reward]}

    def identity(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in (*_FIXED, "max_new_tokens")}
        return {**super().identity(), **own, "reward": " ".join(spec.portable for spec in self.rewards)}
