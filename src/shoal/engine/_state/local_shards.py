"""One worker's shards of a model on one group of workers, with their optimizer. It is the same for any backend."""

import math
from collections.abc import Iterable, Sequence
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from shoal._step import (
    MOMENTS,
    NO_GRADIENTS,
    WEIGHTS,
    Block,
    Gradients,
    OptimizerConfig,
    Region,
    Shard,
    adamw,
    by_name,
    current_platform,
    gather,
    gradient_scale,
    make_offload_buffer,
)
from shoal.engine._config import TrainEngineConfig
from shoal.engine._state.mesh import STAGE, Mesh
from shoal.engine._state.passes import Pass


class Backend(Protocol):
    """What FSDP and Megatron each provide. It is made with its weights unset.

    A shard's `master` is the copy of its weights that is saved and that the optimizer steps.
    """

    shards: list[Shard]

    def loaded(self) -> None:
        """Called once the masters have been written, to bring the weights that compute up to date."""

    def run(self, passes: Sequence[Pass], *, train: bool) -> None:
        """With `train`, give each trained master the gradient of the losses' sum over all data ranks."""

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        """Step the masters, and bring the weights that compute up to date."""

    def tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        """Its other tensors on the device: those whose values an offload must keep, and scratch space."""

    def close(self) -> None: ...


class LocalShards:
    def __init__(self, backend: Backend, mesh: Mesh, config: TrainEngineConfig) -> None:
        self.backend, self.mesh = backend, mesh
        self._trained = [shard for shard in backend.shards if shard.trained]
        self._settings = config.optimizer
        self._moments: dict[str, list[Tensor]] = {}
        self._counts = torch.zeros(len(self._trained), device=mesh.device)
        if config.optimizer is not None:
            self._make_optimizer(config.optimizer)
        self.pending: Gradients | None = None
        """The figures of gradients that wait to be applied."""
        self.offload_buffer = make_offload_buffer(mesh.device, config.offload_dir, use_memory_saver=config.memory_saver)
        kept, scratch = self._tensors()
        self.offload_buffer.adopt([*kept, *scratch])
        # Made once, since no view can be made of an offloaded tensor.
        self._blocks = [(shard, list(shard.blocks(WEIGHTS, shard.master))) for shard in backend.shards]
        for kind, moments in self._moments.items():
            self._blocks += [(s, list(s.blocks(kind, one))) for s, one in zip(self._trained, moments, strict=True)]

    def blocks(self, *, trained: bool | None = None, duplicates: bool = False) -> list[Block]:
        """Views of the weights and AdamW's moments, or while offloaded, of their copies. See `Shard.duplicate`."""
        return self.offload_buffer.readable(
            block
            for shard, blocks in self._blocks
            if trained in (None, shard.trained) and (duplicates or not shard.duplicate)
            for block in blocks
        )

    def loaded(self, updates: int) -> None:
        self._counts.fill_(updates)
        self.backend.loaded()
        current_platform.empty_cache(self.mesh.device)

    def overwrite(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Take this worker's parts of whole weights. The optimizer's state stays."""
        blocks = by_name(self.blocks(trained=True, duplicates=True))
        for name, values in weights:
            region = Region.all_of(f"{WEIGHTS}.{name}", values.shape)
            for block in blocks.get(region.name, ()):
                block.tensor.copy_(Block(region, values.view(region.size)).part(block.region))
        with self.mesh.link.guarded():
            self.backend.loaded()

    def compute_gradients(self, passes: Sequence[Pass]) -> Gradients:
        try:
            self.backend.run(passes, train=True)
            counted = [shard for shard in self._trained if not shard.duplicate and self.mesh.replica == 0]
            loss, weight, squares = self._sums(passes, _squared_norm(_gradients(counted)))
        except BaseException:
            self.discard_gradients()
            raise
        self.pending = Gradients(loss / weight, weight, squares**0.5 / weight) if weight else NO_GRADIENTS
        return self.pending

    def apply_gradients(self, lr: float) -> None:
        assert self.pending is not None and self._settings is not None
        if gradients := _gradients(self._trained):
            scale = gradient_scale(self.pending.weight, self.pending.norm, self._settings.max_grad_norm)
            torch._foreach_mul_(gradients, scale)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        try:
            self.backend.step(self._optimizer)
        finally:
            self.discard_gradients()

    def discard_gradients(self) -> None:
        self.pending = None
        for shard in self._trained:
            shard.master.grad = None

    def evaluate(self, passes: Sequence[Pass]) -> float:
        with torch.no_grad():
            self.backend.run(passes, train=False)
        loss, weight, _ = self._sums(passes, 0.0)
        return loss / weight if weight else math.nan

    @torch.no_grad()
    def log_probabilities(self, passes: Sequence[Pass]) -> list[Tensor]:
        """Those of each row, in the order of the batch."""
        self.backend.run(passes, train=False)
        rows: dict[int, Tensor] = {}
        for one in (one for one in passes if one.indices):
            scores = torch.empty(len(one.pack.labels), device=self.mesh.device) if one.scores is None else one.scores
            if self.mesh.stages > 1:  # only the last stage has them
                dist.broadcast(scores, group=self.mesh.group(STAGE), group_src=self.mesh.stages - 1)
            rows.update(zip(one.indices, scores.cpu().split(one.pack.counts), strict=True))
        return [rows[index] for index in range(len(rows))]

    def offload(self) -> int:
        kept, scratch = self._tensors()
        return self.offload_buffer.offload([*kept, *_gradients(self._trained)], scratch)

    def close(self) -> None:
        self.discard_gradients()
        self.offload_buffer.close()
        self.backend.close()

    def _tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        kept, scratch = self.backend.tensors()
        moments = [moment for moments in self._moments.values() for moment in moments]
        return [*(shard.master for shard in self.backend.shards), *kept, *moments, self._counts], scratch

    def _make_optimizer(self, settings: OptimizerConfig) -> None:
        """Its state is made now, so that the engine's size is known from the start and there is always some to load."""
        matrices = [shard.master for shard in self._trained if shard.is_matrix]
        others = [shard.master for shard in self._trained if not shard.is_matrix]
        self._optimizer = adamw(matrices, others, settings)
        masters = [shard.master for shard in self._trained]
        sizes = [-(-master.numel() // 64) * 64 for master in masters]  # aligned, as vectorised kernels like
        for kind in MOMENTS:
            parts = torch.zeros(sum(sizes), device=self.mesh.device).split(sizes)
            self._moments[kind] = [part[: m.numel()].view(m.shape) for part, m in zip(parts, masters, strict=True)]
        for index, master in enumerate(masters):
            moments = {kind: self._moments[kind][index] for kind in MOMENTS}
            self._optimizer.state[master] = {"step": self._counts[index], **moments}

    def _sums(self, passes: Sequence[Pass], squares: float) -> list[float]:
        """The losses, their weights and `squares`, each summed over all workers. Every worker gets the same bits."""
        reported = passes if self.mesh.reports else ()
        mine = sum(float(one.loss) for one in reported), sum(float(one.weight) for one in reported), squares
        return [sum(column) for column in zip(*gather(self.mesh.link, mine, tuple[float, float, float]), strict=True)]


def _gradients(shards: Iterable[Shard]) -> list[Tensor]:
    return [shard.master.grad for shard in shards if shard.master.grad is not None]


def _squared_norm(tensors: list[Tensor]) -> float:
    norms = torch._foreach_norm(tensors) if tensors else [torch.zeros(())]  # noqa: SLF001
    return float(torch.stack(norms).double().square().sum())
