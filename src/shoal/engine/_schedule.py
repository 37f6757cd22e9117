"""Learning-rate warm-up and decay."""

import math
from typing import Any

import torch


class WarmupDecay:
    """Rises in a line to `peak` over `warmup` steps, then decays towards 0 at step `total`.

    No step gets a rate of 0. The state is the step alone, so a run that is extended follows its new length.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, kind: str, peak: float, warmup: int, total: int) -> None:
        self._optimizer, self._kind, self._peak, self._warmup, self._total = optimizer, kind, peak, warmup, total
        self.load_state_dict({"step": 0})

    def rate(self, step: int) -> float:
        if step < self._warmup:
            return self._peak * (step + 1) / (self._warmup + 1)
        done = (step - self._warmup) / max(self._total - self._warmup, 1)
        return (
            self._peak * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[self._kind]
        )

    def step(self) -> None:
        self.load_state_dict({"step": self._step + 1})

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step: int = state["step"]
        for group in self._optimizer.param_groups:
            group["lr"] = self.rate(self._step)
