"""A loop's dealings with the other workers and the controller: joining, committing and saving."""

import contextlib
import gc
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import msgspec

from shoal._base import fault_point
from shoal._step import Alone, Group, GroupBroken
from shoal._supervision import Raised, describe_error
from shoal.errors import CheckpointError, NonFiniteLossError, ShoalError, UsageError
from shoal.train import _messages as m
from shoal.train._loop.checkpoint_files import Snapshot
from shoal.train._loop.randomness import fixed_threads
from shoal.train._loop.state_transfer import State
from shoal.train._worker import Call

GetPosition = Callable[[], State]
SetPosition = Callable[[State], None]


class LoopEnded(Exception):
    """Another worker has broken out of the loop."""


class Solo:
    """Outside a trainer there is nobody to agree with, and nowhere to save."""

    cpus = 1.0

    def __init__(self) -> None:
        self.group: Group = Alone()

    @contextlib.contextmanager
    def looping(self) -> Iterator[None]:
        yield

    @contextlib.contextmanager
    def pinned_threads(self) -> Iterator[None]:
        """Use a number of threads that does not depend on how many workers share the machine."""
        with fixed_threads(max(int(self.cpus), 1)):
            yield

    @contextlib.contextmanager
    def changing_state(self) -> Iterator[None]:
        """An error in this block may leave the state half updated, so it is then never saved."""
        yield

    def between_steps(self) -> None:
        """Do what the last commit asked for. After this, the worker is in a group and has its state."""

    def broke(self, error: GroupBroken) -> None:
        raise error

    def commit(self, step: int) -> None:
        """Return if every member may apply this step. Raises `GroupBroken` if none may."""

    def finish(self, steps: int) -> None:
        """Save the final state, and agree that the loop is over."""

    def check(self, *, orphaned: bool) -> None:
        """Raise if the step is off. One that is `orphaned` works on without its group, unless the run stops."""

    def halt(self, error: ShoalError) -> NoReturn:
        """Have the run save, and then fail."""
        raise error

    def secure_snapshot(self) -> None:
        """After this, a checkpoint that is being written no longer reads the live state."""

    def mark_progress(self) -> None:
        pass

    def warn(self, event: str, text: str) -> None:
        logging.getLogger("shoal").warning("%s", text)


class Member(Solo):
    """A worker in a trainer. Its subclasses know what the state is."""

    def __init__(self, call: Call, schedule: m.Schedule, get: GetPosition, set_: SetPosition) -> None:
        if call.member is not None:
            raise UsageError(
                "A training function can run one ElasticLoop, since a newcomer could not skip an earlier one. "
                "Run each phase in a trainer of its own, and use eval_dataset= for evaluation."
            )
        super().__init__()
        call.member = self
        self._get_position, self._set_position = get, set_
        self.cpus = call.job.cpus
        self._call, self._session, self._schedule = call, call.session, schedule
        self._holds: int | None = None
        self._pieces = m.HeldShards()
        self._orders = m.Commit(regroup=True)
        self._error: str | None = None
        self._writer: threading.Thread | None = None
        self._snapshot: Snapshot[Any] | None = None
        self._saved: int | None = None
        self._whole_version: object = None  # as of the last update or step boundary: a later change may be unfinished
        # It counts once the function returns: to the loop, an exception in its body looks like a `break`.
        self._saved_at_break: m.Saved | None = None
        self._whole_at_break = False
        self._raised = False  # the loop did, when it was last iterated

    @contextlib.contextmanager
    def looping(self) -> Iterator[None]:
        self._session.looping, self._raised = True, False
        try:
            yield
        except (GeneratorExit, LoopEnded):
            self._leave_early()
            raise
        except Exception:
            self._raised = True
            raise
        finally:
            self._session.looping, self._call.step = False, None
            if not self._session.interrupted:
                self._await_writer()
            self.secure_snapshot()

    @contextlib.contextmanager
    def pinned_threads(self) -> Iterator[None]:
        self._call.threads_pinned = True
        with super().pinned_threads():
            yield

    @contextlib.contextmanager
    def changing_state(self) -> Iterator[None]:
        try:
            yield
        except GroupBroken:
            raise  # what it interrupts leaves the old state or the new
        except BaseException:
            self._holds = None
            raise
        self._whole_version = self._version()

    def between_steps(self) -> None:
        self._call.step, self._whole_version = None, self._version()
        orders, self._orders = self._orders, m.Commit()
        if orders.save:
            self._save(self._pieces.held, background=True)
        if orders.regroup:
            self._regroup()
        elif self._session.aborted:
            raise GroupBroken("the group was aborted")

    def broke(self, error: GroupBroken) -> None:
        self._orders, self._error = m.Commit(regroup=True), str(error)

    def commit(self, step: int) -> None:
        self.secure_snapshot()
        self._orders = self._vote(step)
        self._holds, self._call.step = step + 1, step

    def finish(self, steps: int) -> None:
        if self._saves_unasked() and self._saved != steps:
            if name := self._not_finite():  # the code after the loop must not export them
                raise NonFiniteLossError(f"After the last step, {name} is not finite. Lower the learning rate.")
            self._save(self._pieces.held, background=False)
        self._vote(steps)
        self._leave_group()

    def check(self, *, orphaned: bool) -> None:
        session = self._session
        if (session.stopping or session.interrupted) if orphaned else session.aborted:
            raise GroupBroken("the group was aborted")

    def halt(self, error: ShoalError) -> NoReturn:
        self._session.send(m.Halt(describe_error(error)))
        raise GroupBroken("the run is halted") from error

    def mark_progress(self) -> None:
        self._session.mark_progress()

    def warn(self, event: str, text: str) -> None:
        if self.group.rank == 0:
            self._session.send(m.Warn(event, text))

    def conclude(self, error: Raised | None) -> m.Ended:
        """The function is over. If it raised, the message offers the state, provided that it is still whole."""
        if self._session.looping:
            gc.collect()  # a reference cycle keeps the loop's iterator open
        if self._session.interrupted:
            return m.Ended(error)
        if error is None and self._raised:  # the function has dealt with it, so it counts as a `break`
            if self._holds is None or self._version() != self._whole_version or self._not_finite():
                return m.Ended(None, spoiled=True)
            if self._saves_unasked() and self._holds != self._saved:
                self._saved_at_break = self._write_now(self._pieces.held)
        if error is None:
            if self._saved_at_break is not None:
                self._session.send(self._saved_at_break)
            return m.Ended(None)
        if self._saved_at_break is not None and not (self._whole_at_break and self._saved_at_break.step == self._holds):
            self._saved_at_break = None
        whole = self._saved_at_break is not None or self._version() == self._whole_version
        return m.Ended(error, self._holds if whole else None, self._pieces)

    def save_after_error(self, shards: list[int]) -> None:
        saved = self._saved_at_break
        if saved is None or saved.shards.held != shards:
            saved = self._write_now(shards)
        self._saved_at_break = None
        self._session.send(msgspec.structs.replace(saved, troubled=True))

    def _vote(self, step: int) -> m.Commit:
        self._session.send(m.Vote(step))
        fault_point("voted")
        if (commit := self._session.expect(m.Commit, unless=lambda: self._session.aborted)) is None:
            raise GroupBroken("the group was aborted")
        return commit

    def _regroup(self) -> None:
        while True:
            self._session.send(m.Ready(self._holds, self._schedule, self._error, self._pieces))
            fault_point("ready")
            self._error = None
            while not isinstance(plan := self._next_order(), m.Plan):
                self._save(plan.shards, background=False)
            with self.changing_state():
                self._join(plan)
            if plan.hand_overs is None:
                self._session.send(m.Joined(self._pieces))
                return

    def _join(self, plan: m.Plan) -> None:
        """Move to the plan's group, and get the state."""
        raise NotImplementedError

    def _saves_unasked(self) -> bool:
        """Whether this worker writes what it holds at the loop's end."""
        raise NotImplementedError

    def _version(self) -> object:
        """It differs once the weights have been changed."""
        raise NotImplementedError

    def _not_finite(self) -> str | None:
        """The name of a weight that training has made NaN or infinite, if there is one."""
        raise NotImplementedError

    def _take_snapshot(self, shards: list[int], *, training_goes_on: bool) -> Snapshot[Any]:
        raise NotImplementedError

    def _leave_group(self) -> None:
        if not self._call.job.process_group:
            self._call.leave_group()  # libraries that see a process group expect every rank to call them

    def _next_order(self) -> m.Plan | m.Save:
        order = self._session.expect(m.Plan, m.Save, unless=lambda: self._session.loop_ended)
        if not isinstance(order, m.Plan | m.Save):
            raise LoopEnded
        return order

    def _save(self, shards: list[int], *, background: bool) -> None:
        self._await_writer()  # one snapshot at a time bounds the memory
        if not background:
            self._session.send(self._write_now(shards))
        elif (saved := self._describe(shards)).error is not None:
            self._session.send(saved)
        else:
            self._snapshot = snapshot = self._take_snapshot(shards, training_goes_on=True)
            self._writer = threading.Thread(target=self._write_in_background, args=(snapshot, saved), daemon=True)
            self._writer.start()

    def _leave_early(self) -> None:
        self._session.looping = False
        if not self._session.interrupted:
            self._session.send(m.Left())
            self._await_writer()
            if self._saves_unasked() and self._holds not in (None, self._saved):
                self._whole_at_break = self._version() == self._whole_version
                self._saved_at_break = self._write_now(self._pieces.held)

    def _describe(self, shards: list[int]) -> m.Saved:
        """The message for a save of the present state, with no files yet. It has an error if that must not be saved."""
        assert self._holds is not None
        part = msgspec.structs.replace(self._pieces, held=shards)
        saved = m.Saved(self._holds, None, None, part, troubled=bool(self._get_position()["non_finite"]))
        if name := self._not_finite():
            saved.error = f"{name} is not finite. Lower the learning rate."
            saved.final = saved.not_finite = True
        return saved

    def _write_in_background(self, snapshot: Snapshot[Any], saved: m.Saved) -> None:
        try:
            self._write(snapshot, saved)
        except (CheckpointError, MemoryError, RuntimeError) as error:
            saved.error = str(error)
        self._session.send(saved)

    def _write_now(self, shards: list[int]) -> m.Saved:
        """Training waits for this save, so it is tried again if it fails, unless the run finds a way to go on."""
        if (saved := self._describe(shards)).error is None:
            try:
                self._call.retry(
                    lambda: self._write(self._take_snapshot(shards, training_goes_on=False), saved),
                    unless=lambda: self._session.has(m.Plan),
                )
            except (CheckpointError, MemoryError, RuntimeError) as error:
                saved.error = str(error)
            saved.final = not self._session.has(m.Plan)
        return saved

    def _write(self, snapshot: Snapshot[Any], saved: m.Saved) -> None:
        with self._call.file_client.stage() as stage:
            snapshot.write(stage)
        self._saved, saved.files = saved.step, stage.staged

    def secure_snapshot(self) -> None:
        snapshot, self._snapshot = self._snapshot, None
        if snapshot is not None:
            snapshot.secure()

    def _await_writer(self) -> None:
        if self._writer is not None:
            self._writer.join()
