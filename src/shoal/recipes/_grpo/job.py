"""What the driver tells every process of the run."""

from dataclasses import dataclass, field
from pathlib import Path

from shoal._data import Prompts
from shoal.recipes._grpo.config import GRPOConfig
from shoal.recipes._run import Job

GRPOJob = Job[GRPOConfig, Prompts]


@dataclass(frozen=True)
class Shared:
    queue: str = field(repr=False)
    stop_ids: list[int]
    """All that the model, its tokenizer and its chat template declare."""
    reward_sources: dict[Path, bytes] = field(repr=False)
    """The code of the rewards as the driver read it, which is what every process runs."""
