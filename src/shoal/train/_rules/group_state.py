"""The state that the rules share: the group's phase and generation, and the actions that have been decided.

A *generation* is one group of workers with fixed ranks. Its workers are the *members*.
"""

import enum
import math
from collections.abc import Iterable
from typing import Any

from shoal._supervision import Failure, ProgressTimer
from shoal.train import _messages as m
from shoal.train._rules.actions import Action, Close, End, Kill, Log, Send
from shoal.train._rules.worker_table import State, Worker, WorkerTable

UNWIND_GRACE_S = 2.0
EXIT_GRACE_S = 5.0
NOTICE_S = 30.0  # to reach a checkpoint, or the boundary between two steps


class Phase(enum.Enum):
    GATHERING = enum.auto()  # No worker is in the function. Once enough are idle, they all call it.
    PLAIN = enum.auto()  # The members run a plain function, or code before or after a loop. A loss restarts it.
    REGROUPING = enum.auto()  # The members are on their way to the boundary between two steps of a loop.
    STEPPING = enum.auto()  # The members compute a step, which commits when all of them have voted.
    ENDED = enum.auto()


class GroupState:
    def __init__(self, table: WorkerTable, *, has_checkpoint: bool) -> None:
        self.table, self.has_checkpoint = table, has_checkpoint  # one that the function has reported
        self.now = 0.0
        self.actions: list[Action] = []
        self.phase = Phase.GATHERING
        self.generation = 0
        self.step = 0  # how many have been committed
        self.schedule: m.Schedule | None = None  # set once the function turns out to run an `ElasticLoop`
        self.ends_at: int | None = None  # set once a worker has called `finish`: after how many steps the loop ends
        self.starved = False  # The run is below its minimum, and the cluster has refused it more workers.
        self.stop_by: float | None = None  # set once the run is stopping
        self.stop_asked_at = math.inf
        self.failure: End | None = None  # set if it is stopping because it has failed
        self.save_owed = False  # A worker was lost before it had written its checkpoint.
        # The rest describe the present generation.
        self.aborted = False
        self.lost: set[int] = set()  # ranks
        self.progress = ProgressTimer()
        self.votes: dict[str, m.Checksum | None] = {}
        self.comparisons: dict[str, m.Checksum] = {}
        self.resharded: set[str] = set()
        self.joining: set[str] = set()  # the members that do not have the state yet
        self._open = False

    @property
    def in_loop(self) -> bool:
        return self.phase in (Phase.REGROUPING, Phase.STEPPING)

    @property
    def sharded(self) -> bool:
        return self.schedule is not None and self.schedule.unit is not None

    @property
    def stopping(self) -> bool:
        return self.stop_by is not None

    @property
    def ended(self) -> bool:
        return self.phase is Phase.ENDED

    def begin(self, phase: Phase, workers: Iterable[Worker], *, fill_gaps: bool = False) -> dict[str, m.Placement]:
        """Start a generation with these members. Returns their ranks, as `WorkerTable.assign_ranks` does."""
        placements = self.table.assign_ranks(workers, fill_gaps=fill_gaps)
        self.phase, self.progress = phase, ProgressTimer(self.now)
        self.generation += 1
        self._open, self.aborted, self.lost = True, False, set()
        self.votes, self.comparisons, self.resharded = {}, {}, set()
        for worker in self.table.members.values():
            worker.state, worker.hung_since = State.RUNNING, None
        return placements

    def abort(self, *, differs: bool = False) -> None:
        """Break off the present generation. `differs` is as in `Abort`."""
        if self.phase is Phase.PLAIN:
            self.interrupt_all()
        elif self.in_loop and not self.aborted:
            self.tell_members(m.Abort(self.generation, self.stopping, differs))
            self.phase = Phase.REGROUPING
        self.aborted = True

    def interrupt_all(self) -> None:
        """Have every worker leave the function."""
        self.phase = Phase.GATHERING
        for worker in self.table.in_state(State.RUNNING, State.READY):
            worker.state, worker.watchdog.kill_at = State.UNWINDING, self.now + UNWIND_GRACE_S
            self.actions.append(Send(worker.name, m.Interrupt()))

    def close(self) -> None:
        if self._open:
            self._open = False
            self.actions.append(Close(frozenset(self.lost)))

    def fail(self, failure: Failure, reason: str = "Training failed.") -> None:
        """Save what can be saved, and then end with this failure. A run that is already stopping just stops."""
        if not self.stopping:
            self.failure, self.stop_by = End("failed", reason, failure), self.now + NOTICE_S

    def end(self, end: End) -> None:
        if not self.ended:
            self.close()
            self.phase = Phase.ENDED
            self.actions.append(end)

    def mark_entering(self, worker: Worker) -> None:
        """The worker is about to call the function."""
        worker.state, worker.watchdog.progress.at = State.RUNNING, self.now
        worker.holds, worker.raised_at, worker.joined, worker.returned = None, None, False, False
        worker.outdated = False

    def mark_lost(self, member: Worker) -> None:
        assert member.rank is not None
        del self.table.members[member.name]
        self.lost.add(member.rank)

    def dismiss(self, worker: Worker) -> None:
        """Tell the worker to exit. One that has not connected yet cannot hear that, and is killed."""
        if worker.leave_by is not None:
            self.log("worker_left", f"{worker} has left.", worker)
        self.actions.append(Kill(worker.name) if worker.state is State.STARTING else Send(worker.name, m.Exit()))
        worker.state = State.LEAVING
        worker.watchdog.retire(kill_at=self.now + EXIT_GRACE_S)
        self.table.members.pop(worker.name, None)

    def tell_members(self, message: m.Message) -> None:
        self.actions += [Send(name, message) for name in self.table.members]

    def log(self, event: str, text: str, worker: Worker | None = None, *, warning: bool = False, **fields: Any) -> None:
        about = {} if worker is None else {"worker": worker.name, "rank": worker.rank, "node": worker.node}
        step = {} if self.schedule is None else {"step": self.step}  # It may commit before the event is written.
        self.actions.append(Log(event, text, warning, {**step, **about, **fields}))
