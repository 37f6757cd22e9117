"""Makes the optimizer, with weight decay on matrices only, for every engine."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shoal._step.optimizer_config import OptimizerConfig


def make_optimizer(
    matrices: Sequence[Tensor], others: Sequence[Tensor], config: OptimizerConfig
) -> torch.optim.Optimizer:
    groups = [{"params": matrices, "weight_decay": config.weight_decay}, {"params": others, "weight_decay": 0.0}]
    betas = float(config.betas[0]), float(config.betas[1])
    optimizer: torch.optim.Optimizer
    if config.kind == "adamw-8bit":
        from bitsandbytes.optim import AdamW8bit

        optimizer = AdamW8bit(groups, config.lr, betas, config.eps)
    elif config.kind == "adafactor":
        from transformers.optimization import Adafactor

        # As transformers' Trainer has it, so that the learning rate means what it does for AdamW.
        optimizer = Adafactor(groups, config.lr, scale_parameter=False, relative_step=False)
    elif config.kind == "sgd":
        optimizer = torch.optim.SGD(groups, config.lr)
    else:
        optimizer = torch.optim.AdamW(groups, config.lr, betas, config.eps, fused=True)
    return optimizer
