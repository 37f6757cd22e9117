"""Makes AdamW, with weight decay on matrices only, for every engine."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shoal._step.optimizer_config import OptimizerConfig


def adamw(matrices: Sequence[Tensor], others: Sequence[Tensor], config: OptimizerConfig) -> torch.optim.AdamW:
    groups = [{"params": matrices, "weight_decay": config.weight_decay}, {"params": others, "weight_decay": 0.0}]
    betas = float(config.betas[0]), float(config.betas[1])
    return torch.optim.AdamW(groups, config.lr, betas, config.eps, fused=True)
