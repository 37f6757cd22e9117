"""What a loop does together with the controller and the other workers: joining a group, committing and saving."""

import contextlib
import gc
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import msgspec
from torch import Tensor

from shoal._base import fault_point
from shoal._step import Contribution, Gradients, Group, GroupBroken, GroupOfOne, checksum_of, measure
from shoal._supervision import Raised, describe_error
from shoal.errors import CheckpointError, NonFiniteLossError, ShoalError, UsageError
from shoal.train import _messages as m
from shoal.train._loop.checkpoint_files import Snapshot
from shoal.train._loop.randomness import fixed_threads
from shoal.train._loop.state_transfer import State
from shoal.train._loop.urgent_saver import UrgentSaver
from shoal.train._worker import FunctionCall

GetPosition = Callable[[], State]
SetPosition = Callable[[State], None]

_SLOW_PACE, _SLOW_STEPS = 1.5, 5


class LoopEnded(Exception):
    """Another worker has broken out of the loop, or a hook has ended it."""


class _StepGivenUp(GroupBroken):
    """The worker leaves its group of its own accord, since it has to save and cannot do so where it is."""


class StandaloneWorker:
    """The worker of a loop that runs outside a trainer. It commits every step by itself, and saves nothing.

    The loop calls only these methods, which `TrainerWorker` overrides.
    """

    group: Group = GroupOfOne()
    _ends_at: int | None = None

    @property
    def late_s(self) -> float:
        """How long `await_state` may take."""
        return 0.0

    @property
    def ends_at(self) -> int | None:
        """After how many steps the loop ends for good, if some worker is known to have asked for that."""
        return self._ends_at

    def ask_to_end_at(self, steps: int) -> None:
        """Once this returns, the loss of this worker cannot undo it."""
        self._ends_at = steps

    def looping(self) -> AbstractContextManager[None]:
        """The loop is iterated within this context."""
        return contextlib.nullcontext()

    def pinned_threads(self) -> AbstractContextManager[None]:
        """Use a number of threads that does not depend on how many workers share the machine."""
        return fixed_threads(1)

    def changing_state(self) -> AbstractContextManager[None]:
        """An error in this block may leave the state half updated, so it is then never saved."""
        return contextlib.nullcontext()

    def owes_body(self) -> None:
        """The state is whole only once the loop's body has run, so an error until `between_steps` must not save it."""

    def between_steps(self) -> None:
        """Do what the last commit asked for. After this, the worker is in a group and knows the step."""

    def await_state(self) -> None:
        """Call this before using the model. A newcomer's state may still be on its way."""

    def at_rest(self, *, computing: bool) -> AbstractContextManager[None]:
        """In this block the state is that of the last commit, until `secure_snapshot`. So a thread may save it."""
        return contextlib.nullcontext()

    def on_group_broken(self, error: GroupBroken) -> None:
        raise error

    def commit(self, step: int, gradients: Gradients, contribution: Contribution) -> None:
        """Return if every worker may apply this step. Raises `GroupBroken` if none may."""

    def agrees_with_replicas(self) -> bool:
        """Every worker must call this. If their states differ, all get False, and the group is aborted."""
        return True

    def finish(self, steps: int) -> None:
        """Save the final state, and agree that the loop is over."""

    def save_between_steps(self, *, again: bool) -> None:
        """Write this worker's part of a checkpoint, if it has one to write."""

    def end_loop(self) -> NoReturn:
        raise LoopEnded

    def check(self, *, group_lost: bool) -> None:
        """Raise if the step is abandoned. A worker that goes on without its lost group stops only if the run does."""

    def halt(self, error: ShoalError) -> NoReturn:
        """Have the run save, and then fail."""
        raise error

    def secure_snapshot(self) -> None:
        """After this, nothing that is being saved or sent reads the live state any more."""

    def mark_progress(self) -> None:
        pass

    def warn(self, event: str, text: str, *, is_warning: bool = True) -> None:
        logging.getLogger("shoal").log(logging.WARNING if is_warning else logging.INFO, "%s", text)

    def loader_died(self, text: str) -> None:
        self.warn("loader_lost", text)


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
        self._saver = UrgentSaver(self._controller, lambda shards: self._save(shards, background=False))
        self._slow_spell = 0, 0.0  # the steps in a row in which it has been slow, and how long others have waited
        self._is_known_slow = False
        self._is_self_written = False  # as `Checksum.self_written`

    @property
    def ends_at(self) -> int | None:
        while order := self._controller.take(m.Finish):
            self._ends_at = order.steps
        return self._ends_at

    def ask_to_end_at(self, steps: int) -> None:
        self._controller.send(m.Finish(steps))
        while (ends_at := self.ends_at) is None or ends_at > steps:
            if order := self._controller.expect(m.Finish):
                self._ends_at = order.steps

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

    def owes_body(self) -> None:
        self._consistent_version = None

    def between_steps(self) -> None:
        self._call.step, self._consistent_version = None, self._weights_version()
        commit, self._last_commit = self._last_commit, m.Commit()
        agrees = not commit.compare or self.agrees_with_replicas()
        if commit.save and agrees:
            self._save(self._shards.held, background=True)
        elif commit.save:
            self._controller.send(m.Saved(self._steps_held or 0, None, "The workers' states differ.", self._shards))
        if commit.regroup:
            self._regroup()
        else:
            self.check(group_lost=False)

    @contextlib.contextmanager
    def at_rest(self, *, computing: bool) -> Iterator[None]:
        if has_state := self._steps_held is not None:
            self._saver.allow()
        version = self._weights_version()
        try:
            with self._controller.pulse.known_work() if computing else contextlib.nullcontext():
                yield
            self._is_self_written |= computing and has_state and self._weights_version() != version
        finally:
            self._saver.forbid()

    def on_group_broken(self, error: GroupBroken) -> None:
        self._last_commit = m.Commit(regroup=True)
        self._group_error = None if isinstance(error, _StepGivenUp) else str(error)

    def commit(self, step: int, gradients: Gradients, contribution: Contribution) -> None:
        self.secure_snapshot()
        if contribution.nan_s is not None:
            self._controller.send(m.ComputedNaN(contribution.nan_s, lasts=not gradients.usable))
        self._report_if_slow(contribution)
        weights = self._compared_tensors(whole=False) if self._has_replicas else None
        self._last_commit = self._vote(lambda checksum: m.Vote(step, checksum, contribution.kept), weights)
        self._steps_held, self._call.step = step + 1, step

    def finish(self, steps: int) -> None:
        self.await_state()
        if is_early := self.ends_at is not None:
            self._await_writer()  # so that no shard of an earlier save of this step is mixed with those of the last
            self._vote(lambda _: m.Finishing())
        self._compare_whole_state()
        if self._writes_final_checkpoint() and (is_early or self._saved_step != steps):
            if name := self._not_finite():  # the code after the loop must not export such weights
                raise NonFiniteLossError(f"After the last step, {name} is not finite. Lower the learning rate.")
            self._save(self._shards.held, background=False)
        self._vote(lambda _: m.Vote(self._schedule.total_steps))
        # Libraries that see a process group expect every rank to call them. But an engine needs it to export the model.
        if self._call.torch_config is None and self._schedule.unit is None:
            self._call.leave_group()

    def save_between_steps(self, *, again: bool) -> None:
        self.await_state()
        self._await_writer()
        if self._writes_final_checkpoint() and (again or self._saved_step != self._steps_held):
            self._save(self._shards.held, background=False)

    def check(self, *, group_lost: bool) -> None:
        controller = self._controller
        if (controller.stopping or controller.interrupted) if group_lost else controller.aborted:
            raise GroupBroken("the group was aborted")
        if not (group_lost or self._saver.is_allowed) and self._call.step is None and controller.has(m.Save):
            raise _StepGivenUp  # as while the state is offloaded

    def halt(self, error: ShoalError) -> NoReturn:
        self._controller.send(m.Halt(describe_error(error)))
        raise GroupBroken("the run is halted") from error

    def mark_progress(self) -> None:
        self._controller.mark_progress()

    def warn(self, event: str, text: str, *, is_warning: bool = True) -> None:
        if self.group.rank == 0:
            self._controller.send(m.Warn(event, text, is_warning))

    def loader_died(self, text: str) -> None:
        """Unlike with `warn`, only this worker knows of it."""
        self._controller.send(m.Warn("loader_lost", f"On {self._controller.name}: {text}"))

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

    @property
    def _has_replicas(self) -> bool:
        return self.group.size > self._shards.of

    def _report_if_slow(self, contribution: Contribution) -> None:
        steps, lost_s = self._slow_spell
        is_slow = contribution.pace >= _SLOW_PACE
        steps, lost_s = self._slow_spell = (steps + 1, lost_s + contribution.behind_s) if is_slow else (0, 0.0)
        if steps >= _SLOW_STEPS and contribution.by_speed and not self._is_known_slow:
            self._is_known_slow = True
            self._controller.send(m.Slow(contribution.pace, lost_s))

    def _compare_whole_state(self) -> None:
        if self._has_replicas:
            self._vote(m.Compare, self._compared_tensors(whole=True))

    def _vote(
        self, ballot: Callable[[Any], m.Vote | m.Compare | m.Finishing], tensors: list[Tensor] | None = None
    ) -> m.Commit:
        """`ballot` makes the message from the checksum of the `tensors`, or from None if there are none to compare."""
        checksum = (
            None if tensors is None else m.Checksum(checksum_of(tensors), self._shards.held[0], self._is_self_written)
        )
        while True:
            self._controller.send(message := ballot(checksum))
            fault_point("voted" if isinstance(message, m.Vote) else "comparing")
            answer = self._controller.expect(m.Commit, m.Measure, unless=lambda: self._controller.aborted)
            if isinstance(answer, m.Commit):
                return answer
            if answer is None or tensors is None or checksum is None:
                raise GroupBroken("the group was aborted")
            checksum.not_finite, checksum.sums = measure(tensors, exact=self._schedule.exact)

    def agrees_with_replicas(self) -> bool:
        try:
            self._compare_whole_state()
        except GroupBroken:  # If only a worker was lost, a save or an evaluation is worth more than the comparison.
            return not self._controller.has_differed
        return True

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
                self._announce_join(plan)
                return

    def _announce_join(self, plan: m.Plan) -> None:
        self._controller.send(m.Joined(self._shards))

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

    def _compared_tensors(self, *, whole: bool) -> list[Tensor]:
        """What must be the same on every replica: the weights, or with `whole` the optimizer's state too."""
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
            # A checkpoint of this step may have been written before the loop was known to end there.
            is_unsaved = self._steps_held != self._saved_step or self._steps_held == self.ends_at
            if self._writes_final_checkpoint() and self._steps_held and is_unsaved:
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
        self._saver.forbid()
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
