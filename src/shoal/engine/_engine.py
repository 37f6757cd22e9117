"""What an engine offers. FSDP and Megatron differ only in the backend that they build."""

import gc
import logging
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from shoal._base import check_kind, expand, has_bfloat16, last_whole
from shoal._lm import Scope, balancing_coefficient, describe_model, fetch_weights, read_config
from shoal._step import (
    GRADIENTS,
    WEIGHTS,
    Block,
    DefaultLink,
    Gradients,
    Link,
    Region,
    Transfer,
    current_platform,
    current_trainer,
    gather,
    launched_size,
    learning_rate,
    memory_saver,
    together,
)
from shoal.engine._allocation import ModelAllocation, ParallelStrategy, check_supported, resized
from shoal.engine._config import FinetuneSpec, TrainEngineConfig
from shoal.engine._state import (
    Backend,
    Batch,
    Header,
    LossFn,
    MakePass,
    Mesh,
    MicroBatch,
    Pass,
    Pretrained,
    ScoringPass,
    ShardedModel,
    exchange,
    export_sharded,
    load_state,
    plan_passes,
    read_header,
    save_state,
    training_pass,
    write_weights,
)
from shoal.errors import ConfigError, UsageError

PathLike = str | os.PathLike[str]
_log = logging.getLogger("shoal")
_MICRO_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}


class Engine:
    """A causal language model and its optimizer, sharded over workers. Build an `FSDPEngine` or a `MegatronEngine`.

    Every worker makes the same calls in the same order, but for `offload`, `onload` and `destroy`, which are its own
    affair. A batch is a dict of columns with an entry for each row: "input_ids", "loss_mask" (1 where the token is a
    target; by default all but the first are), and any that a `loss_fn` reads. Each data-parallel rank gives its own
    rows, any number of them. Workers of one data-parallel rank give the same rows.
    """

    _kind: ClassVar[str]

    def __init__(self, config: TrainEngineConfig) -> None:
        if not isinstance(config, TrainEngineConfig):
            raise ConfigError(f"{type(self).__name__} takes TrainEngineConfig(path=...), not {config!r}.")
        self.config, self.device = config, _choose_device(config)
        self._layout = ModelAllocation.from_str(config.backend).parallel
        self._own_link: DefaultLink | None = None
        self._pretrained: Pretrained | None = None
        self._model: ShardedModel | None = None
        self._progress = Header(
            lora_alpha=float(config.lora_alpha or 2 * config.lora_rank) or None,
            scope=Scope(tokens=tuple(sorted({int(token) for token in config.lora_tokens}))),
            experiment_name=str(config.experiment_name),
            trial_name=str(config.trial_name),
        )
        self._spec: FinetuneSpec | None = None
        self._total_steps: int | None = None
        self._start_from: Path | None = None
        self._trained = False
        """Whether its state is no longer what the model's files, or `_start_from`, hold."""
        self._driven = self._destroyed = False

    def create_process_group(self, parallel: ParallelStrategy | None = None) -> None:
        """Meet the other workers, by RANK, WORLD_SIZE and MASTER_*, unless torch's default group exists.

        In a trainer the group is the trainer's, and the data-parallel size follows its number of workers.

        Args:
            parallel: The layout, in place of the config's.
        """
        check_kind("parallel", parallel, ParallelStrategy)
        self._check_usable()
        if self._pretrained is not None and parallel not in (None, self._layout):
            raise UsageError("The layout is fixed once the engine is initialized. Save, and load into a new engine.")
        layout = parallel or self._layout
        check_supported(self._kind, layout)
        if current_trainer() is None and self._own_link is None:
            if (size := launched_size()) != layout.world_size:
                raise ConfigError(
                    f"The layout {layout} takes {layout.world_size} processes, and WORLD_SIZE is {size}. Start that "
                    f"many with torchrun or a Shoal trainer, or use {self._kind}:{_nearest_layout(layout, size)}."
                )
            self._own_link = DefaultLink.join(self.device)
        self._layout = layout

    def initialize(self, addr: None = None, ft_spec: FinetuneSpec | None = None) -> None:
        """Check the model against the layout, and load it. In a trainer, the weights load at their first use.

        Args:
            addr: Must be None: the engine runs in this process.
            ft_spec: The run's length, for a schedule that decays. An `ElasticLoop` gives its own if this does not.
        """
        if addr is not None:
            raise ConfigError(f"addr must be None, not {addr!r}. Pass the run's length by name: ft_spec=...")
        check_kind("ft_spec", ft_spec, FinetuneSpec)
        self._check_usable()
        if self._pretrained is not None:
            raise UsageError("The engine is already initialized.")
        check_supported(self._kind, self._layout)
        source = describe_model(name := os.fspath(self.config.path), setting="path")
        self._check_model(read_config(source.folder), self._layout, self.config)
        self.create_process_group()
        fetch_weights(name, source, "path")
        auto = "bfloat16" if self.device.type == "cuda" and has_bfloat16(self.device) else "float32"
        dtype = getattr(torch, auto if self.config.dtype == "auto" else self.config.dtype)
        self._pretrained = Pretrained(source.folder, self.config, dtype, self._progress.scope)
        if ft_spec is not None:
            self._spec, self._total_steps = ft_spec, ft_spec.total_train_steps
        if current_trainer() is None:
            self._placed()

    @property
    def data_parallel_rank(self) -> int:
        return self._placed().mesh.data_rank

    @property
    def data_parallel_size(self) -> int:
        return self._placed().mesh.layout.data_parallel_size

    @property
    def is_offloaded(self) -> bool:
        return self._model is not None and self._model.offload_buffer.offloaded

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

        Returns:
            The "loss", its "weight", the "grad_norm" before clipping and the "lr", the same on every worker.
            "skipped" says that applying will leave the weights alone: the weight is 0, or a figure is not finite.
        """
        self._check_not_driven("train")
        lr, gradients = self._rate(), self._compute([MicroBatch(lambda: batch)], loss_fn)
        figures = {"loss": gradients.loss, "weight": gradients.weight, "grad_norm": gradients.norm}
        return {**figures, "lr": lr, "skipped": not gradients.usable}

    def apply_gradients(self) -> None:
        """The second half: clip, step the optimizer, and advance the schedule."""
        model = self._onloaded()
        if model.pending is None:
            raise UsageError("There are no gradients to apply. Call compute_gradients first.")
        lr, usable = self._rate(), model.pending.usable
        if self._progress.step == self._total_steps and not lr:
            _log.warning("The schedule's %d steps are over, so the learning rate is 0 from now on.", self._total_steps)
        self._trained = True
        self._progress.step += 1
        self._progress.updates += usable
        with model.mesh.link.guarded():
            if usable:
                model.apply_gradients(lr)
            else:
                model.discard_gradients()

    def discard_gradients(self) -> None:
        """Forget the gradients, as if they had not been computed."""
        if self._model is not None:
            self._model.discard_gradients()

    def forward_batch(self, batch: Batch) -> list[Tensor]:
        """For each row, the log-probabilities of its tokens 1..n-1, without dropout: float32, on the CPU."""
        model = self._onloaded()
        with model.mesh.link.guarded(), torch.no_grad():
            planned = self._plan([MicroBatch(lambda: batch, masked=False)], ScoringPass)
            model.backend.run(planned, train=False)
            rows: dict[int, Tensor] = {}
            for one in planned:
                if isinstance(one, ScoringPass):
                    scores = torch.empty(len(one.pack.labels), device=self.device) if one.scores is None else one.scores
                    rows.update(
                        zip(one.places, model.from_last_stage(scores).cpu().split(one.pack.counts), strict=True)
                    )
        return [rows[place] for place in range(len(rows))]

    def offload(self) -> Transfer:
        """Free the weights, gradients, optimizer state and buffers: from a GPU to pinned memory, from a CPU to disk.

        Raises:
            OffloadError: There is no room below. The engine is as it was.
        """
        model = self._model or self._placed()
        return Transfer() if model.offload_buffer.offloaded else _timed(model.offload)

    def onload(self) -> Transfer:
        """Bring them back.

        Raises:
            OffloadError: There is no room. The engine is still offloaded.
        """
        model = self._model or self._placed()
        return _timed(model.offload_buffer.onload) if model.offload_buffer.offloaded else Transfer()

    def save(self, path: PathLike) -> None:
        """Write the trained weights and the optimizer's state. Any layout of either engine can load them.

        All workers must see the folder. It appears whole, and replaces an earlier checkpoint there.
        """
        model = self._placed()
        with model.mesh.link.guarded():
            save_state(model, self._progress, expand(os.fspath(path)))

    def load(self, path: PathLike) -> None:
        """Go on from what `save` wrote, or from a checkpoint of an `ElasticLoop` that drove an engine."""
        self._check_not_driven("load")
        folder = last_whole(expand(os.fspath(path)))
        if self._model is None and current_trainer() is not None:
            read_header(folder)
            self._start_from, self._trained = folder, False
            return
        model = self._onloaded()
        before = self._initialized()
        try:
            if self._adopt(_stored_rules(model.mesh.link, folder)):
                self._place(model.mesh.link, lambda new: self._restore(new, folder))
                model.close()
            else:
                with model.mesh.link.guarded():
                    self._restore(model, folder)
                    model.loaded(self._progress.updates)
        except BaseException:
            self._pretrained, self._progress.scope = before, before.scope
            raise
        self._start_from, self._trained = folder, False

    def export(self, path: PathLike, *, stop_ids: Sequence[int] = ()) -> None:
        """Have rank 0 write the model for `from_pretrained`, with the source's side files, such as its tokenizer.

        Trained tensors are in float32, and the others as the source has them.
        LoRA adapters are merged, and also saved in `adapter/`. Generation will also stop at `stop_ids`.
        An earlier export in the folder is replaced, and your other files stay. Another model there is refused.
        """
        link, folder = self._placed().mesh.link, expand(os.fspath(path))
        with link.guarded():
            export_sharded(link, self._initialized(), self._collect, folder, stop_ids, self._progress.step)

    def destroy(self) -> None:
        """Free everything, and the process group if this engine made it. It may be called in any state, and twice."""
        self._destroyed, self._pretrained = True, None
        self._drop_model()
        if self._own_link is not None:
            link, self._own_link = self._own_link, None
            link.leave()

    # What the two engines provide.

    @classmethod
    def _check_model(cls, model_config: Any, layout: ParallelStrategy, config: TrainEngineConfig) -> None:
        raise NotImplementedError("Build an FSDPEngine or a MegatronEngine.")

    def _backend(self, pretrained: Pretrained, mesh: Mesh) -> Backend:
        raise NotImplementedError

    # The rest is shared with the adapter through which an `ElasticLoop` drives an engine.

    def _placed(self) -> ShardedModel:
        self._check_usable()
        self._initialized()
        if self._driven:
            if self._model is None:
                raise UsageError("An ElasticLoop places this engine as it starts. Use it in or after the loop.")
            return self._model
        link = self._own_link if (trainer := current_trainer()) is None else trainer.group()
        assert link is not None
        if self._model is None or self._model.mesh.link is not link:
            if self._trained:
                raise UsageError(
                    "The workers have changed, and this engine's trained state went with them. "
                    "Only the engine that the ElasticLoop drives is handed over."
                )
            self._drop_model()
            self._place_from(link, self._start_from)
        assert self._model is not None
        return self._model

    def _place(self, link: Link, fill: Callable[[ShardedModel], object]) -> None:
        """Build the model on a group of workers. `fill` writes its trained weights and the optimizer's state."""
        pretrained = self._initialized()
        with link.guarded():
            if len(dtypes := set(gather(link, str(pretrained.dtype), str))) > 1:
                raise ConfigError(
                    f"The workers chose {' and '.join(sorted(dtypes))}, and must compute in one dtype. "
                    'If only some of their GPUs have bfloat16, set dtype="float32".'
                )
            mesh = Mesh(link, resized(self._layout, link.size), self.device)
            model = ShardedModel(self._backend(pretrained, mesh), mesh, self.config)
            try:
                pretrained.stream(model.blocks(trained=False, duplicates=True))
                fill(model)
                model.loaded(self._progress.updates)
            except BaseException:
                model.close()
                raise
        self._model = model

    def _place_from(self, link: Link, folder: Path | None) -> None:
        """From a checkpoint, or else from the model's own files."""
        if folder is None:
            self._place(link, self._fill_from_files)
            return
        self._adopt(_stored_rules(link, folder))
        self._place(link, lambda model: self._restore(model, folder))

    def _adopt(self, rules: int) -> bool:
        """Train the weights that stored state was trained with. Returns whether the model must be built anew."""
        old = self._initialized()
        if rules == old.scope.rules:
            return False
        self._progress.scope = Scope(rules, old.scope.tokens)
        new = self._pretrained = Pretrained(old.folder, self.config, old.dtype, self._progress.scope)
        was, now = ((one.shapes, one.trained, balancing_coefficient(one.config)) for one in (old, new))
        return was != now

    def _fill_from_files(self, model: ShardedModel) -> None:
        blocks = model.blocks(trained=True, duplicates=True)
        self._initialized().stream(block for block in blocks if block.region.name.startswith(WEIGHTS))
        self._progress.step = self._progress.updates = 0

    def _restore(self, model: ShardedModel, folder: Path) -> None:
        pretrained = self._initialized()
        load_state(
            model, {name: pretrained.shapes[name] for name in sorted(pretrained.trained)}, self._progress, folder
        )

    def _drop_model(self) -> None:
        if self._model is not None:
            self._model.close()
            self._model = None
            gc.collect()  # both backends are full of reference cycles
            current_platform.empty_cache(self.device)

    def _plan(self, micro_batches: Sequence[MicroBatch], make: MakePass) -> list[Pass]:
        model = self._onloaded()
        budget = self.config.micro_batch_tokens or _MICRO_BATCH_TOKENS[self.device.type]
        return plan_passes(
            model.mesh, self._initialized().config, micro_batches, budget, model.backend.pack_limit, make
        )

    def _compute(self, micro_batches: Sequence[MicroBatch], loss_fn: LossFn | None) -> Gradients:
        model = self._onloaded()
        if model.pending is not None:
            raise UsageError("Gradients are waiting. Call apply_gradients or discard_gradients first.")
        with model.mesh.link.guarded(), torch.enable_grad():
            return model.compute_gradients(self._plan(micro_batches, training_pass(loss_fn)))

    def _collect(self, names: Sequence[str], kind: str = WEIGHTS, *, everywhere: bool = False) -> dict[str, Tensor]:
        """Whole weights, or gradients of the summed loss. Only rank 0 gets them, unless all are to."""
        model, pretrained = self._placed(), self._initialized()
        regions = {name: Region.all_of(f"{kind}.{name}", pretrained.shapes[name]) for name in names}
        chosen = {region.name for region in regions.values()}
        blocks = model.gradient_blocks() if kind == GRADIENTS else model.blocks()
        receiving = names if everywhere or model.mesh.link.rank == 0 else ()
        wanted = {name: Block.empty(regions[name], pretrained.dtypes[name]) for name in receiving}
        exchange(
            model.mesh.link, {model.mesh.state_shard: [b for b in blocks if b.region.name in chosen]}, wanted.values()
        )
        return {name: block.tensor for name, block in wanted.items()}

    def _export_weights(self, folder: Path, stop_ids: Sequence[int]) -> None:
        link = self._placed().mesh.link
        with link.guarded():
            write_weights(link, self._initialized(), self._collect, folder, stop_ids, shown=folder)

    def _rate(self) -> float:
        if (settings := self.config.optimizer) is None:
            raise UsageError("This engine cannot train, since its config has optimizer=None. Give an OptimizerConfig.")
        if settings.schedule != "constant" and self._total_steps is None:
            raise ConfigError(f"A {settings.schedule} schedule needs the run's length. Give initialize an ft_spec.")
        return learning_rate(settings, self._progress.step, self._total_steps or 0)

    def _initialized(self) -> Pretrained:
        if self._pretrained is None:
            raise UsageError("The engine has no model yet. Call initialize first.")
        return self._pretrained

    def _onloaded(self) -> ShardedModel:
        if (model := self._placed()).offload_buffer.offloaded:
            raise UsageError("The engine is offloaded. Call onload() first.")
        return model

    def _check_usable(self) -> None:
        if self._destroyed:
            raise UsageError("The engine has been destroyed. Build a new one.")

    def _check_not_driven(self, verb: str) -> None:
        self._check_usable()
        if self._driven:
            raise UsageError(f"An ElasticLoop owns this engine's state, so nothing else may {verb} it.")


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


def _stored_rules(link: Link, folder: Path) -> int:
    with link.guarded():
        return together(link, lambda: read_header(folder).scope.rules, int)[0]


def _nearest_layout(layout: ParallelStrategy, workers: int) -> ParallelStrategy:
    return ParallelStrategy(workers) if workers % layout.model_parallel_size else resized(layout, workers)


def _timed(move: Callable[[], int]) -> Transfer:
    started = time.perf_counter()
    return Transfer(move(), time.perf_counter() - started)
