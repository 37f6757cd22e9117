"""The settings that `shoal grpo` adds to those of `shoal sft`."""

from dataclasses import dataclass
from typing import Annotated, Any

from shoal.errors import ConfigError
from shoal.recipes._run import DataConfig, TrainConfig
from shoal.recipes._settings import About
from shoal.rollouts import REWARD_KINDS as KINDS
from shoal.rollouts import RewardSpec, parse_rewards

SAMPLER, REWARD = "sampler", "reward"
"""The stages' roles, as `shoal status` shows them."""
MAX_PROCESSES = 4096
_FIXED = ("group_size", "temperature", "iterations", "clip_low", "clip_high", "max_importance", "kl", "scale_rewards")


@dataclass(frozen=True, kw_only=True)
class PromptConfig(DataConfig):
    """What decides which prompts are kept. `shoal data --prompts` takes these too."""

    max_new_tokens: Annotated[int | None, About("tokens of a completion (default: 256)", least=1)] = None


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(PromptConfig, TrainConfig):
    max_length: Annotated[
        int | None, About("leave out prompts that with a completion would have more tokens than this", least=2)
    ] = None
    batch_size: Annotated[int, About("prompts in a step, over all workers", least=1)] = 8
    lr: Annotated[float | None, About("peak learning rate (default: 1e-6; 1e-5 with LoRA)", "X", least=0)] = None
    schedule: Annotated[str, About("the decay after warm-up", choices=("cosine", "linear", "constant"))] = "constant"

    reward: Annotated[
        tuple[str, ...],
        About(f"{KINDS}; repeat it to sum several", "REWARD[@WEIGHT]"),
    ] = ()
    group_size: Annotated[int, About("completions of each prompt", least=2, below=1 << 16)] = 8
    temperature: Annotated[float, About("of sampling, and so of the loss", "X", least=0.01)] = 1.0
    eval_temperature: Annotated[float, About("for held-out prompts; 0 is greedy", "X", least=0)] = 0.0

    scale_rewards: Annotated[bool, About("divide advantages by their group's standard deviation")] = True
    iterations: Annotated[int, About("steps trained on each batch of samples", least=1)] = 1
    clip_low: Annotated[float, About("how far below 1 the ratio is clipped", "X", least=0, below=1)] = 0.2
    clip_high: Annotated[float, About("how far above 1", "X", least=0)] = 0.28
    max_importance: Annotated[float, About("the cap on the correction for stale samples", "X", least=1)] = 2.0
    kl: Annotated[float, About("the weight of a KL penalty towards the first model", "X", least=0)] = 0.0

    samplers: Annotated[
        int | None, About("processes that only sample (default: none; the workers do it)", least=0, below=MAX_PROCESSES)
    ] = None
    max_staleness: Annotated[
        int | None, About("batches that samplers may run ahead (default: 1 with samplers)", least=0, below=1024)
    ] = None
    sampler_rows: Annotated[int, About("completions that a sampler works on at once", least=1)] = 64
    offload: Annotated[
        bool | None, About("move what is idle off the device while workers sample or train (default: on a GPU)")
    ] = None
    reward_workers: Annotated[int, About("processes that call the rewards", least=1, below=MAX_PROCESSES)] = 2
    reward_timeout: Annotated[float, About("give up a reward's call after this long", "SECONDS", above=0)] = 30.0
    saved_prompts: Annotated[int, About("prompts of each batch whose completions go to samples/", least=0)] = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.rewards:
            raise ConfigError(f"Give a --reward: {KINDS}.")
        if self.max_staleness and self.samplers == 0:
            raise ConfigError("--max-staleness needs --samplers: workers that sample for themselves cannot run ahead.")
        if self.max_staleness and self.deterministic:
            raise ConfigError("--deterministic needs --max-staleness 0, or timing would decide which weights sample.")

    @property
    def rewards(self) -> list[RewardSpec]:
        return parse_rewards(self.reward)

    def identity(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in (*_FIXED, "max_new_tokens")}
        return {**super().identity(), **own, "reward": " ".join(spec.portable for spec in self.rewards)}
