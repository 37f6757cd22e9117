"""How a worker gets the loop's state when it joins a group, and what it saves: the whole state, or its shards."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from shoal._step import WEIGHTS, GroupOfOne, ReplicatedStepper
from shoal.train import _messages as m
from shoal.train._loop.checkpoint_files import ReplicatedSnapshot, ShardedSnapshot, Snapshot, read, read_position
from shoal.train._loop.join_and_commit import GetPosition, SetPosition, TrainerWorker
from shoal.train._loop.state_transfer import State, map_tensors, receive_state, send_state
from shoal.train._worker import FunctionCall

if TYPE_CHECKING:
    from shoal.engine import ShardedStepper


class ReplicatedWorker(TrainerWorker):
    """Holds the whole state. In a new group, one worker, the donor, sends it to those that lack it."""

    def __init__(
        self, call: FunctionCall, schedule: m.Schedule, stepper: ReplicatedStepper, get: GetPosition, set_: SetPosition
    ) -> None:
        map_tensors(stepper.state_dict(), lambda tensor: tensor)  # refuse now what could not be saved later
        super().__init__(call, schedule, get, set_)
        self._stepper, self._weights = stepper, stepper.named_parameters()
        self._not_finite_at_start = set(_not_finite(self._trained()))  # such as a table of scores with a mask in it

    def _join(self, plan: m.Plan) -> None:
        self._call.move(plan)
        alone = plan.placement.world_size == 1 and not self._call.job.process_group
        self.group = GroupOfOne() if alone else self._call.group()
        if plan.donor == self.group.rank:
            if plan.checkpoint is not None:
                self._load(read(self._call.fetch(Path(plan.checkpoint))))
                self._saved_step = self._steps_held
            state = self._state()
            self._steps_held = state["step"]
            if self.group.size > 1:
                send_state(state, self.group)
        elif plan.donor is not None:
            received = receive_state(self.group, plan.donor, self._stepper.device, keep=plan.receives)
            if plan.receives:
                self._load(received)

    def _writes_final_checkpoint(self) -> bool:
        return self._call.placement.rank == 0

    def _weights_version(self) -> object:
        weights = self._weights.values()
        return sum(weight._version for weight in weights if not weight.is_inference())  # noqa: SLF001

    def _not_finite(self) -> str | None:
        return next((name for name in _not_finite(self._trained()) if name not in self._not_finite_at_start), None)

    def _trained(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, weight) for name, weight in self._weights.items() if weight.requires_grad)

    def _take_snapshot(self, shards: list[int], *, training_goes_on: bool) -> Snapshot:
        return ReplicatedSnapshot(self._state(), training_goes_on=training_goes_on)

    def _state(self) -> State:
        return {**self._get_position(), **self._stepper.state_dict()}

    def _load(self, state: State) -> None:
        self._set_position(state)
        self._stepper.load_state_dict(state)
        self._steps_held = state["step"]


class ShardedWorker(TrainerWorker):
    """Holds shards of an engine's state. A new group reshards what its workers hold, or else reads a checkpoint."""

    def __init__(
        self, call: FunctionCall, schedule: m.Schedule, stepper: "ShardedStepper", get: GetPosition, set_: SetPosition
    ) -> None:
        super().__init__(call, schedule, get, set_)
        stepper.take_over()
        self._stepper, self._start = stepper, get()

    @contextlib.contextmanager
    def looping(self) -> Iterator[None]:
        try:
            with super().looping():
                yield
        finally:
            self._stepper.hand_back()

    def _join(self, plan: m.Plan) -> None:
        stepper, live = self._stepper, plan.layout is not None
        if not live or plan.layout != self._shards.layout:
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
            self._hold(stepper.reshard(link, self._get_position()), plan.generation)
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
        self._steps_held = position["step"] if self._shards.held else None

    def _writes_final_checkpoint(self) -> bool:
        return self._stepper.is_first_replica

    def _weights_version(self) -> object:
        return self._stepper.version()

    def _not_finite(self) -> str | None:
        blocks = (block for blocks in self._stepper.held().values() for block in blocks)
        weights = ((one.region.name, one.tensor) for one in blocks if one.region.name.startswith(f"{WEIGHTS}."))
        return next((name.removeprefix(f"{WEIGHTS}.") for name in _not_finite(weights)), None)

    def _take_snapshot(self, shards: list[int], *, training_goes_on: bool) -> Snapshot:
        held = self._stepper.held()
        header = self._stepper.header(self._get_position())
        return ShardedSnapshot(header, {shard: held[shard] for shard in shards}, training_goes_on=training_goes_on)


def _not_finite(weights: Iterable[tuple[str, Tensor]]) -> Iterator[str]:
    for name, weight in weights:
        values = weight.detach()
        if not values.sum().isfinite() and not values.isfinite().all():  # the sum is quick, but may overflow
            yield name
