"""How a worker with the whole state gets it when it joins a group, and what it saves."""

import contextlib
import mmap
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from shoal._step import Group, GroupBroken, GroupOfOne, ReplicatedStepper
from shoal.train import _messages as m
from shoal.train._loop.checkpoint_files import ReplicatedSnapshot, Snapshot, read
from shoal.train._loop.join_and_commit import GetPosition, SetPosition, TrainerWorker, names_not_finite
from shoal.train._loop.state_transfer import IncomingState, State, map_tensors, start_sending
from shoal.train._worker import FunctionCall


class ReplicatedWorker(TrainerWorker):
    """Holds the whole state. In a new group, one worker, the donor, sends it to those that lack it.

    The state does not change until the next step commits, so the donor and the others compute that step meanwhile.
    """

    def __init__(
        self, call: FunctionCall, schedule: m.Schedule, stepper: ReplicatedStepper, get: GetPosition, set_: SetPosition
    ) -> None:
        map_tensors(stepper.state.state_dict(), lambda tensor: tensor)  # refuse now what could not be saved later
        super().__init__(call, schedule, get, set_)
        self._stepper, self._state, self._start = stepper, stepper.state, get()
        self._weights = self._state.named_parameters()
        self._not_finite_at_start = set(names_not_finite(self._trained()))  # such as scores with a mask in them
        self._incoming: IncomingState | None = None
        self._sending: Group | None = None
        if call.controller.generation is None and self._state.device.type == "cpu":
            self._warm_up_memory()

    @property
    def late_s(self) -> float:
        return 0.0 if self._incoming is None else self._incoming.late_s

    def await_state(self) -> None:
        if (incoming := self._incoming) is not None:
            incoming.group.wait()
            self._incoming = None
            with self.changing_state():
                self._load(incoming.state)
            self._controller.send(m.Joined())

    def between_steps(self) -> None:
        self._state.note_changes()
        super().between_steps()

    def secure_snapshot(self) -> None:
        super().secure_snapshot()
        sending, self._sending = self._sending, None
        if sending is not None:
            with contextlib.suppress(GroupBroken):  # The group's next collective, or the vote, fails too.
                sending.wait()

    def on_group_broken(self, error: GroupBroken) -> None:
        super().on_group_broken(error)
        if self._incoming is not None:
            self._set_position(self._start)
        self._incoming = self._sending = None

    def _warm_up_memory(self) -> None:
        """Touching fresh pages takes longer than receiving the state, so a newcomer does it before anyone waits for it.

        A worker's heap keeps what is freed. This is the room for the gradients, their buckets and Adam's moments.
        """
        copies = 4 if "betas" in getattr(self._state.optimizer, "defaults", ()) else 2
        size = copies * sum(weight.nbytes for _, weight in self._trained())
        torch.empty(size, dtype=torch.uint8)[:: mmap.PAGESIZE].zero_()

    def _join(self, plan: m.Plan) -> None:
        self._call.move(plan)
        alone = plan.placement.world_size == 1 and self._call.torch_config is None
        self.group = GroupOfOne() if alone else self._call.group()
        among: Group = self.group
        if plan.donor is not None and plan.receivers is not None:
            among = self._call.group().among(sorted([plan.donor, *plan.receivers]))
        if plan.donor == self.group.rank:
            if plan.checkpoint is not None:
                self._load(read(self._call.fetch(Path(plan.checkpoint))))
                self._saved_step = self._steps_held
            self._steps_held = self._get_position()["step"]
            if self.group.size > 1:
                start_sending(self._whole_state(), among)
                self._sending = among
        elif plan.donor is not None and plan.receives:
            self._steps_held = None
            self._stepper.forget_work()  # now, since the workers say what they have kept before the state arrives
            self._incoming = IncomingState(among, plan.donor, self._state.device)
            self._set_position(self._incoming.state)
        if plan.receivers is None:  # Nobody has been computing, so all start together.
            self.await_state()
            self.secure_snapshot()

    def _announce_join(self, plan: m.Plan) -> None:
        if not plan.receives:
            super()._announce_join(plan)

    def _writes_final_checkpoint(self) -> bool:
        return self._call.placement.rank == 0

    def _weights_version(self) -> object:
        return self._state.version()

    def _not_finite(self) -> str | None:
        return next((name for name in names_not_finite(self._trained()) if name not in self._not_finite_at_start), None)

    def _compared_tensors(self, *, whole: bool) -> list[Tensor]:
        return [*self._state.parameters, *(self._state.optimizer_tensors() if whole else ())]

    def _trained(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, weight) for name, weight in self._weights.items() if weight.requires_grad)

    def _take_snapshot(self, shards: list[int], *, training_goes_on: bool) -> Snapshot:
        return ReplicatedSnapshot(self._whole_state(), training_goes_on=training_goes_on)

    def _whole_state(self) -> State:
        return {**self._get_position(), **self._state.state_dict()}

    def _load(self, state: State) -> None:
        self._set_position(state)
        self._stepper.forget_work()
        self._state.load_state_dict(state)
        self._steps_held = state["step"]
