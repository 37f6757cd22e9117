"""What a loop does together with the controller and the other workers: joining a group, committing and saving."""

import contextlib
import gc
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import NoReturn

import msgspec
from torch import Tensor

from shoal._base import fault_point
from shoal._step import Group, GroupBroken, GroupOfOne
from shoal._supervision import Raised, describe_error
from shoal.errors import CheckpointError, NonFiniteLossError, ShoalError, UsageError
from shoal.train import _messages as m
from shoal.train._loop.checkpoint_files import Snapshot
from shoal.train._loop.randomness import fixed_threads
from shoal.train._loop.state_transfer import State
from shoal.train._worker import FunctionCall

GetPosition = Callable[[], State]
SetPosition = Callable[[State], None]


class LoopEnded(Exception):
    """Another worker has broken out of the loop."""


class StandaloneWorker:
    """The worker of a loop that runs outside a trainer. It commits every step by itself, and saves nothing.

    The loop calls only these methods, which `TrainerWorker` overrides.
    """

    group: Group = GroupOfOne()

    def looping(self) -> AbstractContextManager[None]:
        """The loop is iterated within this context."""
        return contextlib.nullcontext()

    def pinned_threads(self) -> AbstractContextManager[None]:
        """Use a number of threads that does not depend on how many workers share the machine."""
        return fixed_threads(1)

    def changing_state(self) -> AbstractContextManager[None]:
        """An error in this block may leave the state half updated, so it is then never saved."""
        return contextlib.nullcontext()

    def between_steps(self) -> None:
        """Do what the last commit asked for. After this, the worker is in a group and has its state."""

    def on_group_broken(self, error: GroupBroken) -> None:
        raise error

    def commit(self, step: int) -> None:
        """Return if every worker may apply this step. Raises `GroupBroken` if none may."""

    def finish(self, steps: int) -> None:
        """Save the final state, and agree that the loop is over."""

    def check(self, *, group_lost: bool) -> None:
        """Raise if the step is abandoned. A worker that goes on without its lost group stops only if the run does."""

    def halt(self, error: ShoalError) -> NoReturn:
        """Have the run save, and then fail."""
        raise error

    def secure_snapshot(self) -> None:
        """After this, a checkpoint that is being written no longer reads the live state."""

    def mark_progress(self) -> None:
        pass

    def warn(self, event: str, text: str) -> None:
        logging.getLogger("shoal").warning("%s", text)


class TrainerWorker(StandaloneWorker):
    """The worker of a loop in a trainer. `ReplicatedWorker` and `ShardedWorker` add how state is moved and saved."""

    def __init__(self, call: FunctionCall, schedule: m.Schedule, get: GetPosition, set_: SetPosition) -> None:
        if call.loop_worker is not None:
            raise UsageError(
                "A training function can run one ElasticLoop, since a newcomer could not skip an earlier one. "
                "Run each phase in a trainer of its own, and use eval_dataset= for evaluation."
            )
        call.loop_worker = self
        self._get_position, self._set_position = get, set_
        self._call, self._controller, self._schedule = call, call.controller, schedule
        self._steps_held: int | None = None  # how many steps this worker's state has had; None if it has no state
        self._shards = m.HeldShards()
        self._last_commit = m.Commit(regroup=True)
        self._group_error: str | None = None
        self._writer: threading.Thread | None = None
        self._snapshot: Snapshot | None = None
        self._saved_step: int | None = None
        # The weights' version at the last update or step boundary. A later change to them may be unfinished.
        self._consistent_version: object = None
        # The loop cannot tell an exception in its body from a `break`, so this is sent only once the function ends.
        self._saved_at_break: m.Saved | None = None
        self._consistent_at_break = False
        self._loop_raised = False

    @contextlib.contextmanager
    def looping(self) -> Iterator[None]:
        self._controller.looping, self._loop_raised = True, False
        try:
            yield
        except (GeneratorExit, LoopEnded):
            self._leave_early()
            raise
        except Exception:
            self._loop_raised = True
            raise
        finally:
            self._controller.looping, self._call.step = False, None
            if not self._controller.interrupted:
                self._await_writer()
            self.secure_snapshot()

    def pinned_threads(self) -> AbstractContextManager[None]:
        self._call.threads_pinned = True
        return fixed_threads(max(int(self._call.job.cpus), 1))

    @contextlib.contextmanager
    def changing_state(self) -> Iterator[None]:
        try:
            yield
        except GroupBroken:
            raise  # a broken transfer leaves either the old state or the new one
        except BaseException:
            self._steps_held = None
            raise
        self._consistent_version = self._weights_version()

    def between_steps(self) -> None:
        self._call.step, self._consistent_version = None, self._weights_version()
        commit, self._last_commit = self._last_commit, m.Commit()
        if commit.save:
            self._save(self._shards.held, background=True)
        if commit.regroup:
            self._regroup()
        else:
            self.check(group_lost=False)

    def on_group_broken(self, error: GroupBroken) -> None:
        self._last_commit, self._group_error = m.Commit(regroup=True), str(error)

    def commit(self, step: int) -> None:
        self.secure_snapshot()
        self._last_commit = self._vote(step)
        self._steps_held, self._call.step = step + 1, step

    def finish(self, steps: int) -> None:
        if self._writes_final_checkpoint() and self._saved_step != steps:
            if name := self._not_finite():  # the code after the loop must not export such weights
                raise NonFiniteLossError(f"After the last step, {name} is not finite. Lower the learning rate.")
            self._save(self._shards.held, background=False)
        self._vote(steps)
        # Libraries that see a process group expect every rank to call them. But an engine needs it to export the model.
        if not self._call.job.process_group and self._schedule.unit is None:
            self._call.leave_group()

    def check(self, *, group_lost: bool) -> None:
        controller = self._controller
        if (controller.stopping or controller.interrupted) if group_lost else controller.aborted:
            raise GroupBroken("the group was aborted")

    def halt(self, error: ShoalError) -> NoReturn:
        self._controller.send(m.Halt(describe_error(error)))
        raise GroupBroken("the run is halted") from error

    def mark_progress(self) -> None:
        self._controller.mark_progress()

    def warn(self, event: str, text: str) -> None:
        if self.group.rank == 0:
            self._controller.send(m.Warn(event, text))

    def conclude(self, error: Raised | None) -> m.Ended:
        """The message for the end of the function. If it raised, this offers the state, if that is still consistent."""
        if self._controller.looping:
            gc.collect()  # a reference cycle keeps the loop's iterator open
        if self._controller.interrupted:
            return m.Ended(error)
        if error is None and self._loop_raised:  # the function has caught it, so it counts as a `break`
            if self._steps_held is None or self._weights_version() != self._consistent_version or self._not_finite():
                return m.Ended(None, spoiled=True)
            if self._writes_final_checkpoint() and self._steps_held != self._saved_step:
                self._saved_at_break = self._write_now(self._shards.held)
        if error is None:
            if self._saved_at_break is not None:
                self._controller.send(self._saved_at_break)
            return m.Ended(None)
        if self._saved_at_break and not (self._consistent_at_break and self._saved_at_break.step == self._steps_held):
            self._saved_at_break = None
        consistent = self._saved_at_break is not None or self._weights_version() == self._consistent_version
        return m.Ended(error, self._steps_held if consistent else None, self._shards)

    def save_after_error(self, shards: list[int]) -> None:
        """Save the state that `conclude` has offered."""
        saved = self._saved_at_break
        if saved is None or saved.shards.held != shards:
            saved = self._write_now(shards)
        self._saved_at_break = None
        self._controller.send(msgspec.structs.replace(saved, troubled=True))

    def _vote(self, step: int) -> m.Commit:
        self._controller.send(m.Vote(step))
        fault_point("voted")
        if (commit := self._controller.expect(m.Commit, unless=lambda: self._controller.aborted)) is None:
            raise GroupBroken("the group was aborted")
        return commit

    def _regroup(self) -> None:
        controller = self._controller
        while True:
            controller.send(m.Ready(self._steps_held, self._schedule, self._group_error, self._shards))
            fault_point("ready")
            self._group_error = None
            while isinstance(plan := controller.expect(m.Plan, m.Save, unless=lambda: controller.loop_ended), m.Save):
                self._save(plan.shards, background=False)
            if not isinstance(plan, m.Plan):
                raise LoopEnded
            with self.changing_state():
                self._join(plan)
            if plan.hand_overs is None:
                controller.send(m.Joined(self._shards))
                return

    def _join(self, plan: m.Plan) -> None:
        """Move to the plan's group, and get the state."""
        raise NotImplementedError

    def _writes_final_checkpoint(self) -> bool:
        """Whether this worker saves its state at the end of the loop, without being asked by the controller."""
        raise NotImplementedError

    def _weights_version(self) -> object:
        """A value that differs once the weights have been changed."""
        raise NotImplementedError

    def _not_finite(self) -> str | None:
        """The name of a weight that training has made NaN or infinite, if there is one."""
        raise NotImplementedError

    def _take_snapshot(self, shards: list[int], *, training_goes_on: bool) -> Snapshot:
        raise NotImplementedError

    def _save(self, shards: list[int], *, background: bool) -> None:
        self._await_writer()  # one snapshot at a time bounds the memory
        if not background:
            self._controller.send(self._write_now(shards))
        elif (saved := self._saved_message(shards)).error is not None:
            self._controller.send(saved)
        else:
            self._snapshot = snapshot = self._take_snapshot(shards, training_goes_on=True)
            self._writer = threading.Thread(target=self._write_in_background, args=(snapshot, saved), daemon=True)
            self._writer.start()

    def _leave_early(self) -> None:
        self._controller.looping = False
        if not self._controller.interrupted:
            self._controller.send(m.Left())
            self._await_writer()
            if self._writes_final_checkpoint() and self._steps_held not in (None, self._saved_step):
                self._consistent_at_break = self._weights_version() == self._consistent_version
                self._saved_at_break = self._write_now(self._shards.held)

    def _saved_message(self, shards: list[int]) -> m.Saved:
        """The message for a save of the present state, with no files yet. It has an error if that must not be saved."""
        assert self._steps_held is not None
        part = msgspec.structs.replace(self._shards, held=shards)
        saved = m.Saved(self._steps_held, None, None, part, troubled=bool(self._get_position()["non_finite"]))
        if name := self._not_finite():
            saved.error = f"{name} is not finite. Lower the learning rate."
            saved.final = saved.not_finite = True
        return saved

    def _write_in_background(self, snapshot: Snapshot, saved: m.Saved) -> None:
        try:
            self._write(snapshot, saved)
        except (CheckpointError, MemoryError, RuntimeError) as error:
            saved.error = str(error)
        self._controller.send(saved)

    def _write_now(self, shards: list[int]) -> m.Saved:
        """Training waits for this save, so it is tried again if it fails, unless the run finds a way to go on."""
        if (saved := self._saved_message(shards)).error is None:
            try:
                self._call.retry(
                    lambda: self._write(self._take_snapshot(shards, training_goes_on=False), saved),
                    unless=lambda: self._controller.has(m.Plan),
                )
            except (CheckpointError, MemoryError, RuntimeError) as error:
                saved.error = str(error)
            saved.final = not self._controller.has(m.Plan)
        return saved

    def _write(self, snapshot: Snapshot, saved: m.Saved) -> None:
        with self._call.file_client.stage() as stage:
            snapshot.write(stage)
        self._saved_step, saved.files = saved.step, stage.staged

    def secure_snapshot(self) -> None:
        snapshot, self._snapshot = self._snapshot, None
        if snapshot is not None:
            snapshot.secure()

    def _await_writer(self) -> None:
        if self._writer is not None:
            self._writer.join()


def names_not_finite(weights: Iterable[tuple[str, Tensor]]) -> Iterator[str]:
    for name, weight in weights:
        values = weight.detach()
        if not values.sum().isfinite() and not values.isfinite().all():  # the sum is quick, but may overflow
            yield name
