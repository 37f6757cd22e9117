"""The group of workers as the rules see it: its phase, its present generation, and the orders given to it.

    GATHERING   nobody is in the function; once enough workers are idle, they all enter it
    TOGETHER    the members run the function as one group, and losing one sends all back to GATHERING
    REGROUPING  the members are on their way to the boundary between two steps of an `ElasticLoop`
    STEPPING    the members compute a step, which commits when every one has voted

A plain function only knows the first two. A loop's set-up, and the code after it, run as TOGETHER too.
"""

import enum
import math

from shoal._supervision import Failure
from shoal.train import _messages as m
from shoal.train._rules.actions import Action, Close, End, Kill, Log, Send
from shoal.train._rules.worker_table import State, Worker, WorkerTable

GRACE_S = 2.0  # to unwind the function
EXIT_GRACE_S = 5.0
NOTICE_S = 30.0  # to reach a checkpoint, or the boundary between two steps


class Phase(enum.Enum):
    GATHERING = enum.auto()
    TOGETHER = enum.auto()
    REGROUPING = enum.auto()
    STEPPING = enum.auto()
    ENDED = enum.auto()


class GroupState:
    def __init__(self, roster: WorkerTable) -> None:
        self.roster = roster
        self.now = 0.0
        self.phase = Phase.GATHERING
        self.generation = 0
        self.actions: list[Action] = []
        self.stop_by: float | None = None
        """Set once the run has been asked to stop."""
        self.failure: End | None = None
        """Set if it is stopping because it has failed."""
        self.save_owed = False
        """A worker was lost with a checkpoint unwritten."""
        # These describe the present generation.
        self.broken = False
        self.lost: set[int] = set()
        self.steady = False
        """Past start-up and recovery, so that `step_timeout_s` applies as given."""
        self.progress_at = 0.0
        self._open = False

    @property
    def in_loop(self) -> bool:
        return self.phase in (Phase.REGROUPING, Phase.STEPPING)

    @property
    def ended(self) -> bool:
        return self.phase is Phase.ENDED

    def begin(self, phase: Phase) -> None:
        """Start a generation with the roster's members."""
        self.phase, self.progress_at = phase, self.now
        self.generation += 1
        self._open, self.broken, self.steady, self.lost = True, False, False, set()
        for worker in self.roster.members.values():
            worker.stack = ""

    def give_up(self) -> None:
        """Break off the present generation."""
        if self.phase is Phase.TOGETHER:
            self.interrupt_all()
        elif self.in_loop and not self.broken:
            self.tell_members(m.Abort(self.generation, self.stop_by is not None))
            self.phase = Phase.REGROUPING
        self.broken = True

    def interrupt_all(self) -> None:
        self.phase = Phase.GATHERING
        for worker in self.roster.having(State.RUNNING, State.READY):
            worker.state, worker.answer_by = State.UNWINDING, self.now + GRACE_S
            self.actions.append(Send(worker.name, m.Interrupt()))

    def close(self) -> None:
        if self._open:
            self._open = False
            self.actions.append(Close(frozenset(self.lost)))

    def fail(self, reason: str, failure: Failure) -> None:
        """Save what can be saved, and then end with this failure. A run that is already stopping just stops."""
        if self.stop_by is None:
            self.failure, self.stop_by = End("failed", reason, failure), self.now + NOTICE_S

    def end(self, end: End) -> None:
        if not self.ended:
            self.close()
            self.phase = Phase.ENDED
            self.actions.append(end)

    def enter(self, worker: Worker) -> None:
        worker.state, worker.progress_at = State.RUNNING, self.now
        worker.holds, worker.raised_at, worker.joined, worker.returned = None, None, False, False

    def unseat(self, worker: Worker) -> None:
        assert worker.rank is not None
        del self.roster.members[worker.name]
        self.lost.add(worker.rank)

    def dismiss(self, worker: Worker) -> None:
        if worker.leave_by is not None:
            self.log("worker_left", f"{worker} has left.", worker)
        # One that has not said hello cannot hear.
        self.actions.append(Kill(worker.name) if worker.state is State.STARTING else Send(worker.name, m.Exit()))
        worker.state, worker.silent_by, worker.answer_by = State.LEAVING, math.inf, self.now + EXIT_GRACE_S
        self.roster.members.pop(worker.name, None)

    def tell_members(self, message: m.Message) -> None:
        self.actions += [Send(name, message) for name in self.roster.members]

    def log(
        self, event: str, text: str, worker: Worker | None = None, *, warning: bool = False, **fields: object
    ) -> None:
        about = {} if worker is None else {"worker": worker.name, "rank": worker.rank, "node": worker.node}
        self.actions.append(Log(event, text, warning, {**about, **fields}))
