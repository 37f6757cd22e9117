"""The engines' public interface. It checks each call, and leaves the work to a `ShardedState`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from shoal._base import check_kind, expand, last_whole
from shoal._lm import describe_model, fetch_weights, read_config
from shoal._step import StandaloneEngineGroup, Transfer, current_platform, current_trainer, launched_size, memory_saver
from shoal.engine import _megatron
from shoal.engine._allocation import ModelAllocation, ParallelStrategy, check_supported, resized
from shoal.engine._config import FinetuneSpec, TrainEngineConfig
from shoal.engine._fsdp import FSDPBackend, check_fsdp_model
from shoal.engine._state import Batch, ExportFolder, LossFn, ShardedState, save_checkpoint
from shoal.errors import ConfigError, UsageError

PathLike = str | os.PathLike[str]


class Engine:
    """A causal language model and its optimizer, sharded over workers. Build an `FSDPEngine` or a `MegatronEngine`.

    Every worker makes the same calls in the same order, except that each may call `offload`, `onload` and `destroy`
    by itself. A batch is a dict of columns with an entry for each row: "input_ids", "loss_mask" (1 where the token is
    a target; by default all but the first are), and any that a `loss_fn` reads. Each data-parallel rank gives its own
    rows, any number of them. Workers of one data-parallel rank give the same rows.

    Attributes:
        config: The settings that it was built with.
        device: The device that this worker computes on.
        state: What `ElasticLoop` and the recipes work on. Its interface may change between releases.
    """

    _kind: ClassVar[str]

    def __init__(self, config: TrainEngineConfig) -> None:
        if not isinstance(config, TrainEngineConfig):
            raise ConfigError(f"{type(self).__name__} takes TrainEngineConfig(path=...), not {config!r}.")
        self.config, self.device = config, _choose_device(config)
        self.state = ShardedState(config, self.device)

    def create_process_group(self, parallel: ParallelStrategy | None = None) -> None:
        """Connect to the other workers, by RANK, WORLD_SIZE and MASTER_*, unless torch's default group exists.

        In a trainer the group is the trainer's, and the data-parallel size follows its number of workers.

        Args:
            parallel: The layout, in place of the config's.
        """
        check_kind("parallel", parallel, ParallelStrategy)
        state = self.state
        state.check_not_destroyed()
        if state.is_initialized and parallel not in (None, state.layout):
            raise UsageError("The layout is fixed once the engine is initialized. Save, and load into a new engine.")
        layout = parallel or state.layout
        check_supported(self._kind, layout)
        if current_trainer() is None and state.own_link is None:
            if (size := launched_size()) != layout.world_size:
                fitting = ParallelStrategy(size) if size % layout.model_parallel_size else resized(layout, size)
                raise ConfigError(
                    f"The layout {layout} takes {layout.world_size} processes, and WORLD_SIZE is {size}. Start that "
                    f"many with torchrun or a Shoal trainer, or use {self._kind}:{fitting}."
                )
            state.own_link = StandaloneEngineGroup.join(self.device)
        state.layout = layout

    def initialize(self, addr: None = None, ft_spec: FinetuneSpec | None = None) -> None:
        """Check the model against the layout, and load it. In a trainer, the weights load at their first use.

        Args:
            addr: Must be None: the engine runs in this process.
            ft_spec: The run's length, for a schedule that decays. An `ElasticLoop` gives its own if this does not.
        """
        if addr is not None:
            raise ConfigError(f"addr must be None, not {addr!r}. Pass the run's length by name: ft_spec=...")
        check_kind("ft_spec", ft_spec, FinetuneSpec)
        state = self.state
        state.check_not_destroyed()
        if state.is_initialized:
            raise UsageError("The engine is already initialized.")
        check_supported(self._kind, state.layout)
        source = describe_model(name := os.fspath(self.config.path), setting="path")
        check_model(f"{self._kind}:{state.layout}", source.folder, self.config.lora_rank)
        self.create_process_group()
        fetch_weights(name, source, "path")
        state.initialize(source.folder, FSDPBackend if self._kind == "fsdp" else _megatron.MegatronBackend, ft_spec)

    @property
    def data_parallel_rank(self) -> int:
        """Which part of the data this worker takes, from 0 to `data_parallel_size - 1`."""
        return self.state.placed().mesh.data_rank

    @property
    def data_parallel_size(self) -> int:
        """The number of parts that the data is divided into."""
        return self.state.placed().mesh.layout.data_parallel_size

    @property
    def is_offloaded(self) -> bool:
        """Whether `offload` has been called, and `onload` has not since."""
        return self.state.local is not None and self.state.local.offload_buffer.offloaded

    def train_batch(self, batch: Batch, loss_fn: LossFn | None = None) -> dict[str, Any]:
        """One optimizer step: `compute_gradients`, then `apply_gradients`."""
        figures = self.compute_gradients(batch, loss_fn)
        self.apply_gradients()
        return figures

    def compute_gradients(self, batch: Batch, loss_fn: LossFn | None = None) -> dict[str, Any]:
        """The first half of a step, which changes nothing.

        Args:
            loss_fn: Replaces cross-entropy. `loss_fn(logprobs, rows)` gets some of the rows: for each, the
                log-probabilities of its tokens 1..n-1, with 0 for those that are no targets, and their columns.
                It returns their summed loss and its weight. The step's loss is sum(losses) / sum(weights).
                It may also return a dict of further sums.

        Returns:
            The "loss", its "weight", the "grad_norm" before clipping and the "lr", the same on every worker.
            "skipped" says that applying will leave the weights alone: the weight is 0, or a figure is not finite.
            If `loss_fn` returns further sums, "metrics" has their totals over all the workers.
        """
        self._check_not_in_loop("train")
        lr = self.state.learning_rate()
        gradients = self.state.onloaded().compute_gradients(batch, loss_fn)
        figures = {"loss": gradients.loss, "weight": gradients.weight, "grad_norm": gradients.norm}
        metrics = {"metrics": gradients.metrics} if gradients.metrics else {}
        return {**figures, "lr": lr, "skipped": not gradients.usable, **metrics}

    def apply_gradients(self) -> None:
        """The second half of a step: clip, step the optimizer, and advance the schedule."""
        self.state.apply_gradients()

    def discard_gradients(self) -> None:
        """Forget the gradients, as if they had not been computed."""
        if self.state.local is not None:
            self.state.local.discard_gradients()

    def forward_batch(self, batch: Batch) -> list[Tensor]:
        """For each row, the log-probabilities of its tokens 1..n-1, without dropout: float32, on the CPU."""
        return self.state.onloaded().log_probabilities(batch)

    def offload(self) -> Transfer:
        """Free the weights, gradients, optimizer state and buffers: from a GPU to pinned memory, from a CPU to disk.

        Raises:
            OffloadError: There is no room in memory or on the disk. The engine is as it was.
        """
        local = self.state.local or self.state.placed()
        return Transfer() if self.is_offloaded else local.offload()

    def onload(self) -> Transfer:
        """Bring back what `offload` has freed.

        Raises:
            OffloadError: There is no room. The engine is still offloaded.
        """
        local = self.state.local or self.state.placed()
        return local.offload_buffer.onload() if self.is_offloaded else Transfer()

    def save(self, path: PathLike) -> None:
        """Write the trained weights and the optimizer's state. Any layout of either engine can load them.

        All workers must see the folder. It appears whole, and replaces an earlier checkpoint there.
        """
        with self.state.link.guarded():
            save_checkpoint(self.state.placed(), self.state.header, expand(os.fspath(path)))

    def load(self, path: PathLike) -> None:
        """Go on from what `save` wrote, or from a checkpoint of an `ElasticLoop` that drove an engine."""
        self._check_not_in_loop("load")
        self.state.load_checkpoint(last_whole(expand(os.fspath(path))))

    def export(self, path: PathLike, *, stop_ids: Sequence[int] = ()) -> None:
        """Have rank 0 write the model for `from_pretrained`, with the source's side files, such as its tokenizer.

        Trained tensors are in float32, and the others as the source has them.
        LoRA adapters are merged, and also saved in `adapter/`. Generation will also stop at `stop_ids`.
        An earlier export in the folder is replaced, and your other files stay. Another model there is refused.
        """
        state, rank, folder = self.state, self.state.link.rank, expand(os.fspath(path))
        target = ExportFolder(folder, state.pretrained.folder)
        state.write_on_rank_0(folder, target.begin)
        try:
            state.export(target.partial, stop_ids, shown=folder)
            state.write_on_rank_0(folder, target.publish, state.header.step)
        finally:
            if rank == 0:
                target.clean()

    def destroy(self) -> None:
        """Free everything, and the process group if this engine made it. It may be called in any state, and twice."""
        self.state.destroy()

    def _check_not_in_loop(self, verb: str) -> None:
        self.state.check_not_destroyed()
        if self.state.owned_by_loop:
            raise UsageError(f"An ElasticLoop owns this engine's state, so nothing else may {verb} it.")


class FSDPEngine(Engine):
    """Any Hugging Face causal language model, with data, tensor and hybrid parallelism, and LoRA."""

    _kind = "fsdp"


class MegatronEngine(Engine):
    """Llama, Qwen2 and Qwen3, with data, tensor and pipeline parallelism and the distributed optimizer."""

    _kind = "megatron"


def engine_class(allocation: str) -> type[Engine]:
    return FSDPEngine if ModelAllocation.from_str(allocation).backend == "fsdp" else MegatronEngine


def check_model(allocation: str, folder: Path, lora_rank: int) -> None:
    """Refuse a model that the engine cannot train in that layout. Only the model's config is read."""
    parsed = ModelAllocation.from_str(allocation)
    if parsed.backend == "fsdp":
        check_fsdp_model(read_config(folder), parsed.parallel)
    else:
        _megatron.check_megatron_model(read_config(folder), parsed.parallel, lora_rank)


def _choose_device(config: TrainEngineConfig) -> torch.device:
    offered = trainer.device.type if (trainer := current_trainer()) else current_platform.device_type
    if config.device == "cuda" and offered != "cuda":
        raise ConfigError('device="cuda" was asked for, and this process has no GPU. In a trainer, set use_gpu=True.')
    if config.device == "cpu" or offered == "cpu":
        if config.memory_saver:
            raise ConfigError("memory_saver=True needs a GPU. Leave it off: on a CPU, offload goes to disk.")
        return torch.device("cpu")
    if config.memory_saver:
        memory_saver()
    if current_trainer() is None and os.environ.get("LOCAL_RANK", "").isdecimal():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return current_platform.current_device()
