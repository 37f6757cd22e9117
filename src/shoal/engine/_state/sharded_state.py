"""A sharded model with its optimizer and schedule, which lasts while groups of workers come and go."""

import contextlib
import functools
import gc
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from shoal._base import has_bfloat16
from shoal._lm import Scope, balancing_coefficient, explain_write_errors
from shoal._step import (
    WEIGHTS,
    Block,
    EngineGroup,
    Region,
    StandaloneEngineGroup,
    by_name,
    current_platform,
    current_trainer,
    failing_together,
    gather,
    learning_rate,
)
from shoal.engine._allocation import ModelAllocation, resized
from shoal.engine._config import FinetuneSpec, TrainEngineConfig
from shoal.engine._state.block_exchange import exchange
from shoal.engine._state.checkpoints import Header, load_checkpoint, read_header
from shoal.engine._state.local_shards import Backend, LocalShards
from shoal.engine._state.mesh import Mesh
from shoal.engine._state.pretrained import Pretrained
from shoal.engine._state.shard_copies import ShardCopies
from shoal.errors import ConfigError, UsageError

_log = logging.getLogger("shoal")


class ShardedState:
    """To place the state is to build each worker's shards for one group of workers. Every worker makes each call.

    Attributes:
        local: This worker's shards, while the state is placed.
        copies: Those of other workers' shards, if a loop has made them. Whatever changes the shards must change
            these alike, or drop them.
        header: What a checkpoint stores besides tensors, such as the schedule's step. Its `scope`, which says what
            is trained, may be set before `initialize`.
        own_link: The group of workers, outside a trainer.
        ft_spec: The run's length, if the user gave one. `total_steps` is that, or else the length of the loop.
        start_from: The checkpoint that was loaded last.
        is_trained: Whether the state differs from what `start_from`, or else the model's own files, hold.
        owned_by_loop: Whether an `ElasticLoop` decides where it is placed.
    """

    def __init__(self, config: TrainEngineConfig, device: torch.device) -> None:
        self._config, self._device = config, device
        self._pretrained: Pretrained | None = None
        self.layout = ModelAllocation.from_str(config.backend).parallel
        self.local: LocalShards | None = None
        self.copies: ShardCopies | None = None
        self.header = Header(
            lora_alpha=float(config.lora_alpha or 2 * config.lora_rank) or None,
            scope=Scope(
                tokens=tuple(sorted({int(token) for token in config.lora_tokens})),
                targets=tuple(config.lora_targets),
                modules=tuple(config.lora_modules),
            ),
            experiment_name=str(config.experiment_name),
            trial_name=str(config.trial_name),
        )
        self.own_link: StandaloneEngineGroup | None = None
        self.ft_spec: FinetuneSpec | None = None
        self.total_steps: int | None = None
        self.start_from: Path | None = None
        self.is_trained = self.owned_by_loop = self._is_destroyed = False

    def initialize(self, folder: Path, backend: Callable[..., Backend], ft_spec: FinetuneSpec | None) -> None:
        auto = "bfloat16" if self._device.type == "cuda" and has_bfloat16(self._device) else "float32"
        dtype = getattr(torch, auto if self._config.dtype == "auto" else self._config.dtype)
        self._pretrained, self._make_backend = Pretrained(folder, self._config, dtype, self.header.scope), backend
        if ft_spec is not None:
            self.ft_spec, self.total_steps = ft_spec, ft_spec.total_train_steps
        if current_trainer() is None:
            self.placed()

    def destroy(self) -> None:
        self._is_destroyed, self._pretrained = True, None
        self.drop_shards()
        if self.own_link is not None:
            link, self.own_link = self.own_link, None
            link.leave()

    def check_not_destroyed(self) -> None:
        if self._is_destroyed:
            raise UsageError("The engine has been destroyed. Build a new one.")

    @property
    def is_initialized(self) -> bool:
        return self._pretrained is not None

    @property
    def pretrained(self) -> Pretrained:
        self.check_not_destroyed()
        if self._pretrained is None:
            raise UsageError("The engine has no model yet. Call initialize first.")
        return self._pretrained

    @property
    def link(self) -> EngineGroup:
        return self.placed().mesh.link

    # The optimizer's step and its schedule.

    def apply_gradients(self) -> None:
        local = self.onloaded()
        if local.pending is None:
            raise UsageError("There are no gradients to apply. Call compute_gradients first.")
        lr, usable = self.learning_rate(), local.pending.usable
        if self.header.step == self.total_steps and not lr:
            _log.warning("The schedule's %d steps are over, so the learning rate is 0 from now on.", self.total_steps)
        self.is_trained = True
        self.header.step += 1
        self.header.updates += usable
        if not self.owned_by_loop:  # Only a loop sends the gradients to the copies.
            self.copies = None
        elif usable and self.copies is not None:
            self.copies.update(lr)
        with local.mesh.link.guarded():
            if usable:
                local.apply_gradients(lr)
            else:
                local.discard_gradients()

    def learning_rate(self) -> float:
        if (settings := self._config.optimizer) is None:
            raise UsageError("This engine cannot train, since its config has optimizer=None. Give an OptimizerConfig.")
        if settings.schedule != "constant" and self.total_steps is None:
            raise ConfigError(f"A {settings.schedule} schedule needs the run's length. Give initialize an ft_spec.")
        return learning_rate(settings, self.header.step, self.total_steps or 0)

    def set_schedule_step(self, step: int) -> None:
        self.header.step = step

    # The weights as whole tensors, under the names of the Hugging Face model.

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the trained weights, which with LoRA are the adapters."""
        return {name: self.pretrained.shapes[name] for name in sorted(self.pretrained.trained)}

    def weights(self, names: Sequence[str], *, everywhere: bool = False) -> dict[str, Tensor]:
        """Gather these weights on the CPU of rank 0, or of every worker. A worker that gets none has an empty dict."""
        local, pretrained, link = self.placed(), self.pretrained, self.link
        regions = {name: Region.all_of(f"{WEIGHTS}.{name}", pretrained.shapes[name]) for name in names}
        chosen = {region.name for region in regions.values()}
        held = [block for block in local.blocks() if block.region.name in chosen]
        receiving = names if everywhere or link.rank == 0 else ()
        wanted = {name: Block.empty(regions[name], pretrained.dtypes[name]) for name in receiving}
        with link.guarded():
            exchange(link, {local.mesh.state_shard: held}, wanted.values())
        return {name: block.tensor for name, block in wanted.items()}

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Replace trained weights with these, which every worker gives. The optimizer's state stays."""
        local = self.placed()
        copied = () if self.copies is None else self.copies.blocks().values()
        blocks = by_name(itertools.chain(local.blocks(trained=True, duplicates=True), *copied))
        for name, values in weights:
            for block in blocks.get(f"{WEIGHTS}.{name}", ()):
                block.fill_from(values)
        with local.mesh.link.guarded():
            local.backend.loaded()

    @contextlib.contextmanager
    def at_start(self) -> Iterator[None]:
        """In this block the weights are those that the model began with. The trained ones wait in host memory."""
        local = self.onloaded()
        blocks = [one for one in local.blocks(trained=True, duplicates=True) if one.region.name.startswith(WEIGHTS)]
        trained = [block.tensor.to("cpu", copy=True) for block in blocks]
        try:
            self.pretrained.stream(blocks)
            self.load(())
            yield
        finally:
            for block, values in zip(blocks, trained, strict=True):
                block.tensor.copy_(values)
        self.load(())  # After an error, the shards are placed anew.

    def export(self, folder: Path, stop_ids: Sequence[int], *, shown: Path | None = None) -> None:
        """Have rank 0 write the weights and configs in a new folder, which errors call `shown`."""
        write = functools.partial(self.write_on_rank_0, shown or folder)
        self.pretrained.export(folder, stop_ids, self.weights, write=write)

    def write_on_rank_0(self, folder: Path, action: Callable[..., None], *arguments: object) -> None:
        """Have rank 0 write a part of the export in `folder`, while the others wait."""
        link = self.link
        with link.guarded(), failing_together(link), explain_write_errors(folder):
            if link.rank == 0:
                action(*arguments)

    # Placing the state on a group of workers.

    def placed(self) -> LocalShards:
        """This worker's shards. Unless a loop owns the state, they are built anew when the workers have changed."""
        _ = self.pretrained  # which refuses an engine that has no model
        if self.owned_by_loop:
            if self.local is None:
                raise UsageError("An ElasticLoop places this engine as it starts. Use it in or after the loop.")
            return self.local
        link = self.own_link if (trainer := current_trainer()) is None else trainer.group()
        assert link is not None
        if self.local is not None and self.local.mesh.link is link:
            return self.local
        if self.is_trained:
            raise UsageError(
                "The workers have changed, and this engine's trained state went with them. "
                "Only the engine that the ElasticLoop drives is handed over."
            )
        self.drop_shards()
        return self.place_from(link, self.start_from)

    def onloaded(self) -> LocalShards:
        if (local := self.placed()).offload_buffer.offloaded:
            raise UsageError("The engine is offloaded. Call onload() first.")
        return local

    def place(self, link: EngineGroup, fill: Callable[[LocalShards], object]) -> LocalShards:
        """Build the shards. `fill` writes their trained weights and the optimizer's state."""
        pretrained = self.pretrained
        with link.guarded():
            if len(dtypes := set(gather(link, str(pretrained.dtype), str))) > 1:
                raise ConfigError(
                    f"The workers chose {' and '.join(sorted(dtypes))}, and must compute in one dtype. "
                    'If only some of their GPUs have bfloat16, set dtype="float32".'
                )
            mesh = Mesh(link, resized(self.layout, link.size), self._device)
            local = LocalShards(
                self._make_backend(pretrained, mesh, self._config), mesh, self._config, pretrained.config
            )
            try:
                pretrained.stream(local.blocks(trained=False, duplicates=True))
                fill(local)
                local.loaded(self.header.updates)
            except BaseException:
                local.close()
                raise
        self.local = local
        return local

    def place_from(self, link: EngineGroup, checkpoint: Path | None) -> LocalShards:
        """Build the shards from a checkpoint, or else from the model's own files."""
        if checkpoint is None:
            return self.place(link, self._fill_from_files)
        self.adopt_rules(_stored_rules(link, checkpoint))
        return self.place(link, lambda local: load_checkpoint(local, self.shapes(), self.header, checkpoint))

    def load_checkpoint(self, checkpoint: Path) -> None:
        """In a trainer, a state that is not placed yet only notes where it is to start from."""
        if self.local is None and current_trainer() is not None:
            read_header(checkpoint)
        else:
            local, before, self.copies = self.onloaded(), self.pretrained, None
            try:
                if self.adopt_rules(_stored_rules(local.mesh.link, checkpoint)):
                    self.place_from(local.mesh.link, checkpoint)
                    local.close()
                else:
                    with local.mesh.link.guarded():
                        load_checkpoint(local, self.shapes(), self.header, checkpoint)
                        local.loaded(self.header.updates)
            except BaseException:
                self._pretrained, self.header.scope = before, before.scope
                raise
        self.start_from, self.is_trained = checkpoint, False

    def adopt_rules(self, rules: int) -> bool:
        """Switch to the `Scope.rules` of stored state. Returns whether the shards must be built anew for that."""
        old = self.pretrained
        if rules == old.scope.rules:
            return False
        self.header.scope = msgspec.structs.replace(old.scope, rules=rules)
        new = self._pretrained = Pretrained(old.folder, self._config, old.dtype, self.header.scope)
        was, now = ((one.shapes, one.trained, balancing_coefficient(one.config)) for one in (old, new))
        return was != now

    def drop_shards(self) -> None:
        if self.local is not None:
            self.local.close()
            self.local = self.copies = None
            gc.collect()  # both backends are full of reference cycles
            current_platform.empty_cache(self._device)

    def _fill_from_files(self, local: LocalShards) -> None:
        self.pretrained.stream(local.blocks(trained=True, duplicates=True))
        self.header.step = self.header.updates = 0


def _stored_rules(link: EngineGroup, checkpoint: Path) -> int:
    with link.guarded(), failing_together(link, int) as rules:
        rules.append(read_header(checkpoint).scope.rules)
    return int(rules[0])
