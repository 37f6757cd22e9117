"""The learning rate of each step: warm-up, decay, and warming up again when a run is extended."""

import math
from typing import Any

import torch

from shoal._step.optimizer_config import OptimizerConfig


def learning_rate(config: OptimizerConfig, step: int, total: int) -> float:
    """Rises in a line over the warm-up, then decays to `final_lr` at step `total`. No earlier step gets a rate of 0."""
    if config.lr_overrides and step in config.lr_overrides:
        return config.lr_overrides[step]
    if step < config.warmup_steps:
        return config.lr * (step + 1) / (config.warmup_steps + 1)
    done = min((step - config.warmup_steps) / max(total - config.warmup_steps, 1), 1)
    decay = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.final_lr + (config.lr - config.final_lr) * decay[config.schedule]


def warm_up_again(config: OptimizerConfig, start: int, rate: float, total: int) -> dict[int, float]:
    """The rates of the steps from `start` on that lead from `rate` up to the schedule, as after a run is extended.

    The rate rises no faster than in the first warm-up: by that one's increment, and at most to its double. A run
    that is on its schedule therefore gets none, and one that resumes on the way gets the rest of the same rates.
    """
    rates = {}
    for step in range(start, total):
        rate += min(rate, config.lr / (config.warmup_steps + 1))
        if learning_rate(config, step, total) <= rate * (1 + 1e-9):
            break
        rates[step] = rate
    return rates


class WarmupDecay:
    """`learning_rate` as a scheduler. The state is the step alone, so a run that is extended follows its new length."""

    def __init__(self, optimizer: torch.optim.Optimizer, config: OptimizerConfig, total: int) -> None:
        self._optimizer, self._config, self._total = optimizer, config, total
        self.load_state_dict({"step": 0})

    def step(self) -> None:
        self.load_state_dict({"step": self._step + 1})

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step: int = state["step"]
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate(self._config, self._step, self._total)
