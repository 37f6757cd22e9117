"""The settings that `shoal dpo` adds to those of `shoal sft`."""

from dataclasses import dataclass
from typing import Annotated, Any

from shoal.errors import ConfigError
from shoal.recipes._parse_settings import about, flag
from shoal.recipes._run import DataConfig, TrainConfig


@dataclass(frozen=True, kw_only=True)
class PairConfig(DataConfig):
    """What decides how rows become pairs. `shoal data --pairs` takes these too."""

    chosen_column: Annotated[str | None, about("the column of the better answer (default: chosen)", "NAME")] = None
    rejected_column: Annotated[str | None, about("the column of the worse answer (default: rejected)", "NAME")] = None

    def __post_init__(self) -> None:
        for name in ("completion_column", "text_column", "split_text"):
            if getattr(self, name):
                fix = "Name their answers' columns with --chosen-column and --rejected-column."
                raise ConfigError(f"{flag(name)} is not for pairs. {fix}")


@dataclass(frozen=True, kw_only=True)
class DPOSettings:
    batch_size: Annotated[int, about("pairs in a step, over all workers", ge=1)] = 8
    lr: Annotated[float | None, about("peak learning rate (default: 1e-6; 1e-5 with LoRA)", ge=0)] = None
    beta: Annotated[float, about("how firmly the model is held to the one that the run began with", gt=0)] = 0.1


@dataclass(frozen=True, kw_only=True)
class DPOConfig(DPOSettings, PairConfig, TrainConfig):
    """The settings of `dpo`. `help(dpo)` describes them."""

    def __post_init__(self) -> None:
        TrainConfig.__post_init__(self)
        PairConfig.__post_init__(self)
        if self.lora_dropout:
            raise ConfigError("With --lora-dropout, noise would be taken for a preference. Leave it out.")

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"beta": self.beta}
