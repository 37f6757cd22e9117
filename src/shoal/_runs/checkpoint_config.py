"""Which checkpoints a run keeps."""

import os
from dataclasses import dataclass
from typing import Literal

from shoal._base import check_count
from shoal.errors import ConfigError


@dataclass(frozen=True)
class CheckpointConfig:
    """Which checkpoints stay on disk. The latest always does.

    Attributes:
        num_to_keep: How many to keep: the newest, or the best if there is a score. None keeps all. Reported
            checkpoints and a loop's own are counted apart.
        checkpoint_score_attribute: The metric that ranks them, such as "loss", or "eval/loss" for a nested one. A
            checkpoint without it, or with NaN, ranks last. Until one has it, all are kept.
        checkpoint_score_order: Whether "max" or "min" is best.
    """

    num_to_keep: int | None = None
    checkpoint_score_attribute: str | None = None
    checkpoint_score_order: Literal["max", "min"] = "max"

    def __post_init__(self) -> None:
        if self.num_to_keep is not None:
            check_count("num_to_keep", self.num_to_keep)
        if self.checkpoint_score_order not in ("max", "min"):
            raise ConfigError(f"checkpoint_score_order must be 'max' or 'min', not {self.checkpoint_score_order!r}.")


def check_folder_name(name: str, value: object) -> None:
    if (
        not isinstance(value, str)
        or not 0 < len(os.fsencode(value)) <= 200
        or value.startswith(".")
        or {"/", "\0"} & set(value)
    ):
        raise ConfigError(
            f"{name} must be a folder's name of up to 200 bytes, with no '/' and no leading '.', not {value!r}."
        )
