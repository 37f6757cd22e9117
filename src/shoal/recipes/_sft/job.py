"""What the driver works out once, and sends to every worker."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from shoal.engine import OptimizerConfig
from shoal.recipes._data import TokenizedRows
from shoal.recipes._sft.config import SFTConfig


@dataclass(frozen=True)
class Job:
    config: SFTConfig
    """With its defaults resolved."""
    model_folder: Path
    rows: TokenizedRows
    held_out: TokenizedRows | None
    steps: int
    optimizer: OptimizerConfig
    dtype: Literal["float32", "bfloat16"]
    export_to: Path | None
    """Where the finished model waits for the driver to publish it. None if that has been done."""
