"""The two ways in which a member of the group gets and saves the loop's state: whole, or a piece each."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from shoal._step import WEIGHTS, Alone, ReplicatedEngine
from shoal.errors import ConfigError
from shoal.train import _messages as m
from shoal.train._loop import checkpoint_files as _snapshot
from shoal.train._loop import state_transfer as _state
from shoal.train._loop.checkpoint_files import ShardedSnapshot, Snapshot, WholeSnapshot
from shoal.train._loop.join_and_commit import GetPosition, Member, SetPosition
from shoal.train._loop.state_transfer import State, map_tensors
from shoal.train._worker import Call

if TYPE_CHECKING:
    from shoal.engine import ShardedStepper

_OTHER_KIND = "This run was started {} a sharded engine. Resume it the same way, or start a run under another name."


class WholeMember(Member):
    def __init__(
        self, call: Call, schedule: m.Schedule, engine: ReplicatedEngine, get: GetPosition, set_: SetPosition
    ) -> None:
        map_tensors(engine.state_dict(), lambda tensor: tensor)  # refuse now what could not be saved later
        super().__init__(call, schedule, get, set_)
        self._engine, self._weights = engine, engine.named_parameters()
        self._built_infinite = set(_not_finite(self._trained()))  # such as a table of scores with a mask in it

    def _join(self, plan: m.Plan) -> None:
        self._call.move(plan)
        alone = plan.placement.world_size == 1 and not self._call.job.process_group
        self.group = Alone() if alone else self._call.group()
        if plan.donor == self.group.rank:
            if plan.checkpoint is not None:
                folder = self._call.fetch(Path(plan.checkpoint))
                if not _snapshot.is_whole(folder):
                    raise ConfigError(_OTHER_KIND.format("with"))
                self._adopt(_snapshot.read(folder))
                self._saved = self._holds
            state = self._state()
            self._holds = state["step"]
            if self.group.size > 1:
                _state.send(state, self.group)
        elif plan.donor is not None:
            received = _state.receive(self.group, plan.donor, self._engine.device, keep=plan.receives)
            if received is not None:
                self._adopt(received)

    def _saves_unasked(self) -> bool:
        return self._call.placement.rank == 0

    def _version(self) -> object:
        return sum(weight._version for weight in self._weights.values() if not weight.is_inference())

    def _not_finite(self) -> str | None:
        return next((name for name in _not_finite(self._trained()) if name not in self._built_infinite), None)

    def _trained(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, weight) for name, weight in self._weights.items() if weight.requires_grad)

    def _take_snapshot(self, shards: list[int], *, training_goes_on: bool) -> Snapshot[Any]:
        return WholeSnapshot(self._state(), training_goes_on=training_goes_on)

    def _state(self) -> State:
        return {**self._get_position(), **self._engine.state_dict()}

    def _adopt(self, state: State) -> None:
        self._set_position(state)
        self._engine.load_state_dict(state)
        self._holds = state["step"]


class ShardedMember(Member):
    def __init__(
        self, call: Call, schedule: m.Schedule, engine: "ShardedStepper", get: GetPosition, set_: SetPosition
    ) -> None:
        super().__init__(call, schedule, get, set_)
        engine.take_over()
        self._engine, self._start = engine, get()

    @contextlib.contextmanager
    def looping(self) -> Iterator[None]:
        try:
            with super().looping():
                yield
        finally:
            self._engine.hand_back()

    def _join(self, plan: m.Plan) -> None:
        engine, live = self._engine, plan.layout is not None
        if not live or plan.layout != self._pieces.layout:
            self._holds = None
        self.secure_snapshot()
        engine.release(keep=self._holds is not None)
        self._call.move(plan)
        self.group = link = self._call.group()
        self._saved = None
        if plan.hand_overs is not None:
            assert plan.layout is not None
            self._hold(engine.hand_over(link, plan.hand_overs, self._get_position()), plan.layout)
        elif live:
            self._hold(engine.reshard(link, self._get_position()), plan.generation)
        else:
            folder = None if plan.checkpoint is None else self._call.fetch(Path(plan.checkpoint))
            position = self._start if folder is None else _position_in(folder)
            self._set_position(position)  # which refuses another run's, before anything loads
            engine.restore(link, folder)
            self._hold(position, plan.generation)
            self._saved = None if folder is None else self._holds

    def _hold(self, position: State, layout: int) -> None:
        self._set_position(position)
        self._pieces = m.HeldShards(layout, sorted(self._engine.held()), self._engine.shards)
        self._holds = position["step"] if self._pieces.held else None

    def _saves_unasked(self) -> bool:
        return self._engine.is_first_replica

    def _version(self) -> object:
        return self._engine.version()

    def _not_finite(self) -> str | None:
        blocks = (block for blocks in self._engine.held().values() for block in blocks)
        weights = ((one.region.name, one.tensor) for one in blocks if one.region.name.startswith(f"{WEIGHTS}."))
        return next((name.removeprefix(f"{WEIGHTS}.") for name in _not_finite(weights)), None)

    def _take_snapshot(self, shards: list[int], *, training_goes_on: bool) -> Snapshot[Any]:
        held = self._engine.held()
        header = self._engine.header(self._get_position())
        return ShardedSnapshot(header, {shard: held[shard] for shard in shards}, training_goes_on=training_goes_on)

    def _leave_group(self) -> None:
        """The engine needs it, to export."""


def _not_finite(weights: Iterable[tuple[str, Tensor]]) -> Iterator[str]:
    for name, weight in weights:
        values = weight.detach()
        if not values.sum().isfinite() and not values.isfinite().all():  # the sum is quick, but may overflow
            yield name


def _position_in(folder: Path) -> State:
    from shoal.engine import read_header

    if _snapshot.is_whole(folder):
        raise ConfigError(_OTHER_KIND.format("without"))
    position = read_header(folder).loop
    assert position is not None
    return position
