"""A worker's place in a layout. Tensor ranks are neighbours, then come data ranks, then stages, as in Megatron."""

import torch
import torch.distributed as dist

from shoal._step import EngineGroup
from shoal.engine._allocation import ParallelStrategy

STAGE, REPLICA, SHARD, TENSOR = range(4)


class Mesh:
    """The ranks as a grid of pipeline stages, replicas, data shards and tensor ranks."""

    def __init__(self, link: EngineGroup, layout: ParallelStrategy, device: torch.device) -> None:
        self.link, self.layout, self.device = link, layout, device
        self.stages, self.replicas = layout.pipeline_parallel_size, layout.replicas
        self.shards, self.tensor_size = layout.data_parallel_size // layout.replicas, layout.tensor_parallel_size
        self.ranks = torch.arange(link.size).view(self.stages, self.replicas, self.shards, self.tensor_size)
        self.stage, self.replica, self.shard, self.tensor_rank = (self.ranks == link.rank).nonzero()[0].tolist()
        self.data_rank: int = self.replica * self.shards + self.shard
        self.state_shards = link.size // self.replicas
        """The state is cut into this many shards. Workers that differ only in their replica hold the same one."""
        self.state_shard: int = (self.stage * self.shards + self.shard) * self.tensor_size + self.tensor_rank
        self.reports: bool = self.stage == self.stages - 1 and self.tensor_rank == 0
        """Whether this worker is the one that reports the losses of its data rank."""

    def group(self, axis: int) -> dist.ProcessGroup:
        """The workers that differ from this one only along the axis. Every worker must ask, in the same order."""
        lines = self.ranks.movedim(axis, -1).flatten(0, -2).tolist()
        groups = [(line, self.link.subgroup(line)) for line in lines]
        return next(group for line, group in groups if self.link.rank in line)
