"""The settings that `shoal distill` adds to those of any recipe that samples."""

from dataclasses import dataclass
from typing import Annotated

from shoal.errors import ConfigError
from shoal.recipes._parse_settings import about
from shoal.recipes._rollouts import RolloutConfig


@dataclass(frozen=True, kw_only=True)
class DistillSettings:
    teacher: Annotated[str | None, about("the model to learn from, which has the same tokens", "NAME_OR_DIR")] = None
    lr: Annotated[float | None, about("peak learning rate (default: 1e-5; 1e-4 with LoRA)", ge=0)] = None


@dataclass(frozen=True, kw_only=True)
class DistillConfig(DistillSettings, RolloutConfig):
    """The settings of `distill`. `help(distill)` describes them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.teacher is None:
            raise ConfigError("--teacher must be given, directly or in the --config file.")
