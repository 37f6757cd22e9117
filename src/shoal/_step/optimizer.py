"""Makes the optimizer, with weight decay on matrices only, for every engine, and takes its steps."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_pre_hooks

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


def step_with_factor(optimizer: torch.optim.Optimizer, gradients: list[Tensor], factor: float) -> None:
    """Multiply the gradients by `factor`, and step. A fused Adam does both in one pass, as for a `GradScaler`."""
    if gradients and _can_scale(optimizer, gradients):
        vars(optimizer)["grad_scale"] = torch.full((), 1 / factor, dtype=torch.float32, device=gradients[0].device)
    elif gradients:
        torch._foreach_mul_(gradients, factor)
    try:
        optimizer.step()
    finally:
        vars(optimizer).pop("grad_scale", None)


def _can_scale(optimizer: torch.optim.Optimizer, gradients: list[Tensor]) -> bool:
    """A subclass, a hook or a replaced `step` may read the gradients first, and must find them multiplied."""
    own = vars(optimizer).get("step")  # A scheduler puts a wrapper here.
    return (
        type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        and (own is None or (hasattr(own, "_wrapped_by_lr_sched") and own.__wrapped__ is type(optimizer).step))
        and not (optimizer._optimizer_step_pre_hooks or _global_optimizer_pre_hooks)  # noqa: SLF001
        and all(group["fused"] for group in optimizer.param_groups)
        and all(one.dtype == torch.float32 for one in gradients)
    )
