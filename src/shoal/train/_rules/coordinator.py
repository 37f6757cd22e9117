"""The rules of membership and commit. Events go in and actions come out: no clock, socket or file is here.

`GroupState` holds the phase and the generation, `Supervisor` decides what has failed, and `Saves` what is stored.
"""

import math
from collections.abc import Mapping

from shoal._supervision import Failure, Raised
from shoal.train import _messages as m
from shoal.train._config import FailureConfig
from shoal.train._rules.actions import Acquire, Action, End, Launch, Regroup, Send
from shoal.train._rules.group_state import GRACE_S, NOTICE_S, GroupState, Phase
from shoal.train._rules.saving import Saves
from shoal.train._rules.shard_holders import holders_of, parking, sources
from shoal.train._rules.supervisor import Supervisor
from shoal.train._rules.worker_table import State, Worker, WorkerTable


class Coordinator:
    def __init__(self, roster: WorkerTable, config: FailureConfig, *, has_checkpoint: bool = False) -> None:
        self.roster = roster
        self.group = GroupState(roster)
        self.step = 0
        """The steps committed."""
        self.schedule: m.Schedule | None = None
        """Set once the function turns out to run an `ElasticLoop`."""
        self.starved = False
        self.saves = Saves(self.group)
        self._supervisor = Supervisor(self.group, config)
        self._has_checkpoint = has_checkpoint
        self._votes: set[str] = set()
        self._joining: set[str] = set()

    # Events. `clock` comes before them, and `advance` after.

    def clock(self, now: float) -> None:
        self.group.now = now

    def added(self, nodes: Mapping[str, str]) -> None:
        self.roster.add(Worker(name, node, self.group.now) for name, node in nodes.items())
        self.starved = False

    def refused(self) -> None:
        # A worker on its way out may be about to free the room.
        self.starved = len(self.roster.staying()) < self.roster.minimum and not self.roster.having(State.LEAVING)

    def started(self, name: str) -> None:
        if (worker := self.roster.workers[name]).state is State.STARTING:
            self._supervisor.started(worker)

    def noticed(self, name: str, seconds: float) -> None:
        worker = self.roster.workers[name]
        if worker.leave_by is None and worker.state is not State.LEAVING:
            self.group.log("worker_draining", f"{worker} has notice to leave.", worker)
        worker.leave_by = min(self.group.now + seconds, math.inf if worker.leave_by is None else worker.leave_by)

    def exited(self, name: str, failure: Failure | None) -> None:
        """A worker's process has gone. `failure` says how, and is None for a preemption."""
        worker = self.roster.workers[name]
        if worker.state is not State.LEAVING:
            self._supervisor.lose(worker, failure)
        del self.roster.workers[name]

    def heard(self, name: str, message: m.ToController) -> None:
        group, worker = self.group, self.roster.workers[name]
        self._supervisor.heard(worker)
        member = name in self.roster.members
        match message:  # those of every step come first
            case m.Vote() if member and group.phase is Phase.STEPPING:
                self._votes.add(name)
                if len(self._votes) == len(self.roster.members):
                    self._commit(message.step)
            case m.Report():
                worker.retrying = False
                if message.step is None and member and not group.broken:
                    self._supervisor.progress(None)
                    group.steady |= self.schedule is None
            case m.Hello():
                worker.state = State.IDLE
            case m.Beat():
                self._supervisor.beat(worker, message)
            case m.Notice():
                self.noticed(name, NOTICE_S)
            case m.Ready() if worker.state is State.RUNNING:
                self._on_ready(worker, message)
            case m.Joined(shards) if member:
                worker.joined, worker.holds, worker.shards = True, self.step, shards
                self._joining.discard(name)
                group.steady, group.progress_at = not self._joining, group.now
            case m.Left() if member:
                group.steady, group.progress_at = False, group.now
            case m.Saved() | m.Retrying():
                self.saves.heard(worker, message)
            case m.Ended(error, holds, shards, spoiled):
                self.saves.excused |= spoiled
                if holds is not None:
                    worker.raised_at, worker.holds, worker.shards = holds, holds, shards
                self._on_ended(worker, error)

    def restored(self, step: int) -> None:
        """The last `Regroup` starts from a checkpoint of this step."""
        self.step = step
        self.saves.restored(step)

    def checkpointed(self, *, whole: bool = True) -> None:
        """A reported checkpoint is published. Unless it is known to be `whole`, the function is left to go on."""
        self._has_checkpoint = True
        self.saves.reported()
        if whole and self.awaits_checkpoint:
            self.group.give_up()

    def doubt_checkpoint(self) -> None:
        """The latest reported checkpoint may lack a lost rank's files."""
        self._supervisor.doubts_checkpoint = True

    def holding_reports(self) -> None:
        """Workers wait in `report` at the controller's wish, so that is no lack of progress."""
        self.group.progress_at = self.group.now

    def rescale(self, minimum: int, maximum: int) -> None:
        self.roster.rescale(minimum, maximum)
        self.starved = False

    def stop(self) -> None:
        """Save what can be saved, and end."""
        if self.group.stop_by is None:
            savable = self._has_checkpoint or self.schedule is not None
            self.group.stop_by = self.group.now + (NOTICE_S if savable else GRACE_S)
            self.saves.excused = not sources(list(self.roster.members.values()))

    @property
    def stopping(self) -> bool:
        return self.group.stop_by is not None

    @property
    def awaits_checkpoint(self) -> bool:
        """Whether a plain function will be interrupted at its next checkpoint."""
        return (
            self.group.phase is Phase.TOGETHER
            and self.schedule is None
            and (
                self.stopping
                or any(worker.leave_by is not None for worker in self.roster.members.values())
                or any(worker.state is State.IDLE for worker in self.roster.outsiders())
            )
        )

    @property
    def needed(self) -> int:
        """The fewest workers, in all, with which the run can go on. 0 once it is ending."""
        return self.roster.minimum if self._hires else 0

    @property
    def wanted(self) -> tuple[int, int]:
        """The fewest more workers that would be of use, and the most."""
        if not self._hires:
            return 0, 0
        have = len(self.roster.staying())
        most = self.roster.maximum if self._is_eager or self._may_grow else self.roster.minimum
        return max(self.roster.minimum - have, 1), max(most - have, 0)

    def advance(self, room: int) -> list[Action]:
        """What to do, given the events so far and how many more workers the cluster has room for."""
        self._supervisor.check()
        self._check_notices()
        self._check_stop()
        if not self.group.ended and not self._supervisor.undecided:
            self._arrange(room)
        actions, self.group.actions = self.group.actions, []
        return actions

    # What workers say.

    def _on_ready(self, worker: Worker, ready: m.Ready) -> None:
        worker.state, worker.holds, worker.answer_by = State.READY, ready.holds, math.inf
        worker.shards = ready.shards
        first, self.schedule = self.schedule is None, ready.schedule
        if first:
            self.group.phase = Phase.REGROUPING
            if refusal := self.roster.require_multiples(ready.schedule.unit or 1):
                self.group.fail("Training failed.", Failure("crashed", refusal))
            for member in list(self.roster.members.values()):
                if member.returned:
                    self._skipped_loop(member)
        elif ready.error is not None and self.group.in_loop:
            self._supervisor.suspect(Failure("crashed", f"A collective failed on {worker}: {ready.error}"))

    def _on_ended(self, worker: Worker, error: Raised | None) -> None:
        unwound = worker.state is State.UNWINDING
        worker.state, worker.answer_by, worker.saves, worker.retrying = State.IDLE, math.inf, 0, False
        if unwound:
            return
        if error is not None:
            self._supervisor.raised(worker, error)
        elif not self.group.in_loop:
            worker.returned = True
        elif not worker.joined:
            self._skipped_loop(worker)
        elif self.group.broken:  # it broke out of the loop, and what the lost member did after the loop is unknown
            self.group.interrupt_all()
        else:
            worker.returned = True
            self.group.tell_members(m.EndLoop())
            self._leave_loop()

    def _commit(self, step: int) -> None:
        assert self.schedule is not None
        group = self.group
        self._votes.clear()
        if step >= self.schedule.total_steps:
            group.tell_members(m.Commit())
            self._leave_loop()
            return
        self._supervisor.progress(step)
        self.step = step + 1
        members = list(self.roster.members.values())
        grows = len(self.roster.having(State.READY)) >= self.roster.unit
        regroup = grows or self.stopping or any(worker.leave_by is not None for worker in members)
        if writers := sources(members) if self.saves.is_due(self.step, self.schedule) else {}:
            self.saves.order(writers)
        group.actions += [Send(worker.name, m.Commit(worker in writers, regroup)) for worker in members]
        if regroup:
            group.phase = Phase.REGROUPING

    def _leave_loop(self) -> None:
        group = self.group
        group.phase, group.steady, group.progress_at = Phase.TOGETHER, False, group.now
        for worker in self.roster.outsiders():
            group.dismiss(worker)

    def _skipped_loop(self, worker: Worker) -> None:
        text = f"{worker} returned without running the ElasticLoop that the others run. Every worker must run it."
        self.group.fail("Training failed.", Failure("crashed", text))

    # The passing of time.

    def _check_notices(self) -> None:
        """Interrupt a plain function that has not reached a checkpoint by the time that a worker must leave."""
        leaving = [w.leave_by for w in self.roster.members.values() if w.leave_by is not None and not w.returned]
        if self.group.now >= min(leaving, default=math.inf) and self.awaits_checkpoint:
            self.group.give_up()

    # Ending.

    def _check_stop(self) -> None:
        group = self.group
        if group.stop_by is None or group.ended or self._awaits_members(group.stop_by):
            return
        ready = [worker for worker in self.roster.members.values() if worker.state is State.READY]
        raised = [worker for worker in self.roster.having(State.IDLE) if worker.raised_at == self.step]
        group.close()
        if not self.saves.save_now(self.step, sources([*ready, *raised])):
            group.end(self.saves.verdict(self.step, group.failure or End("stopped")))

    def _awaits_members(self, deadline: float) -> bool:
        """In a run that is stopping, whether some have yet to reach a point at which they can save."""
        group, members = self.group, self.roster.members.values()
        running = [worker for worker in members if worker.state is State.RUNNING]
        if group.phase is Phase.TOGETHER:
            if group.failure is not None and self.schedule is None:
                return False
            return group.now < deadline or any(worker.retrying for worker in running)
        if not (group.in_loop and any(worker.joined or worker.holds is not None for worker in members)):
            return False
        # An abort would lose shards that are on the move, or in use in the loop's body.
        awaits_commit = self._sharded and (self._joining or group.now < deadline - NOTICE_S / 2)
        if group.phase is Phase.STEPPING and not awaits_commit:
            group.give_up()
        # After the deadline, only those that are at work, as in a long save, are still waited for.
        return any(group.now < max(deadline, worker.progress_at + NOTICE_S) for worker in running)

    # Putting groups together.

    def _arrange(self, room: int) -> None:
        group, roster = self.group, self.roster
        if group.phase is Phase.TOGETHER and all(worker.returned for worker in roster.members.values()):
            group.end(self.saves.verdict(self.step, End("finished")))
        if group.ended or self.stopping:
            return
        for worker in roster.outsiders():
            if worker.leave_by is not None and not worker.saves:
                group.dismiss(worker)
        if group.phase is Phase.REGROUPING and not roster.having(State.RUNNING, State.READY):
            group.phase = Phase.GATHERING
        asked = self._ask_for_workers(room)
        if group.phase is Phase.GATHERING:
            self._gather(launch=not asked)
        elif group.phase is Phase.REGROUPING:
            self._regroup()
        if group.in_loop and not self.stopping:
            for worker, placement in roster.provisional_placements(roster.having(State.IDLE)):
                worker.rank = None
                group.enter(worker)
                group.actions.append(Launch({worker.name: m.Enter(None, placement)}, None))

    @property
    def _hires(self) -> bool:
        after_loop = self.group.phase is Phase.TOGETHER and self.schedule is not None
        return not (after_loop or self.stopping)

    @property
    def _sharded(self) -> bool:
        return self.schedule is not None and self.schedule.unit is not None

    @property
    def _is_eager(self) -> bool:
        return self.group.phase is Phase.GATHERING or self.starved

    @property
    def _may_grow(self) -> bool:
        return self.schedule is not None or self._has_checkpoint

    def _ask_for_workers(self, room: int) -> bool:
        if not self._hires:
            return False
        if wanted := self.roster.shortfall(self.group.now, room, eager=self._is_eager, may_grow=self._may_grow):
            self.group.actions.append(Acquire(*wanted))
        return wanted is not None

    def _gather(self, *, launch: bool) -> None:
        group, roster = self.group, self.roster
        if roster.having(State.UNWINDING):
            return
        group.close()
        roster.members = {}
        for worker in roster.outsiders():
            if worker.leave_by is not None:
                group.dismiss(worker)
        idle = roster.having(State.IDLE)
        # Waiting for those that leave lets their replacements take part.
        if launch and len(idle) == len(roster.workers) >= roster.minimum:
            placements = roster.seat(idle, fill_gaps=True)
            group.begin(Phase.TOGETHER if self.schedule is None else Phase.REGROUPING)
            for worker in idle:
                group.enter(worker)
            messages = {name: m.Enter(group.generation, placement) for name, placement in placements.items()}
            group.actions.append(Launch(messages, group.generation))

    def _regroup(self) -> None:
        group, roster = self.group, self.roster
        if any(worker.state is not State.READY for worker in roster.members.values()):
            return
        group.close()
        ready = roster.having(State.READY)
        members = list(roster.members.values())
        staying = [worker for worker in ready if worker.leave_by is None]
        enough = len(seated := roster.seatable(staying)) >= roster.minimum
        whole = sources(members)
        stay = set(seated if enough else staying)
        kept = sources([worker for worker in members if worker in stay])
        hand_overs = bool(whole) and not kept and enough and self._sharded
        if whole and (self.starved or not (kept or hand_overs)):
            saving = self.saves.keep_trying(self.step, whole)
            if saving or self.stopping or not (kept or hand_overs or self.saves.is_stored(self.step)):
                return  # workers with notice stay for as long as they have the only copy
        if self._sharded and not whole and any(worker.saves for worker in ready):
            return  # the checkpoint that they are writing may yet be whole
        if hand_overs:
            self._park(whole, seated)
        else:
            for worker in ready:
                if worker.leave_by is not None:
                    roster.members.pop(worker.name, None)
                    if not worker.saves:
                        group.dismiss(worker)
            if enough:
                self._plan(seated, kept)

    def _park(self, whole: dict[Worker, list[int]], seated: list[Worker]) -> None:
        """Pieces that only those without a seat have move to those with one, in a generation of its own."""
        takes, layout = parking(whole, seated), next(iter(whole)).shards.layout
        placements = self.roster.seat(dict.fromkeys([*seated, *whole]), fill_gaps=False)
        self.group.begin(Phase.REGROUPING)
        plans = {}
        for worker in self.roster.members.values():
            worker.state, hand_overs = State.RUNNING, takes.get(worker, [])
            plans[worker.name] = m.Plan(
                self.group.generation, placements[worker.name], layout=layout, hand_overs=hand_overs
            )
        self.group.actions.append(Regroup(plans, self.group.generation, restore=False))

    def _plan(self, workers: list[Worker], kept: dict[Worker, list[int]]) -> None:
        group, first = self.group, next(iter(kept), None)
        layout = None if first is None else first.shards.layout
        members = [worker for worker in workers if worker.name in self.roster.members]
        holders = set(() if layout is None else holders_of(layout, members))
        placements = self.roster.seat(workers, fill_gaps=False)
        group.begin(Phase.STEPPING)
        self._votes, self._joining = set(), set(placements)
        donor = None if len(holders) == len(workers) else 0 if first is None else first.rank
        plans = {}
        for worker in self.roster.members.values():
            worker.state = State.RUNNING
            receives = worker not in holders and worker.rank != donor
            plans[worker.name] = m.Plan(group.generation, placements[worker.name], donor, receives, layout=layout)
        group.actions.append(Regroup(plans, group.generation, restore=not kept))
