"""A loop's dealings with the other workers and the controller: joining, committing and saving."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import msgspec

from shoal.engine._protocol import Alone, Group, GroupBroken
from shoal.errors import CheckpointError, ShoalError, UsageError
from shoal.train import _messages as m
from shoal.train._call import Call
from shoal.train._raised import describe_error
from shoal.train._randomness import fixed_threads
from shoal.train._snapshot import Snapshot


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

    def __init__(self, call: Call, schedule: m.Schedule) -> None:
        if call.has_loop:
            raise UsageError(
                "A training function can run one ElasticLoop, since a newcomer could not skip an earlier one. "
                "Run each phase in a trainer of its own, and use eval_dataset= for evaluation."
            )
        super().__init__()
        call.has_loop = True
        self.cpus = call.job.cpus
        self._call, self._session, self._schedule = call, call.session, schedule
        self._holds: int | None = None
        self._pieces = m.Pieces()
        self._orders = m.Commit(regroup=True)
        self._error: str | None = None
        self._writer: threading.Thread | None = None
        self._snapshot: Snapshot[Any] | None = None
        self._saved: int | None = None

    @contextlib.contextmanager
    def looping(self) -> Iterator[None]:
        self._session.looping = True
        try:
            yield
        except (GeneratorExit, LoopEnded):
            self._leave_early()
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

    def between_steps(self) -> None:
        self._call.step = None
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

    def _vote(self, step: int) -> m.Commit:
        self._session.send(m.Vote(step))
        if (commit := self._session.expect(m.Commit, unless=lambda: self._session.aborted)) is None:
            raise GroupBroken("the group was aborted")
        return commit

    def _regroup(self) -> None:
        while True:
            self._session.send(m.Ready(self._holds, self._schedule, self._error, self._pieces))
            self._error = None
            while not isinstance(plan := self._next_order(), m.Plan):
                self._save(plan.pieces, background=False)
            self._join(plan)
            if plan.parks is None:
                self._session.send(m.Joined(self._pieces))
                return

    def _join(self, plan: m.Plan) -> None:
        """Move to the plan's group, and get the state."""
        raise NotImplementedError

    def _saves_unasked(self) -> bool:
        """Whether this worker writes what it holds at the loop's end."""
        raise NotImplementedError

    def _take_snapshot(self, pieces: list[int], *, training_goes_on: bool) -> Snapshot[Any]:
        raise NotImplementedError

    def _leave_group(self) -> None:
        if not self._call.job.process_group:
            self._call.leave_group()  # libraries that see a process group expect every rank to call them

    def _next_order(self) -> m.Plan | m.Save:
        order = self._session.expect(m.Plan, m.Save, unless=lambda: self._session.loop_ended)
        if not isinstance(order, m.Plan | m.Save):
            raise LoopEnded
        return order

    def _save(self, pieces: list[int], *, background: bool) -> None:
        self._await_writer()  # one snapshot at a time bounds the memory
        write = self._prepare(pieces, background=background)
        if background:
            self._writer = threading.Thread(target=lambda: self._session.send(write()), daemon=True)
            self._writer.start()
        else:
            self._session.send(write())

    def _leave_early(self) -> None:
        self._session.looping = False
        if not self._session.interrupted:
            self._session.send(m.Left())
            if self._saves_unasked() and self._holds not in (None, self._saved):
                self._await_writer()
                self._call.saved_at_break = self._prepare(self._pieces.held, background=False)()

    def _prepare(self, pieces: list[int], *, background: bool) -> Callable[[], m.Saved]:
        """Take a snapshot, and return what writes it."""
        assert self._holds is not None
        step, part = self._holds, msgspec.structs.replace(self._pieces, held=pieces)
        snapshot = self._take_snapshot(pieces, training_goes_on=background)
        self._saved, self._snapshot = step, snapshot if background else None

        def write() -> m.Saved:
            try:
                with self._call.courier.stage() as stage:
                    snapshot.write(stage)
            except (CheckpointError, MemoryError, RuntimeError) as error:
                return m.Saved(step, None, str(error), part)
            return m.Saved(step, stage.staged, None, part)

        return write

    def secure_snapshot(self) -> None:
        snapshot, self._snapshot = self._snapshot, None
        if snapshot is not None:
            snapshot.secure()

    def _await_writer(self) -> None:
        if self._writer is not None:
            self._writer.join()
