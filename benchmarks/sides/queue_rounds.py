"""What the sides of the queue's experiment have in common."""

import json
from pathlib import Path
from statistics import median
from typing import Any

from tensordict import TensorDict

from benchmarks.experiment import Figures
from shoal.cli._bench.queue_rounds import run_rounds
from shoal.cli._bench.queue_sizes import SIZES

ROUNDS = {"tiny": 52, "small": 10, "medium": 4, "large": 4}


def speeds(client: Any, name: str, payload: TensorDict) -> dict[str, float]:
    """In GB/s."""
    gigabytes, figures = SIZES[name].bytes / 1e9, {}
    seconds = zip(*run_rounds(client, payload, ROUNDS[name]), strict=True)
    for call, (cold, *warm) in zip(("put", "get"), seconds, strict=True):
        figures |= {f"{name} {call}": gigabytes / median(warm), f"{name} {call}, cold": gigabytes / cold}
    return figures


def save(figures: Figures) -> None:
    Path("figures.json").write_text(json.dumps(figures))
