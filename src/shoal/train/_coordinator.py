"""The rules of membership and commit. Events go in and actions come out: no clock, socket or file is here.

    GATHERING   nobody is in the function; once enough workers are idle, they all enter it
    TOGETHER    the members run the function as one group, and losing one sends all back to GATHERING
    REGROUPING  the members are on their way to the boundary between two steps of an `ElasticLoop`
    STEPPING    the members compute a step, which commits when every one has voted

A plain function only knows the first two. A loop's set-up, and the code after it, run as TOGETHER too.
"""

import enum
import math
from dataclasses import dataclass

from shoal.train import _messages as m
from shoal.train._actions import Acquire, Action, Close, End, Kill, Launch, Log, Regroup, Send
from shoal.train._budget import Failure, FailureBudget
from shoal.train._config import FailureConfig
from shoal.train._roster import Roster, State, Worker

GRACE_S = 2.0  # to unwind the function
EXIT_GRACE_S = 5.0
NOTICE_S = 30.0  # how long a plain function may take to reach a checkpoint after SIGTERM
_FIRST_BEAT_S = 30.0
_UNSTEADY_FACTOR = 10


class Phase(enum.Enum):
    GATHERING = enum.auto()
    TOGETHER = enum.auto()
    REGROUPING = enum.auto()
    STEPPING = enum.auto()
    ENDED = enum.auto()


_IN_LOOP = (Phase.REGROUPING, Phase.STEPPING)


@dataclass
class _Suspicion:
    """An error that a member's death may have caused. It counts once every member has shown it is alive."""

    failure: Failure
    culprit: Worker | None
    unheard: set[str]


class Coordinator:
    def __init__(self, roster: Roster, config: FailureConfig, *, has_checkpoint: bool = False) -> None:
        self.roster = roster
        self.phase = Phase.GATHERING
        self.generation = 0
        self.step = 0
        """The steps committed."""
        self.schedule: m.Schedule | None = None
        """Set once the function turns out to run an `ElasticLoop`."""
        self.stop_by: float | None = None
        self.starved = False
        self._config = config
        self._budget = FailureBudget(config.max_failures)
        self._has_checkpoint = has_checkpoint
        self._now = 0.0
        self._actions: list[Action] = []
        self._suspicion: _Suspicion | None = None
        self._saved_step = 0
        self._saved_at = 0.0
        self._save_owed = False
        # These describe the present generation.
        self._open = False
        self._broken = False
        self._lost: set[int] = set()
        self._votes: set[str] = set()
        self._joining: set[str] = set()
        self._steady = False
        self._progress_at = 0.0

    # Events. `clock` comes before them, and `advance` after.

    def clock(self, now: float) -> None:
        self._now = now

    def added(self, name: str, node: str) -> None:
        self.roster.add(Worker(name, node, self._now))
        self.starved = False

    def refused(self) -> None:
        # A worker on its way out may be about to free the room.
        self.starved = len(self.roster.staying()) < self.roster.minimum and not self.roster.having(State.LEAVING)

    def started(self, name: str) -> None:
        if (worker := self.roster.workers[name]).state is State.STARTING:
            worker.silent_by = self._now + max(self._config.heartbeat_timeout_s, _FIRST_BEAT_S)

    def noticed(self, name: str, seconds: float) -> None:
        worker = self.roster.workers[name]
        if worker.leave_by is None and worker.state is not State.LEAVING:
            self._log("worker_draining", f"{worker} has notice to leave.", worker)
        worker.leave_by = min(self._now + seconds, math.inf if worker.leave_by is None else worker.leave_by)

    def exited(self, name: str, failure: Failure | None) -> None:
        """A worker's process has gone. `failure` says how, and is None for a preemption."""
        worker = self.roster.workers[name]
        if worker.state is not State.LEAVING:
            self._lose(worker, failure)
        del self.roster.workers[name]

    def accepts(self, name: str) -> bool:
        """Whether to listen to this worker. Once it has been dismissed or evicted, nothing it says counts."""
        return name in self.roster.workers and self.roster.workers[name].state is not State.LEAVING

    def heard(self, name: str, message: m.ToController) -> None:
        worker = self.roster.workers[name]
        worker.silent_by = self._now + self._config.heartbeat_timeout_s
        member = name in self.roster.members
        match message:
            case m.Hello():
                worker.state = State.IDLE
            case m.Beat():
                self._on_beat(worker, message)
            case m.Notice():
                self.noticed(name, NOTICE_S)
            case m.Report(step=None) if member and not self._broken:
                self._progress(None)
                self._steady = self._steady or self.schedule is None
            case m.Ready() if worker.state is State.RUNNING:
                self._on_ready(worker, message)
            case m.Joined() if member:
                worker.joined = True
                self._joining.discard(name)
                self._steady, self._progress_at = not self._joining, self._now
            case m.Vote(step) if member and self.phase is Phase.STEPPING:
                self._votes.add(name)
                if len(self._votes) == len(self.roster.members):
                    self._commit(step)
            case m.Saved(step):
                worker.saves = max(worker.saves - 1, 0)
                self._saved_step = step  # even if it failed: trying the same step again would fail again
            case m.Ended(error):
                self._on_ended(worker, error)

    def restored(self, step: int) -> None:
        """The last `Regroup` starts from a checkpoint of this step."""
        self.step = self._saved_step = step
        self._saved_at = self._now

    def checkpointed(self) -> None:
        """A reported checkpoint is whole."""
        self._has_checkpoint = True
        if self.awaits_checkpoint:
            self._break()

    def rescale(self, minimum: int, maximum: int) -> None:
        self.roster.rescale(minimum, maximum)
        self.starved = False

    def stop(self) -> None:
        """Save what can be saved, and end."""
        if self.stop_by is None:
            savable = self._has_checkpoint or self.schedule is not None
            self.stop_by = self._now + (NOTICE_S if savable else GRACE_S)

    @property
    def awaits_checkpoint(self) -> bool:
        """Whether a plain function will be interrupted at its next checkpoint."""
        return (
            self.phase is Phase.TOGETHER
            and self.schedule is None
            and (
                self.stop_by is not None
                or any(worker.leave_by is not None for worker in self.roster.members.values())
                or any(worker.state is State.IDLE for worker in self.roster.outsiders())
            )
        )

    def advance(self, room: int) -> list[Action]:
        """What to do, given the events so far and how many more workers the cluster has room for."""
        for check in (self._check_deadlines, self._check_progress, self._judge, self._check_stop):
            if self.phase is not Phase.ENDED:
                check()
        if self.phase is not Phase.ENDED and self._suspicion is None:
            self._arrange(room)
        actions, self._actions = self._actions, []
        return actions

    # What workers say.

    def _on_beat(self, worker: Worker, beat: m.Beat) -> None:
        if beat.progress != worker.progress:
            worker.progress, worker.progress_at = beat.progress, self._now
            if worker.name in self.roster.members:
                self._progress_at = self._now
        if self._suspicion is not None and beat.probe == self.generation:
            self._suspicion.unheard.discard(worker.name)
            worker.stack = beat.stack

    def _on_ready(self, worker: Worker, ready: m.Ready) -> None:
        worker.state, worker.holds, worker.answer_by = State.READY, ready.holds, math.inf
        first, self.schedule = self.schedule is None, ready.schedule
        if first:
            self.phase = Phase.REGROUPING
            for member in list(self.roster.members.values()):
                if member.returned:
                    self._skipped_loop(member)
        elif ready.error is not None and self.phase in _IN_LOOP:
            self._suspect(Failure("crashed", f"A collective failed on {worker}: {ready.error}"), None)

    def _on_ended(self, worker: Worker, error: m.Raised | None) -> None:
        unwound = worker.state is State.UNWINDING
        worker.state, worker.answer_by, worker.saves = State.IDLE, math.inf, 0
        if unwound:
            return
        if error is not None:
            failure = Failure("raised", f"{worker} raised {error.type}: {error.message}", error, error.out_of_memory)
            if worker.name in self.roster.members:
                self._suspect(failure, worker)
                self._unseat(worker)
            else:
                self._charge(failure, worker)
        elif self.phase not in _IN_LOOP:
            worker.returned = True
        elif not worker.joined:
            self._skipped_loop(worker)
        elif self._broken:  # it broke out of the loop, and what the lost member did after the loop is unknown
            self._interrupt_all()
        else:
            worker.returned = True
            self._tell_members(m.EndLoop())
            self._leave_loop()

    def _commit(self, step: int) -> None:
        assert self.schedule is not None
        self._votes.clear()
        if step >= self.schedule.total_steps:
            self._tell_members(m.Commit())
            self._leave_loop()
            return
        self._progress(step)
        self.step = step + 1
        every, minutes = self.schedule.checkpoint_every, self.schedule.checkpoint_minutes
        save = self.step < self.schedule.total_steps and (  # the loop's end has a checkpoint of its own
            self._save_owed
            or (every is not None and self.step % every == 0)
            or (minutes is not None and self._now - self._saved_at >= minutes * 60)
        )
        members = list(self.roster.members.values())
        regroup = any(worker.leave_by is not None for worker in members) or bool(self.roster.having(State.READY))
        for worker in members:
            self._actions.append(Send(worker.name, m.Commit(save and worker.rank == 0, regroup)))
        if save:
            members[0].saves += 1
            self._saved_at, self._save_owed = self._now, False
        if regroup:
            self.phase = Phase.REGROUPING

    def _leave_loop(self) -> None:
        self.phase, self._steady, self._progress_at = Phase.TOGETHER, False, self._now
        for worker in self.roster.outsiders():
            self._dismiss(worker)

    def _progress(self, step: int | None) -> None:
        self._budget.progress(self._now, step)
        self._progress_at = self._now

    # Failures.

    def _lose(self, worker: Worker, failure: Failure | None) -> None:
        """Go on without a worker that has died, or that is about to be killed."""
        worker.state, worker.silent_by, worker.answer_by = State.LEAVING, math.inf, math.inf
        member = worker.name in self.roster.members
        self._save_owed |= worker.saves > 0
        if member and worker.returned:
            del self.roster.members[worker.name]
            return
        together = member and bool(self._lost) and self._suspicion is None
        if member:
            self._suspicion = None  # this explains it
            self._unseat(worker)
            self._break()
        if failure is None or worker.leave_by is not None or self.phase is Phase.ENDED:
            self._log("worker_left", f"{worker} has left.", worker)
            return
        failure = Failure(failure.kind, f"{worker} {failure.text}.", None, failure.out_of_memory)
        self._log("worker_lost", failure.text, worker, warning=True, out_of_memory=failure.out_of_memory)
        if failure.out_of_memory:
            self.roster.back_off()
        if not together and not self._budget.belongs_to_last(failure, self._now, worker.born):
            self._charge(failure, None)

    def _unseat(self, worker: Worker) -> None:
        assert worker.rank is not None
        del self.roster.members[worker.name]
        self._lost.add(worker.rank)

    def _suspect(self, failure: Failure, culprit: Worker | None, *, stacks: bool = False) -> None:
        if self._broken:
            return  # an aborted group makes its members fail
        self._tell_members(m.Probe(self.generation, stacks))
        self._suspicion = _Suspicion(failure, culprit, set(self.roster.members))
        self._break()

    def _judge(self) -> None:
        suspicion = self._suspicion
        if suspicion is None or any(self.accepts(name) for name in suspicion.unheard):
            return
        self._suspicion, failure = None, suspicion.failure
        stacks = "".join(
            f"\n{worker} was at:\n{worker.stack}" for worker in self.roster.members.values() if worker.stack
        )
        self._charge(
            Failure(failure.kind, failure.text + stacks, failure.raised, failure.out_of_memory),
            suspicion.culprit,
        )
        if failure.raised is None and self.phase is not Phase.ENDED:
            self._log("group_failed", failure.text, warning=True)

    def _charge(self, failure: Failure, culprit: Worker | None) -> None:
        if self.stop_by is not None or self.phase is Phase.ENDED:
            return
        if reason := self._budget.charge(failure, self._now):
            self._end(End("failed", reason, failure))
        elif culprit is not None:
            self._log("worker_failed", failure.text, culprit, warning=True)
            if self.accepts(culprit.name):
                self._dismiss(culprit)  # a fresh process, since this one may be what is wrong

    def _skipped_loop(self, worker: Worker) -> None:
        text = f"{worker} returned without running the ElasticLoop that the others run. Every worker must run it."
        self._end(End("failed", "Training failed.", Failure("crashed", text)))

    def _break(self) -> None:
        """Give up the present generation."""
        if self.phase is Phase.TOGETHER:
            self._interrupt_all()
        elif self.phase in _IN_LOOP and not self._broken:
            self._tell_members(m.Abort(self.generation))
            self.phase = Phase.REGROUPING
        self._broken = True

    def _interrupt_all(self) -> None:
        self.phase = Phase.GATHERING
        for worker in self.roster.having(State.RUNNING, State.READY):
            worker.state, worker.answer_by = State.UNWINDING, self._now + GRACE_S
            self._actions.append(Send(worker.name, m.Interrupt()))

    # The passing of time.

    def _check_deadlines(self) -> None:
        for worker in list(self.roster.workers.values()):
            if self._now >= worker.silent_by:
                text = f"was evicted after {self._config.heartbeat_timeout_s:g} s without a heartbeat"
                self._lose(worker, Failure("killed", text))
                self._actions.append(Kill(worker.name))
            elif self._now >= worker.answer_by:
                if worker.state is not State.LEAVING:
                    where = f" It was at:\n{worker.stack}" if worker.stack else ""
                    text = f"{worker} did not stop when told, and was evicted.{where}"
                    self._log("worker_evicted", text, worker, warning=bool(where), stack=worker.stack)
                    self.roster.members.pop(worker.name, None)
                    self._lost |= {worker.rank} if worker.joined and worker.rank is not None else set()
                    self._save_owed |= worker.saves > 0
                worker.state, worker.silent_by, worker.answer_by = State.LEAVING, math.inf, math.inf
                self._actions.append(Kill(worker.name))
            elif worker.leave_by is not None and self._now >= worker.leave_by and self.awaits_checkpoint:
                if worker.name in self.roster.members and not worker.returned:
                    self._break()

    def _check_progress(self) -> None:
        if (timeout := self._config.step_timeout_s) is None:
            return
        for newcomer in self.roster.outsiders():
            if newcomer.state is State.RUNNING and self._now - newcomer.progress_at >= timeout * _UNSTEADY_FACTOR:
                self._lose(newcomer, Failure("crashed", "was evicted for not reaching the loop in time"))
                self._actions.append(Kill(newcomer.name))
        running = [worker for worker in self.roster.members.values() if worker.state is State.RUNNING]
        timeout *= 1 if self._steady else _UNSTEADY_FACTOR
        if running and self._now - self._progress_at >= timeout:
            # Who holds up whom is unknown. Those that only wait for a peer answer the abort; the others go.
            self._progress_at, self._broken = self._now, self._suspicion is not None
            text = f"No progress was made for {timeout:g} s (step_timeout_s={self._config.step_timeout_s:g})."
            self._suspect(Failure("crashed", text), None, stacks=True)
            for worker in running:
                worker.answer_by = min(worker.answer_by, self._now + GRACE_S)

    def _check_stop(self) -> None:
        if self.stop_by is None:
            return
        saving = any(worker.saves for worker in self.roster.having(State.RUNNING, State.READY))
        nothing_to_save = self.phase is Phase.GATHERING or (self.phase in _IN_LOOP and not self._joined_any())
        if nothing_to_save or (self._now >= self.stop_by and not saving):
            self._end(End("stopped"))
        elif self.phase is Phase.STEPPING:
            self._break()

    # Putting groups together.

    def _arrange(self, room: int) -> None:
        roster = self.roster
        for worker in roster.outsiders():
            if worker.leave_by is not None and not worker.saves:
                self._dismiss(worker)
        if self.phase is Phase.TOGETHER and all(worker.returned for worker in roster.members.values()):
            self._end(End("finished"))
            return
        if self.phase is Phase.REGROUPING and not roster.having(State.RUNNING, State.READY):
            self.phase = Phase.GATHERING
        asked = self._ask_for_workers(room)
        if self.phase is Phase.GATHERING:
            self._gather(launch=not asked)
        elif self.phase is Phase.REGROUPING:
            self._regroup()
        if self.phase in _IN_LOOP and self.stop_by is None:
            for worker in roster.having(State.IDLE):
                worker.rank = None
                message = m.Enter(None, roster.provisional_placement(worker))
                self._enter(worker)
                self._actions.append(Launch({worker.name: message}, None))

    def _ask_for_workers(self, room: int) -> bool:
        after_loop = self.phase is Phase.TOGETHER and self.schedule is not None
        if after_loop or self.stop_by is not None:
            return False
        eager = self.phase is Phase.GATHERING or self.starved
        may_grow = self.schedule is not None or self._has_checkpoint
        if wanted := self.roster.shortfall(self._now, room, eager=eager, may_grow=may_grow):
            self._actions.append(Acquire(*wanted))
        return wanted is not None

    def _gather(self, *, launch: bool) -> None:
        roster = self.roster
        if roster.having(State.UNWINDING):
            return
        self._close()
        roster.members = {}
        for worker in roster.outsiders():
            if worker.leave_by is not None:
                self._dismiss(worker)
        idle = roster.having(State.IDLE)
        # Waiting for those that leave lets their replacements take part.
        if launch and len(idle) == len(roster.workers) >= roster.minimum:
            placements = roster.seat(idle, fill_gaps=True)
            self._begin(Phase.TOGETHER if self.schedule is None else Phase.REGROUPING)
            for worker in idle:
                self._enter(worker)
            messages = {name: m.Enter(self.generation, placement) for name, placement in placements.items()}
            self._actions.append(Launch(messages, self.generation))

    def _regroup(self) -> None:
        roster = self.roster
        if any(worker.state is not State.READY for worker in roster.members.values()):
            return
        self._close()
        ready = roster.having(State.READY)
        holders = [worker for worker in ready if worker.holds is not None and worker.name in roster.members]
        staying = [worker for worker in ready if worker.leave_by is None]
        saving = any(worker.saves for worker in ready)
        if holders and (self.stop_by is not None or self.starved or set(holders).isdisjoint(staying)):
            if not saving and self._saved_step != self.step:
                holders[0].saves += 1
                self._actions.append(Send(holders[0].name, m.Save()))
                return
            if saving:
                return
        if self.stop_by is not None:
            self._end(End("stopped"))
            return
        for worker in ready:
            if worker.leave_by is not None:
                roster.members.pop(worker.name, None)
                if not worker.saves:
                    self._dismiss(worker)
        if len(staying) >= roster.minimum:
            self._plan(staying, [worker for worker in holders if worker in staying])

    def _plan(self, workers: list[Worker], holders: list[Worker]) -> None:
        placements = self.roster.seat(workers, fill_gaps=False)
        self._begin(Phase.STEPPING)
        self._joining = set(placements)
        donor = holders[0].rank if holders else 0
        if len(holders) == len(workers):
            donor = None
        plans = {}
        for worker in self.roster.members.values():
            worker.state = State.RUNNING
            receives = worker not in holders and worker.rank != donor
            plans[worker.name] = m.Plan(self.generation, placements[worker.name], donor, receives)
        self._actions.append(Regroup(plans, self.generation, restore=not holders))

    def _begin(self, phase: Phase) -> None:
        self.phase, self._progress_at = phase, self._now
        self.generation += 1
        self._open, self._broken, self._steady = True, False, False
        self._lost, self._votes = set(), set()
        for worker in self.roster.members.values():
            worker.stack = ""

    def _close(self) -> None:
        if self._open:
            self._open = False
            self._actions.append(Close(frozenset(self._lost)))

    def _enter(self, worker: Worker) -> None:
        worker.state, worker.progress_at = State.RUNNING, self._now
        worker.holds, worker.joined, worker.returned = None, False, False

    def _dismiss(self, worker: Worker) -> None:
        if worker.leave_by is not None:
            self._log("worker_left", f"{worker} has left.", worker)
        # One that has not said hello cannot hear.
        self._actions.append(Kill(worker.name) if worker.state is State.STARTING else Send(worker.name, m.Exit()))
        worker.state, worker.silent_by, worker.answer_by = State.LEAVING, math.inf, self._now + EXIT_GRACE_S
        self.roster.members.pop(worker.name, None)

    def _end(self, end: End) -> None:
        if self.phase is not Phase.ENDED:
            self._close()
            self.phase = Phase.ENDED
            self._actions.append(end)

    def _joined_any(self) -> bool:
        return any(worker.joined for worker in self.roster.members.values())

    def _tell_members(self, message: m.Message) -> None:
        self._actions += [Send(name, message) for name in self.roster.members]

    def _log(
        self, event: str, text: str, worker: Worker | None = None, *, warning: bool = False, **fields: object
    ) -> None:
        about = {} if worker is None else {"worker": worker.name, "rank": worker.rank, "node": worker.node}
        self._actions.append(Log(event, text, warning, {**about, **fields}))
