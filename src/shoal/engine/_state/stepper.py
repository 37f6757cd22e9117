"""An engine as `ElasticLoop` drives it. Its state outlives any one group of workers, as pieces in host memory."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch

from shoal._step import NOTHING, Assignment, Block, Gradients, Group, GroupBroken, Link, Place, Region, gather
from shoal.engine._engine import Engine
from shoal.engine._state.block_exchange import exchange
from shoal.engine._state.checkpoint import Header
from shoal.engine._state.passes import LossFn, MicroBatch, training_pass
from shoal.errors import UsageError


class ShardedStepper:
    def __init__(self, engine: Engine, loss_fn: LossFn | None, total_steps: int) -> None:
        self._engine, self._loss_fn = engine, loss_fn
        if engine._pretrained is None:
            engine.initialize()
        if engine._spec is None:
            engine._total_steps = total_steps
        self._begin_schedule()
        engine._rate()  # which refuses an engine that cannot train
        self.unit = engine._layout.model_parallel_size
        """The number of workers must be a multiple of this."""
        self.shards = 0
        """How many pieces the state that this worker holds a part of is in."""
        self._loose: dict[int, list[Block]] = {}

    @property
    def device(self) -> torch.device:
        return self._engine.device

    def place(self, group: Group) -> Place:
        mesh = self._engine._placed().mesh
        return Place(mesh.data_rank, mesh.layout.data_parallel_size, mesh.link.size)

    def compute_gradients(self, assignment: Assignment, group: Group) -> Gradients:
        return self._engine._compute(_micro_batches(assignment), self._loss_fn)

    def apply_gradients(self) -> None:
        # What can break is Megatron's gathering of weights, after the shards have been stepped.
        with contextlib.suppress(GroupBroken):
            self._engine.apply_gradients()

    def skip_gradients(self) -> None:
        self._engine._onloaded().pending = NOTHING
        self.apply_gradients()

    def discard_gradients(self) -> None:
        self._engine.discard_gradients()

    def evaluate(self, assignment: Assignment, group: Group) -> float:
        model = self._engine._onloaded()
        with model.mesh.link.guarded():
            return model.evaluate(self._engine._plan(_micro_batches(assignment), training_pass(self._loss_fn)))

    @contextlib.contextmanager
    def offloaded(self) -> Iterator[None]:
        self._engine.offload()
        try:
            yield
        finally:
            self._engine.onload()

    # In a trainer.

    def take_over(self) -> None:
        engine = self._engine
        if engine._trained:
            raise UsageError(
                "This engine has been trained before its ElasticLoop, which a newcomer could not repeat. "
                "Train it in a run of its own, and `load` that here."
            )
        engine._drop_model()
        engine._driven = engine._trained = True

    def hand_back(self) -> None:
        self._engine._driven = False

    @property
    def is_first_replica(self) -> bool:
        return self._engine._model is not None and self._engine._model.mesh.replica == 0

    def held(self) -> dict[int, list[Block]]:
        model = self._engine._model
        return self._loose if model is None else {model.mesh.state_shard: model.blocks(trained=True)}

    def version(self) -> object:
        """It differs once the engine has been stepped, loaded or destroyed."""
        progress = self._engine._progress
        return id(self._engine._model), progress.step, progress.updates

    def header(self, loop: dict[str, Any]) -> Header:
        return msgspec.structs.replace(self._engine._progress, loop=loop)

    def release(self, *, keep: bool) -> None:
        """Let go of the group, and of the device. Without `keep`, of the state too."""
        held = self.held() if keep else {}
        self._loose = {
            shard: [Block(region, tensor.cpu()) for region, tensor in blocks] for shard, blocks in held.items()
        }
        self._engine._drop_model()

    def hand_over(self, link: Link, shards: Sequence[int], loop: dict[str, Any]) -> dict[str, Any]:
        """Take these pieces from whoever has them. Returns the loop's position that they belong to."""
        table = self.shards, {shard: [block.region for block in blocks] for shard, blocks in self._loose.items()}
        tables = gather(link, table, tuple[int, dict[int, list[Region]]])
        regions = {shard: regions for _, held in tables for shard, regions in held.items()}
        taken = {shard: [Block.empty(region) for region in regions[shard]] for shard in shards}
        loop = self._agree(link, loop)
        exchange(link, self._loose, (block for blocks in taken.values() for block in blocks))
        self._loose |= taken
        self.shards = next(count for count, held in tables if held)
        return loop

    def reshard(self, link: Link, loop: dict[str, Any]) -> dict[str, Any]:
        """Build the model on a new group, from the pieces that its workers hold."""
        loop = self._agree(link, loop)
        self._engine._place(link, lambda new: exchange(link, self._loose, new.blocks(trained=True, duplicates=True)))
        self._settle(link)
        return loop

    def restore(self, link: Link, folder: Path | None) -> None:
        """Build it from a checkpoint, or as the run began."""
        self._engine._place_from(link, folder or self._engine._start_from)
        self._settle(link)
        if folder is None:
            self._begin_schedule()

    def _begin_schedule(self) -> None:
        """One that is as long as the loop begins with the loop, whatever checkpoint the engine has loaded."""
        if self._engine._spec is None:
            self._engine._progress.step = 0

    def _agree(self, link: Link, loop: dict[str, Any]) -> dict[str, Any]:
        headers = gather(link, self.header(loop) if self._loose else None, Header | None)
        header, progress = next(filter(None, headers)), self._engine._progress
        progress.step, progress.updates = header.step, header.updates
        self._engine._adopt(header.scope.rules)
        assert header.loop is not None
        return header.loop

    def _settle(self, link: Link) -> None:
        """The old pieces are kept until every worker has its new one."""
        model = self._engine._placed()
        try:
            gather(link, None, None)
        except BaseException:
            self._engine._drop_model()
            raise
        self._loose, self.shards = {}, model.mesh.state_shards


def _micro_batches(assignment: Assignment) -> list[MicroBatch]:
    return [MicroBatch(partial(assignment.load, index), partial(assignment.begin, index)) for index in assignment.mine]
