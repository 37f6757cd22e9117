"""AdamW over some shards, with its state described as blocks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shoal._step import Block, OptimizerConfig, Shard, make_optimizer


class ShardOptimizer:
    """The state is made at once, so that its size is known from the start and there is always some to load.

    Attributes:
        counts: How many updates each shard has had.
        moments: The memory of each of the two moments, for all the shards.
        blocks: Views of the moments, with the shards that they belong to.
    """

    def __init__(self, shards: Sequence[Shard], settings: OptimizerConfig, device: torch.device) -> None:
        matrices = [shard.master for shard in shards if shard.is_matrix]
        others = [shard.master for shard in shards if not shard.is_matrix]
        self._adamw = make_optimizer(matrices, others, settings)
        self.counts = torch.zeros(len(shards), device=device)
        self.moments: list[Tensor] = []
        self.blocks: list[tuple[Shard, list[Block]]] = []
        sizes = [-(-shard.master.numel() // 64) * 64 for shard in shards]  # aligned, as vectorised kernels like
        for kind in ("exp_avg", "exp_avg_sq"):
            self.moments.append(torch.zeros(sum(sizes), device=device))
            for shard, memory, count in zip(shards, self.moments[-1].split(sizes), self.counts, strict=True):
                moment = memory[: shard.master.numel()].view(shard.master.shape)
                self._adamw.state[shard.master] |= {"step": count, kind: moment}
                self.blocks.append((shard, list(shard.blocks(kind, moment))))

    def at_rate(self, lr: float) -> torch.optim.Optimizer:
        """The optimizer, ready to step with this learning rate."""
        for group in self._adamw.param_groups:
            group["lr"] = lr
        return self._adamw
