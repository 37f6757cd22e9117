"""The settings that `shoal grpo` adds to those of any recipe that samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from shoal.errors import ConfigError
from shoal.recipes._parse_settings import about
from shoal.recipes._rollouts import RolloutConfig
from shoal.rollouts import REWARD_KINDS, RewardSpec, parse_rewards


@dataclass(frozen=True, kw_only=True)
class GRPOSettings:
    lr: Annotated[float | None, about("peak learning rate (default: 1e-6; 1e-5 with LoRA)", ge=0)] = None
    group_size: Annotated[int, about("completions of each prompt", ge=2, lt=1 << 16)] = 8

    reward: Annotated[
        Sequence[str | RewardSpec],
        about(f"{REWARD_KINDS}; repeat it to sum several", "REWARD[@WEIGHT]"),
    ] = ()
    reward_timeout: Annotated[float, about("give up a reward's call after this many seconds", "SECONDS", gt=0)] = 30.0
    scale_rewards: Annotated[bool, about("divide advantages by their group's standard deviation")] = True
    kl: Annotated[float, about("the weight of a KL penalty towards the first model", ge=0)] = 0.0
    eval_temperature: Annotated[float, about("the temperature for held-out prompts; 0 is greedy", ge=0)] = 0.0


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(GRPOSettings, RolloutConfig):
    """The settings of `grpo`. `help(grpo)` describes them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.rewards and self.env is None:
            raise ConfigError(f"Give a --reward: {REWARD_KINDS}. Or give an --env that has its own.")

    @property
    def rewards(self) -> list[RewardSpec]:
        """The entries of `reward`, each with its name and its weight."""
        return parse_rewards(self.reward)

    def recorded(self) -> dict[str, Any]:
        return super().recorded() | {"reward": [str(one) for one in self.reward]}

    def identity(self) -> dict[str, Any]:
        own = {"kl": self.kl, "scale_rewards": self.scale_rewards}
        return {**super().identity(), **own, "reward": " ".join(spec.portable for spec in self.rewards)}
