"""One worker's shards of a model on one group of workers, with their optimizer. It is the same for any backend."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from shoal._step import (
    WEIGHTS,
    Block,
    Evaluation,
    Gradients,
    LossResult,
    Metrics,
    Shard,
    Transfer,
    current_platform,
    gather,
    make_offload_buffer,
    read_results,
    total_metrics,
)
from shoal.engine._config import TrainEngineConfig
from shoal.engine._state.mesh import STAGE, Mesh
from shoal.engine._state.passes import LossFn, Pass, Work, plan_passes
from shoal.engine._state.shard_optimizer import ShardOptimizer
from shoal.errors import UsageError

_MICRO_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}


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
    def __init__(self, backend: Backend, mesh: Mesh, config: TrainEngineConfig, model_config: Any) -> None:
        self.backend, self.mesh = backend, mesh
        budget = config.micro_batch_tokens or _MICRO_BATCH_TOKENS[mesh.device.type]
        self._plan = functools.partial(plan_passes, mesh, model_config, budget)
        self._trained = [shard for shard in backend.shards if shard.trained]
        self._settings = config.optimizer
        # The blocks are made once, since no view can be made of an offloaded tensor.
        self._blocks = [(shard, list(shard.blocks(WEIGHTS, shard.master))) for shard in backend.shards]
        self._optimizer: ShardOptimizer | None = None
        if config.optimizer is not None:
            self._optimizer = ShardOptimizer(self._trained, config.optimizer, mesh.device)
            self._blocks += self._optimizer.blocks
        self.pending: Gradients | None = None
        """The figures of gradients that wait to be applied."""
        self.own_loss_is_finite = True
        """Whether this worker's part of their loss is."""
        self.offload_buffer = make_offload_buffer(mesh.device, config.offload_dir, use_memory_saver=config.memory_saver)
        kept, scratch = self._tensors()
        self.offload_buffer.adopt([*kept, *scratch])

    def blocks(self, *, trained: bool | None = None, duplicates: bool = False) -> list[Block]:
        """Views of the weights and AdamW's moments, or while offloaded, of their copies. See `Shard.duplicate`."""
        return self.offload_buffer.readable(
            block
            for shard, blocks in self._blocks
            if trained in (None, shard.trained) and (duplicates or not shard.duplicate)
            for block in blocks
        )

    def loaded(self, updates: int) -> None:
        if self._optimizer is not None:
            self._optimizer.counts.fill_(updates)
        self.backend.loaded()
        current_platform.empty_cache(self.mesh.device)

    def compute_gradients(self, work: Work, loss_fn: LossFn | None) -> Gradients:
        if self.pending is not None:
            raise UsageError("Gradients are waiting. Call apply_gradients or discard_gradients first.")
        with self.mesh.link.guarded(), torch.enable_grad():
            passes = self._plan(work, loss_fn)
            try:
                self.backend.run(passes, train=True)
                counted = [shard for shard in self._trained if not shard.duplicate and self.mesh.replica == 0]
                norms = torch._foreach_norm(_gradients(counted) or [torch.zeros(())])  # noqa: SLF001
                loss, weight, squares, metrics = self._sums(passes, torch.stack(norms).double().square().sum())
            except BaseException:
                self.discard_gradients()
                raise
            self.pending = Gradients.of_sums(loss, weight, squares**0.5, metrics)
            self.own_loss_is_finite = math.isfinite(loss) or all(math.isfinite(one.loss) for one in passes)
        return self.pending

    def apply_gradients(self, lr: float) -> None:
        assert self.pending is not None and self._settings is not None and self._optimizer is not None
        self.pending.average_and_clip(_gradients(self._trained), self._settings.max_grad_norm)
        try:
            self.backend.step(self._optimizer.at_rate(lr))
        finally:
            self.discard_gradients()

    def discard_gradients(self) -> None:
        self.pending = None
        for shard in self._trained:
            shard.master.grad = None

    def evaluate(self, work: Work, loss_fn: LossFn | None) -> Evaluation:
        with self.mesh.link.guarded(), torch.no_grad():
            passes = self._plan(work, loss_fn)
            self.backend.run(passes, train=False)
            loss, weight, _, metrics = self._sums(passes, torch.zeros(()))
        return Evaluation.of_sums(loss, weight, metrics)

    def log_probabilities(self, work: Work) -> list[Tensor]:
        """Those of each row, in the order of the batch."""
        mesh, rows = self.mesh, dict[int, Tensor]()
        with mesh.link.guarded(), torch.no_grad():
            passes = self._plan(work, None, scoring=True)
            self.backend.run(passes, train=False)
            for one in (one for one in passes if one.rows):
                scores = torch.empty(len(one.pack.labels), device=mesh.device) if one.scores is None else one.scores
                if mesh.stages > 1:  # only the last stage has them
                    dist.broadcast(scores, group=mesh.group(STAGE), group_src=mesh.stages - 1)
                rows.update(zip(one.rows, scores.cpu().split(one.pack.counts), strict=True))
        return [rows[index] for index in range(len(rows))]

    def offload(self) -> Transfer:
        kept, scratch = self._tensors()
        return self.offload_buffer.offload([*kept, *_gradients(self._trained)], scratch)

    def close(self) -> None:
        self.discard_gradients()
        self.offload_buffer.close()
        self.backend.close()

    def _tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        kept, scratch = self.backend.tensors()
        state = [] if self._optimizer is None else [*self._optimizer.moments, self._optimizer.counts]
        return [*(shard.master for shard in self.backend.shards), *kept, *state], scratch

    def _sums(self, passes: Sequence[Pass], squares: Tensor) -> tuple[float, float, float, Metrics]:
        """The losses, their weights, `squares` and the metrics, summed over all workers, which get the same bits."""
        own = [LossResult(torch.as_tensor(one.loss), one.weight, one.sums) for one in passes]
        results, (squares,) = read_results(own if self.mesh.reports else [], squares)
        figures = sum(float(one.loss) for one in results), sum(float(one.weight) for one in results), float(squares)
        mine = figures, [one.metrics() for one in results if one.sums]
        everyones = gather(self.mesh.link, mine, tuple[tuple[float, float, float], list[Metrics]])
        loss, weight, total = (sum(column) for column in zip(*(theirs for theirs, _ in everyones), strict=True))
        return loss, weight, total, total_metrics(part for _, parts in everyones for part in parts)


def _gradients(shards: Iterable[Shard]) -> list[Tensor]:
    return [shard.master.grad for shard in shards if shard.master.grad is not None]
