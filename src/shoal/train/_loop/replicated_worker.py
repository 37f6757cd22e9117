"""How a worker with the whole state gets it when it joins a group, and what it saves."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from shoal._step import GroupOfOne, ReplicatedStepper
from shoal.train import _messages as m
from shoal.train._loop.checkpoint_files import ReplicatedSnapshot, Snapshot, read
from shoal.train._loop.join_and_commit import GetPosition, SetPosition, TrainerWorker, names_not_finite
from shoal.train._loop.state_transfer import State, map_tensors, receive_state, send_state
from shoal.train._worker import FunctionCall

if TYPE_CHECKING:
    pass


class ReplicatedWorker(TrainerWorker):
    """Holds the whole state. In a new group, one worker, the donor, sends it to those that lack it."""

    def __init__(
        self, call: FunctionCall, schedule: m.Schedule, stepper: ReplicatedStepper, get: GetPosition, set_: SetPosition
    ) -> None:
        map_tensors(stepper.state_dict(), lambda tensor: tensor)  # refuse now what could not be saved later
        super().__init__(call, schedule, get, set_)
        self._stepper, self._weights = stepper, stepper.named_parameters()
        self._not_finite_at_start = set(names_not_finite(self._trained()))  # such as scores with a mask in them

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
        return next((name for name in names_not_finite(self._trained()) if name not in self._not_finite_at_start), None)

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
