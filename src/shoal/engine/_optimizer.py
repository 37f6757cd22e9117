"""AdamW, clipping and the learning rate, for every engine."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shoal.engine._config import OptimizerConfig


def adamw(matrices: Sequence[Tensor], others: Sequence[Tensor], config: OptimizerConfig) -> torch.optim.AdamW:
    groups = [
        {"params": list(matrices), "weight_decay": config.weight_decay},
        {"params": list(others), "weight_decay": 0.0},
    ]
    betas = float(config.betas[0]), float(config.betas[1])
    return torch.optim.AdamW(groups, config.lr, betas, config.eps, fused=True)


def gradient_scale(weight: float, norm: float, max_norm: float | None) -> float:
    """What makes the gradient of a summed loss that of the mean, clipped. `norm` is the mean's."""
    return (1.0 if max_norm is None else min(max_norm / (norm + 1e-6), 1.0)) / weight


def learning_rate(config: OptimizerConfig, step: int, total: int) -> float:
    """Rises in a line over the warm-up, then decays to 0 at step `total`. No earlier step gets a rate of 0."""
    if step < config.warmup_steps:
        return config.lr * (step + 1) / (config.warmup_steps + 1)
    done = min((step - config.warmup_steps) / max(total - config.warmup_steps, 1), 1)
    return (
        config.lr * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.schedule]
    )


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
