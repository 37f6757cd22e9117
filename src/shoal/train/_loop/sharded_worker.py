"""How a worker gets its shards of an engine's state when it joins a group, and what it saves."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from torch import Tensor

from shoal._base import fault_point
from shoal._step import WEIGHTS, Block, Contribution, Gradients, GroupBroken
from shoal._supervision import Raised
from shoal.train import _messages as m
from shoal.train._loop.checkpoint_files import ShardedSnapshot, Snapshot, read_position
from shoal.train._loop.join_and_commit import GetPosition, SetPosition, TrainerWorker, names_not_finite
from shoal.train._loop.state_transfer import State
from shoal.train._worker import FunctionCall

if TYPE_CHECKING:
    from shoal.engine import ShardedStepper


class ShardedWorker(TrainerWorker):
    """Holds shards of an engine's state. A new group reshards what its workers hold, or else reads a checkpoint."""

    def __init__(
        self, call: FunctionCall, schedule: m.Schedule, stepper: "ShardedStepper", get: GetPosition, set_: SetPosition
    ) -> None:
        super().__init__(call, schedule, get, set_)
        stepper.take_over()
        self._stepper = stepper
        self._start: State = {}  # It is taken at the first join, since the function may change its `state=` until then.
        self._warned_of_memory = False

    @contextlib.contextmanager
    def looping(self) -> Iterator[None]:
        try:
            with super().looping():
                yield
            self._stepper.drop_copies()  # The last step is saved. After an error, the run may yet save from them.
        finally:
            self._stepper.hand_back()

    def commit(self, step: int, gradients: Gradients, contribution: Contribution) -> None:
        if (why := self._stepper.prepare_copies(self._call.placement.node_rank)) and not self._warned_of_memory:
            self._warned_of_memory = True
            self.warn(
                "shard_copies_dropped",
                f"The workers keep no copies of each other's shards, since {why}. If a worker is lost, the run "
                "replays the steps after its last checkpoint. Give it more host memory, or save more often.",
            )
        if self._list_copies():  # With copies, a notice to one worker calls for no urgent save.
            self._controller.send(m.Copies(self._shards.copies))
        super().commit(step, gradients, contribution)

    def conclude(self, error: Raised | None) -> m.Ended:
        self._list_copies()
        return super().conclude(error)

    def _regroup(self) -> None:
        self._list_copies()
        super()._regroup()

    def _list_copies(self) -> bool:
        """Bring up to date what this worker tells the controller of its copies. Returns whether that has changed."""
        before, copies = self._shards, sorted(self._held_and_copied().keys() - self._shards.held)
        self._shards = msgspec.structs.replace(before, copies=copies)
        return copies != before.copies

    def _agree_on_new_shards(self) -> None:
        """A collective that is cut short may end on some workers only. The controller answers all of them or none."""
        self._controller.send(m.Resharded())
        fault_point("resharded")
        if self._controller.expect(m.DropOldShards, unless=lambda: self._controller.aborted) is None:
            raise GroupBroken("the group was aborted")

    def _held_and_copied(self) -> dict[int, list[Block]]:
        return self._stepper.held() | self._stepper.copies()

    def _join(self, plan: m.Plan) -> None:
        stepper, live = self._stepper, plan.layout is not None
        self._start = self._start or self._get_position()
        if not live or plan.receives or plan.layout != self._shards.layout:
            self._steps_held = None
        self.secure_snapshot()
        stepper.release(keep=self._steps_held is not None)
        self._call.move(plan)
        self.group = link = self._call.group()
        self._saved_step = None
        if plan.hand_overs is not None:
            assert plan.layout is not None
            self._hold(stepper.hand_over(link, plan.hand_overs, self._get_position()), plan.layout)
        elif live:
            position = stepper.reshard(link, self._get_position(), plan.placement.node_rank, self._agree_on_new_shards)
            self._hold(position, plan.generation)
        else:
            folder = None if plan.checkpoint is None else self._call.fetch(Path(plan.checkpoint))
            position = self._start if folder is None else read_position(folder)
            self._set_position(position)  # first, since it refuses the checkpoint of another run
            stepper.restore(link, folder)
            self._hold(position, plan.generation)
            self._saved_step = None if folder is None else self._steps_held

    def _hold(self, position: State, layout: int) -> None:
        self._set_position(position)
        self._shards = m.HeldShards(layout, sorted(self._stepper.held()), self._stepper.shards)
        self._list_copies()
        self._steps_held = position["step"] if self._shards.held else None

    def _writes_final_checkpoint(self) -> bool:
        return self._stepper.is_first_replica

    def _weights_version(self) -> object:
        return self._stepper.version()

    def _not_finite(self) -> str | None:
        blocks = (block for blocks in self._held_and_copied().values() for block in blocks)
        weights = ((one.region.name, one.tensor) for one in blocks if one.region.name.startswith(f"{WEIGHTS}."))
        return next((name.removeprefix(f"{WEIGHTS}.") for name in names_not_finite(weights)), None)

    def _compared_tensors(self, *, whole: bool) -> list[Tensor]:
        blocks = (block for blocks in self._stepper.held().values() for block in blocks)
        return [block.tensor for block in blocks if whole or block.region.name.startswith(f"{WEIGHTS}.")]

    def _take_snapshot(self, shards: list[int], *, training_goes_on: bool) -> Snapshot:
        held = self._held_and_copied()
        header = self._stepper.header(self._get_position())
        return ShardedSnapshot(header, {shard: held[shard] for shard in shards}, training_goes_on=training_goes_on)
