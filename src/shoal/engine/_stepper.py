"""An engine as `ElasticLoop` drives it. Between two groups of workers, its shards wait in host memory."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from shoal._step import (
    NO_GRADIENTS,
    Assignment,
    Block,
    Contribution,
    DataParallelRanks,
    EngineGroup,
    Evaluation,
    Gradients,
    Group,
    GroupBroken,
    Region,
    current_platform,
    gather,
)
from shoal.engine._engine import Engine
from shoal.engine._state import Header, LossFn, NoRoom, ShardCopies, exchange
from shoal.errors import UsageError


class ShardedStepper:
    """The `Stepper` protocol for an engine, and the moves of its state from one group of workers to the next.

    Where a method takes or returns a `position`, that is the loop's own state, which travels with the shards.

    Attributes:
        unit: The number of workers must be a multiple of this.
        shards: How many shards the whole state is divided into.
    """

    def __init__(self, engine: Engine, loss_fn: LossFn | None, total_steps: int) -> None:
        self._engine, self._state, self._loss_fn = engine, engine.state, loss_fn
        if not self._state.is_initialized:
            engine.initialize()
        if self._state.ft_spec is None:
            self._state.total_steps = total_steps
        self._begin_schedule()
        self._state.learning_rate()  # which refuses an engine that cannot train
        self.device, self.unit, self.shards = engine.device, self._state.layout.model_parallel_size, 0
        self._in_host_memory: dict[int, list[Block]] = {}
        self._copies_refused = False  # The present group has no room for them.

    def place(self, group: Group) -> DataParallelRanks:
        mesh = self._state.placed().mesh
        return DataParallelRanks(mesh.data_rank, mesh.layout.data_parallel_size, mesh.link.size)

    def likely_share(self, assignment: Assignment, group: Group) -> list[int]:
        return assignment.even_share()

    def compute_gradients(self, assignment: Assignment, group: Group) -> tuple[Gradients, Contribution]:
        """A step that is not finite is computed once more, with each data-parallel rank on the next one's part.

        Every worker has a hand in each gradient, so only the losses can tell who is at fault.
        """
        gradients, place = self._state.onloaded().compute_gradients(assignment, self._loss_fn), assignment.place
        if gradients.usable or not gradients.weight or place.data_size == 1:
            return gradients, Contribution()
        started = time.perf_counter()
        self.discard_gradients()
        suspects = self._ranks_without_finite_loss()
        shifted = dataclasses.replace(
            assignment, place=place._replace(data_rank=(place.data_rank + 1) % place.data_size)
        )
        gradients = self._state.onloaded().compute_gradients(shifted, self._loss_fn)
        stayed = self._ranks_without_finite_loss() == suspects and len(suspects) < place.data_size
        is_faulty = place.data_rank in suspects and (gradients.usable or stayed)
        nan_s = time.perf_counter() - started if is_faulty else None
        return gradients, Contribution(nan_s=nan_s)

    def _ranks_without_finite_loss(self) -> set[int]:
        local = self._state.placed()
        answers = gather(local.mesh.link, (local.mesh.data_rank, local.own_loss_is_finite), tuple[int, bool])
        return {data_rank for data_rank, is_finite in answers if not is_finite}

    def apply_gradients(self) -> None:
        # What can break is Megatron's gathering of weights, after the shards have been stepped.
        with contextlib.suppress(GroupBroken):
            self._state.apply_gradients()

    def skip_gradients(self) -> None:
        self._state.onloaded().pending = NO_GRADIENTS
        self.apply_gradients()

    def discard_gradients(self) -> None:
        self._engine.discard_gradients()

    def evaluate(self, assignment: Assignment, group: Group) -> Evaluation:
        return self._state.onloaded().evaluate(assignment, self._loss_fn)

    @contextlib.contextmanager
    def offloaded(self) -> Iterator[None]:
        self._engine.offload()
        try:
            yield
        finally:
            self._engine.onload()

    # The rest is used only in a trainer.

    def take_over(self) -> None:
        """From now until `hand_back`, only the loop may train the engine or place it on workers."""
        if self._state.is_trained:
            raise UsageError(
                "This engine has been trained before its ElasticLoop, which a newcomer could not repeat. "
                "Train it in a run of its own, and `load` that here."
            )
        self._state.drop_shards()
        self._state.owned_by_loop = self._state.is_trained = True

    def hand_back(self) -> None:
        self._state.owned_by_loop = False

    @property
    def is_first_replica(self) -> bool:
        return self._state.local is not None and self._state.local.mesh.replica == 0

    def held(self) -> dict[int, list[Block]]:
        """The shards that this worker holds, by their numbers."""
        local = self._state.local
        return self._in_host_memory if local is None else {local.mesh.state_shard: local.blocks(trained=True)}

    def copies(self) -> dict[int, list[Block]]:
        """Other workers' shards, as of the last committed step. After `release` they count as held."""
        return {} if self._state.copies is None else self._state.copies.blocks()

    def prepare_copies(self, node: int) -> str | None:
        """Before a commit: give the copies what they need for this step. Returns why, if they have to be given up.

        A group that began from files makes its copies only now. Until its first commit it has nothing to lose, and by
        now it is known how much memory a step takes.
        """
        try:
            self._make_copies(node)
            if self._state.copies is not None:
                self._state.copies.send_gradients()
        except NoRoom as error:
            why = str(error)
        else:
            return None
        self.drop_copies()
        self._copies_refused = True
        return why

    def drop_copies(self) -> None:
        self._state.copies = None
        current_platform.empty_cache("cpu")

    def version(self) -> object:
        """A value that changes when the engine is stepped, loaded or destroyed."""
        return id(self._state.local), self._state.header.step, self._state.header.updates

    def header(self, position: dict[str, Any]) -> Header:
        return msgspec.structs.replace(self._state.header, loop=position)

    def release(self, *, keep: bool) -> None:
        """Leave the group and free the device. With `keep`, this worker's shards and copies stay in host memory."""
        held, self._copies_refused = self.held() | self.copies() if keep else {}, False
        self._in_host_memory = {
            shard: [Block(region, tensor.cpu()) for region, tensor in blocks] for shard, blocks in held.items()
        }
        self._state.drop_shards()

    def hand_over(self, link: EngineGroup, shards: Sequence[int], position: dict[str, Any]) -> dict[str, Any]:
        """Copy these shards into host memory, from the workers that have them and are about to leave."""
        mine = {shard: [block.region for block in blocks] for shard, blocks in self._in_host_memory.items()}
        tables = gather(link, (self.shards, mine), tuple[int, dict[int, list[Region]]])
        regions = {shard: regions for _, held in tables for shard, regions in held.items()}
        taken = {shard: [Block.empty(region) for region in regions[shard]] for shard in shards}
        position = self._share_header(link, position)
        exchange(link, self._in_host_memory, (block for blocks in taken.values() for block in blocks))
        self._in_host_memory |= taken
        self.shards = next(count for count, held in tables if held)
        return position

    def reshard(
        self, link: EngineGroup, position: dict[str, Any], node: int, agree: Callable[[], None]
    ) -> dict[str, Any]:
        """Place the state on a new group, from the shards that its workers have in host memory.

        Those are kept until `agree` returns, in case the group breaks first. It must return on every worker or on none.
        """
        position, held = self._share_header(link, position), self._in_host_memory
        with self._replacing_old_shards():
            self._state.place(link, lambda new: exchange(link, held, new.blocks(trained=True, duplicates=True)))
            with contextlib.suppress(NoRoom):  # The first step tries again, once the old shards have gone.
                self._make_copies(node)
            agree()
        return position

    def restore(self, link: EngineGroup, folder: Path | None) -> None:
        """Place the state on a new group, from a checkpoint or as the run began."""
        with self._replacing_old_shards():
            self._state.place_from(link, folder or self._state.start_from)
            gather(link, None, None)
        if folder is None:
            self._begin_schedule()

    def _begin_schedule(self) -> None:
        """A schedule that takes its length from the loop begins with it, whatever checkpoint the engine has loaded."""
        if self._state.ft_spec is None:
            self._state.set_schedule_step(0)

    def _share_header(self, link: EngineGroup, position: dict[str, Any]) -> dict[str, Any]:
        """Every worker takes the counts, the rules and the position of the first one that holds a shard."""
        headers = gather(link, self.header(position) if self._in_host_memory else None, Header | None)
        header = next(filter(None, headers))
        self._state.header.step, self._state.header.updates = header.step, header.updates
        self._state.adopt_rules(header.scope.rules)
        assert header.loop is not None
        return header.loop

    def _make_copies(self, node: int) -> None:
        state, config = self._state, self._engine.config
        if config.shard_copies and state.copies is None and not self._copies_refused:
            assert config.optimizer is not None
            state.copies = ShardCopies(state.placed(), config.optimizer, state.header.updates, node)

    @contextlib.contextmanager
    def _replacing_old_shards(self) -> Iterator[None]:
        """The block builds new shards. If it raises they are dropped, and otherwise the old ones are."""
        try:
            yield
        except BaseException:
            self._state.drop_shards()
            raise
        self._in_host_memory, self.shards = {}, self._state.placed().mesh.state_shards
