"""A transformers model under `fully_shard`."""

import collections
import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from shoal._lm import TargetLoss, named_parameters, unwrap, without_dropout
from shoal._step import HeapWatch, Region, Shard, gather
from shoal.engine._config import TrainEngineConfig
from shoal.engine._fsdp.reset_after_error import forget_step
from shoal.engine._fsdp.tensor_parallel import parallelize
from shoal.engine._state import REPLICA, SHARD, TENSOR, Mesh, Pass, Pretrained, idle_pass, replace_parameters


class _Root(nn.Module):
    """FSDP gathers the embeddings and the head for the length of this call, so the loss can be taken inside it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[nn.Module], Any]) -> Any:
        return compute(self.model)


class FSDPBackend:
    def __init__(self, pretrained: Pretrained, mesh: Mesh, config: TrainEngineConfig) -> None:
        self._mesh, self._dtype, self._config = mesh, pretrained.dtype, config
        model = unwrap(pretrained.skeleton())
        for buffer in model.buffers():
            buffer.data = buffer.to(mesh.device, copy=True)
        dimensions, partial = parallelize(model, mesh.group(TENSOR)) if mesh.tensor_size > 1 else ({}, set())
        regions = {name: Region.all_of(name, shape) for name, shape in pretrained.shapes.items()}
        for name, dimension in dimensions.items():
            regions[name] = regions[name].chunk(dimension, mesh.tensor_rank, mesh.tensor_size)
        self._root: Any = _Root(model).train()
        if not config.dropout:
            without_dropout(self._root)
        self._units = self._shard(model, regions)

        self._parameters = cast(dict[str, DTensor], named_parameters(model))
        self.shards = [
            Shard(
                master=parameter._local_tensor.detach(),  # noqa: SLF001
                regions=[regions[name].chunk(0, mesh.shard, mesh.shards)],
                trained=name in pretrained.trained,
                duplicate=mesh.tensor_rank > 0 and name not in dimensions,
                is_matrix=parameter.ndim > 1,
            )
            for name, parameter in self._parameters.items()
        ]
        self._partial = [shard for shard in self.shards if shard.regions[0].name in partial]

    def loaded(self) -> None:
        """The first call makes the loss. That runs the model, so all the workers must do it at the same point."""
        if hasattr(self, "_loss"):
            return
        precision: Any = str(self._dtype).removeprefix("torch.")
        with torch.no_grad(), contextlib.ExitStack() as hooks:
            watch = HeapWatch()
            for unit in self._units:
                hooks.enter_context(unit.register_forward_hook(watch))
            # Nothing is recomputed from saved tensors, since FSDP may have freed the weights among them.
            self._loss: TargetLoss = self._root(
                lambda model: TargetLoss(model, precision, temperature=self._config.temperature, recompute=False)
            )
        self._reshard()

    def run(self, passes: Sequence[Pass], *, train: bool) -> None:
        if self._config.dropout and self._root.training != train:
            self._root.train(train)
        balancing = self._loss.balancing if train else None
        padding = self._idle_forwards(passes)
        try:
            if balancing is not None:
                self._count_routing(passes, padding)
            for one, idle in zip(passes, padding, strict=True):
                if train and self._mesh.replicas > 1:
                    self._root.set_requires_all_reduce(one is passes[-1])
                loss = one.finish(self._score(one, idle))
                if balancing is not None and one.rows:
                    loss = loss + balancing.loss()
                    one.loss = loss.detach()
                if train:
                    loss.backward()
            if train:
                self._take_gradients()
        except BaseException:
            forget_step(self._units)
            raise
        finally:
            self._reshard()

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        optimizer.step()

    def tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        return list(self._root.buffers()), []

    def close(self) -> None:
        """FSDP keeps nothing outside the model."""

    def _shard(self, model: Any, regions: dict[str, Region]) -> list[Any]:
        """Allocate and shard one layer at a time, so that the whole model is never in memory."""
        mesh = self._mesh
        if mesh.replicas > 1:
            ranks, groups = mesh.ranks[mesh.stage, :, :, mesh.tensor_rank], [mesh.group(REPLICA), mesh.group(SHARD)]
            devices = DeviceMesh.from_group(groups, mesh.device.type, ranks, mesh_dim_names=("replica", "shard"))
        else:
            devices = DeviceMesh.from_group(mesh.group(SHARD), mesh.device.type)
        policy = MixedPrecisionPolicy(self._dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)

        def allocate(name: str, old: nn.Parameter) -> Tensor | None:
            return torch.empty(regions[name].size, dtype=old.dtype, device=mesh.device) if old.is_meta else None

        units: list[Any] = [*_layers(model), self._root]
        for unit in units:
            replace_parameters(model, allocate, within=unit)
            reshard = self._config.reshard_after_forward and unit is not self._root
            fully_shard(unit, mesh=devices, mp_policy=policy, reshard_after_forward=reshard)
            unit.set_gradient_divide_factor(1.0)  # the step divides once, by its whole weight
            unit.set_force_sum_reduction_for_comms(True)
        return units

    def _idle_forwards(self, passes: Sequence[Pass]) -> list[int]:
        """A model that cannot take packed rows is called once for each row, and each call gathers its layers.

        Returns how many calls this worker must add to each pass, to make as many as any other worker does.
        """
        if self._loss.shortcuts.pack_limit == sys.maxsize:
            return [0] * len(passes)
        mine = [len(self._loss.sequences(one.pack)) for one in passes]
        most = map(max, zip(*gather(self._mesh.link, mine, list[int]), strict=True))
        return [needed - own for needed, own in zip(most, mine, strict=True)]

    def _score(self, one: Pass, idle_forwards: int) -> Tensor:
        loss, device = self._loss, self._mesh.device

        def compute(model: nn.Module) -> Tensor:
            zeros = []
            for _ in range(idle_forwards):
                with self._same_randomness():
                    zeros.append(loss.score(model, idle_pass().begin(device), summed=False)[:0].sum())
            return sum(zeros, loss.score(model, one.begin(device), summed=one.summed))

        output: Tensor = self._root(compute)
        return output

    def _same_randomness(self) -> contextlib.AbstractContextManager[None]:
        """What follows this context draws the random numbers that it would have drawn without it."""
        return torch.random.fork_rng([self._mesh.device] if self._mesh.device.type == "cuda" else [])

    @torch.no_grad()
    def _count_routing(self, passes: Sequence[Pass], padding: list[int]) -> None:
        """Count how many of the whole step's tokens go to each expert, which the balancing loss needs first."""
        mesh, balancing, figures = self._mesh, self._loss.balancing, []
        assert balancing is not None
        with self._same_randomness():
            for one, idle in zip(passes, padding, strict=True):
                one.finish(self._score(one, idle))
                if one.rows and mesh.reports:
                    figures.append((float(one.weight), balancing.counts().tolist()))
        self._reshard()
        step = [figure for part in gather(mesh.link, figures, list[tuple[float, list[int]]]) for figure in part]
        counts = torch.tensor([counts for _, counts in step], dtype=torch.int64).view(-1, balancing.experts)
        balancing.set_step_totals(counts.sum(0), math.fsum(weight for weight, _ in step))

    def _take_gradients(self) -> None:
        for shard, parameter in zip(self.shards, self._parameters.values(), strict=True):
            if parameter.grad is not None:
                shard.master.grad, parameter.grad = cast(DTensor, parameter.grad)._local_tensor, None  # noqa: SLF001
        if parts := [shard.master.grad for shard in self._partial if shard.master.grad is not None]:
            total = torch.cat([part.view(-1) for part in parts])
            dist.all_reduce(total, group=self._mesh.group(TENSOR))
            for part, values in zip(parts, total.split([part.numel() for part in parts]), strict=True):
                part.view(-1).copy_(values)

    def _reshard(self) -> None:
        """Without a backward pass, FSDP would keep gathered weights, and use them after the shards have changed."""
        for unit in self._units:
            unit.reshard()


def _layers(model: Any) -> Iterator[nn.Module]:
    """The repeated blocks, which are gathered one at a time. One that shares a weight stays with the root."""
    uses = collections.Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    kinds = {kind for module in model.modules() for kind in getattr(module, "_no_split_modules", None) or ()}

    def visit(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            is_layer = isinstance(module, nn.ModuleList) and (not kinds or type(child).__name__ in kinds)
            if not is_layer or isinstance(child, nn.ModuleList | nn.ModuleDict):
                yield from visit(child)
            elif {uses[id(parameter)] for parameter in child.parameters()} == {1}:
                yield child

    return visit(model)
