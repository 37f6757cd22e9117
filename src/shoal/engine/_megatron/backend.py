"""Megatron's model under its own data-parallel wrapper, pipeline schedule and distributed optimizer."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from shoal._step import Shard, flat_range
from shoal.engine._config import TrainEngineConfig
from shoal.engine._megatron.cpu import cuda_as_cpu
from shoal.engine._megatron.weight_mapping import regions_of
from shoal.engine._state import Mesh, Pass, Pretrained
from shoal.errors import ConfigError, UsageError

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "(Transformer Engine and )?Apex (is|are) not installed")
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.pipeline_parallel import get_forward_backward_func

    from shoal.engine._megatron.model import PackedGPT

_backends: "weakref.WeakSet[MegatronBackend]" = weakref.WeakSet()
"""Those that rely on Megatron's process groups, which are global."""


class MegatronBackend:
    def __init__(self, pretrained: Pretrained, mesh: Mesh, config: TrainEngineConfig) -> None:
        self.mesh = mesh
        self._optimizer: Any = None
        with self._calling():
            self._join()
            self._model: Any = PackedGPT(pretrained, mesh, config).to(mesh.device)
            parameters = dict(self._model.named_parameters())
            for parameter in parameters.values():
                parameter.detach().zero_()  # for the sake of the vocabulary's padding
            if config.optimizer is not None:
                self._distribute()
        self.shards: list[Shard] = []
        self._masters: list[Tensor] = []
        for name, parameter in parameters.items():
            regions, duplicate = regions_of(name, pretrained, mesh)
            if self._optimizer is None:
                master, duplicate = parameter, duplicate or mesh.data_rank > 0
            elif parameter in self._optimizer.model_param_gbuf_map:
                span = self._optimizer._get_model_param_range_map(parameter)["param"]  # noqa: SLF001
                master = self._optimizer._get_main_param_and_optimizer_states(parameter)["param"]  # noqa: SLF001
                regions = list(flat_range(regions, span.start, span.end))  # it cuts a parameter anywhere
            else:
                continue  # other data ranks step all of it
            self._masters.append(master)
            self.shards.append(Shard(master.detach(), regions, True, duplicate, parameter.ndim > 1))

    def loaded(self) -> None:
        if self._optimizer is not None:
            with self._calling(), torch.no_grad():
                self._optimizer._copy_main_params_to_model_params()  # noqa: SLF001
                self._model.start_param_sync()

    def run(self, passes: Sequence[Pass], *, train: bool) -> None:
        def forward(upcoming: Iterator[Pass], model: Any) -> tuple[Tensor, Any]:
            one = next(upcoming)
            return model(one.begin(self.mesh.device), one.summed), lambda output: (one.finish(output), 0, {})

        if self._model.training != train:
            self._model.train(train)
        with self._calling():
            if train:
                self._model.zero_grad_buffer()
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter(passes),
                model=self._model,
                num_microbatches=len(passes),
                seq_length=1,  # unused, since the stages tell each other their shapes
                micro_batch_size=1,
                forward_only=not train,
            )
            if train:
                finalize_model_grads([self._model])
                self._optimizer.prepare_grads()
                for shard, master in zip(self.shards, self._masters, strict=True):
                    shard.master.grad, master.grad = master.grad, None

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer.optimizer = optimizer  # the same AdamW as under FSDP, whatever Megatron found installed
        with self._calling():
            self._optimizer.step_with_ready_grads()

    def tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        model = self._model if self._optimizer is None else self._model.module
        gradients = [] if self._optimizer is None else [buffer.grad_data for buffer in self._model.buffers]
        return [*model.parameters(), *model.buffers()], gradients

    def close(self) -> None:
        _backends.discard(self)
        if not _backends:
            parallel_state.destroy_model_parallel()

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        with cuda_as_cpu() if self.mesh.device.type == "cpu" else contextlib.nullcontext(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated")  # the user cannot fix these
            yield

    def _join(self) -> None:
        mesh = self.mesh
        if mesh.stages > 1 and mesh.device.type == "cuda" and "nccl" not in dist.get_backend_config():
            raise ConfigError("Pipeline stages on GPUs need NCCL, which needs a whole GPU for each worker. Use t or d.")
        for other in [other for other in _backends if other.mesh.link is not mesh.link]:
            _backends.discard(other)  # it is left over from a group that has gone
        if any(other.mesh.layout != mesh.layout for other in _backends):
            raise UsageError(
                "Megatron has one layout in a process, and another MegatronEngine here has a different one. "
                "Give both the same, or destroy that one first."
            )
        if not _backends:
            parallel_state.destroy_model_parallel()
            # Its two dozen groups have only a few distinct sets of ranks.
            with mock.patch.object(parallel_state, "create_group", lambda ranks, **_: mesh.link.subgroup(ranks)):
                parallel_state.initialize_model_parallel(
                    mesh.tensor_size, mesh.stages, create_gloo_process_groups=False
                )
            if mesh.device.type == "cuda":
                with torch.random.fork_rng([mesh.device]):
                    tensor_parallel.model_parallel_cuda_manual_seed(0)  # TransformerEngine's layers ask for it
        _backends.add(self)

    def _distribute(self) -> None:
        settings = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        config = self._model.config
        self._model = DistributedDataParallel(config, settings, self._model)
        optimizer = OptimizerConfig(
            lr=0.0, bf16=config.bf16, params_dtype=config.params_dtype, use_distributed_optimizer=True
        )
        # It would unpickle what other workers send, to line up parameter groups that `step` replaces anyway.
        with mock.patch.object(dist, "all_gather_object", _gather_own):
            chain = get_megatron_optimizer(optimizer, [self._model], use_gloo_process_groups=False)
        (self._optimizer,) = chain.chained_optimizers


def _gather_own(gathered: list[Any], own: Any) -> None:
    gathered[:] = [own] * len(gathered)
