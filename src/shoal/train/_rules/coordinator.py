"""Takes a run's events and returns the controller's actions. It decides when a step commits and when the run ends.

`MembershipRules` decides who is in the group, `FailureRules` what has failed, `CorruptionRules` whose state is wrong,
`SaveRules` what is stored, and `FinishRules` how a loop ends early.
"""

import math

import msgspec

from shoal._supervision import Failure, Position, ProgressTimer, Raised, Watchdog
from shoal.train import _messages as m
from shoal.train._config import FailureConfig
from shoal.train._rules.actions import Action, End, Send
from shoal.train._rules.corruption import CorruptionRules
from shoal.train._rules.failures import FailureRules
from shoal.train._rules.finishing import FinishRules
from shoal.train._rules.group_state import NOTICE_S, UNWIND_GRACE_S, GroupState, Phase
from shoal.train._rules.membership import MembershipRules
from shoal.train._rules.saving import SaveRules
from shoal.train._rules.shard_holders import shard_sources
from shoal.train._rules.worker_table import State, Worker, WorkerTable


class Coordinator:
    """Set `group.now`, pass on the events, and then call `advance`."""

    def __init__(self, table: WorkerTable, config: FailureConfig, *, has_checkpoint: bool = False) -> None:
        self.table = table
        self.group = GroupState(table, has_checkpoint=has_checkpoint)
        self.saves = SaveRules(self.group)
        self.failures = FailureRules(self.group, config)
        self.corruption = CorruptionRules(self.group, self.failures)
        self._position = Position()
        self._finishing = FinishRules(self.group)
        self.membership = MembershipRules(self.group, self.saves)

    def added(self, workers: list[tuple[str, str, Watchdog]]) -> None:
        """These workers have been started. Each comes as its name, its node and its watchdog."""
        self.table.add(Worker(name, node, self.group.now, watchdog) for name, node, watchdog in workers)
        self.group.starved = False

    def refused(self) -> None:
        """The cluster had no room. That starves the run only if no worker on its way out is about to free some."""
        self.group.starved = len(self.table.staying()) < self.table.minimum and not self.table.in_state(State.LEAVING)

    def noticed(self, name: str, seconds: float) -> None:
        """The worker has notice to leave within that time."""
        worker = self.table.workers[name]
        if worker.leave_by is None and worker.state is not State.LEAVING:
            self.group.log("worker_draining", f"{worker} has notice to leave.", worker)
        worker.noticed_at = min(worker.noticed_at, self.group.now)
        worker.leave_by = min(self.group.now + seconds, math.inf if worker.leave_by is None else worker.leave_by)

    def exited(self, name: str, failure: Failure | None) -> None:
        """A worker's process has gone. `failure` says how, and is None for a preemption."""
        if self.table.listens_to(name):
            self.failures.lose(self.table.workers[name], failure)
        del self.table.workers[name]

    def heard(self, name: str, message: m.ToController) -> None:
        group, worker = self.group, self.table.workers[name]
        member = name in self.table.members
        match message:  # The messages of every step come first, for speed.
            case m.Vote() if member and group.phase is Phase.STEPPING:
                group.votes[name] = message.checksum
                if len(group.votes) == len(self.table.members):
                    checksums, group.votes = {name: one for name, one in group.votes.items() if one}, {}
                    if self.corruption.accept(checksums, may_align=True):
                        self._commit(message.step)
            case m.Report():
                worker.retrying = False
                if message.step is None and member and not group.aborted:
                    self._on_report(worker, message)
            case m.Hello():
                worker.state = State.IDLE
            case m.Beat():
                self.failures.beat(worker, message.pulse)
            case m.Alive(probe):
                self.failures.answered(worker, probe)
            case m.Notice():
                self.noticed(name, NOTICE_S)
            case m.Ready() if worker.state is State.RUNNING:
                self._on_ready(worker, message)
            case m.Joined(shards) if member:
                worker.joined, worker.holds, worker.shards, worker.outdated = True, group.step, shards, False
                group.joining.discard(name)
                group.progress = ProgressTimer(group.now, steady=not group.joining)
            case m.Resharded() if member and group.in_loop and not group.aborted:
                group.resharded.add(name)
                if len(group.resharded) == len(self.table.members):
                    group.resharded.clear()
                    group.tell_members(m.DropOldShards())
            case m.Copies(shards):
                worker.shards = msgspec.structs.replace(worker.shards, copies=shards)
            case m.Compare(checksum) if member and group.in_loop and not group.aborted:
                group.comparisons[name] = checksum
                if len(group.comparisons) == len(self.table.members):
                    checksums, group.comparisons = group.comparisons, {}
                    if self.corruption.accept(checksums, may_align=False):
                        group.tell_members(m.Commit())
            case m.ComputedNaN():
                self.corruption.computed_nan(worker, message)
            case m.Slow(pace, lost_s):
                text = f"{worker} takes {pace:g} times as long as the others, and is dealt less of each step."
                group.log("worker_slow", text, worker, cause="slow", pace=pace, lost_s=round(lost_s, 3))
            case m.Left() if member:
                group.progress = ProgressTimer(group.now)
                self._finishing.left(name)
            case m.Finish(steps) if member:
                self._finishing.asked(name, steps)
            case m.Finishing() if member and group.phase is Phase.STEPPING:
                group.progress = ProgressTimer(group.now)  # The last save may take long.
                self._finishing.arrived(name)
            case m.Saved() | m.Retrying():
                self.saves.heard(worker, message)
            case m.Ended(error, holds, shards, spoiled):
                self.saves.nothing_to_save |= spoiled
                if holds is not None and not worker.outdated:
                    worker.raised_at, worker.holds, worker.shards = holds, holds, shards
                self._on_ended(worker, error)

    def checkpointed(self, *, whole: bool = True) -> None:
        """A reported checkpoint has been published. The function is only interrupted at one that is `whole`."""
        self.group.has_checkpoint, self.saves.write_error = True, None
        self._position.checkpointed()
        if whole and self.awaits_checkpoint:
            self.group.abort()

    def rescale(self, minimum: int, maximum: int) -> None:
        self.table.rescale(minimum, maximum)
        self.group.starved = False

    def stop(self) -> None:
        """Save what can be saved, and end."""
        if not (group := self.group).stopping:
            savable = group.has_checkpoint or group.schedule is not None
            group.stop_asked_at = group.now
            group.stop_by = group.now + (NOTICE_S if savable else UNWIND_GRACE_S)
            self.saves.nothing_to_save = not shard_sources(list(self.table.members.values()))

    @property
    def awaits_checkpoint(self) -> bool:
        """Whether a plain function will be interrupted at its next checkpoint, to stop, to shrink or to grow."""
        if self.group.phase is not Phase.PLAIN or self.group.schedule is not None:
            return False
        return (
            self.group.stopping
            or any(worker.leave_by is not None for worker in self.table.members.values())
            or any(worker.state is State.IDLE for worker in self.table.non_members())
        )

    def advance(self, room: int) -> list[Action]:
        """What to do, given the events so far and how many more workers the cluster has room for."""
        group = self.group
        self.failures.check()
        self._check_notices()
        self.saves.check_notices()
        self._finishing.check()
        self._check_stop()
        if not self.failures.undecided:
            if group.phase is Phase.PLAIN and all(worker.returned for worker in self.table.members.values()):
                group.end(self.saves.checked_end(End("finished")))
            if not (group.ended or group.stopping):
                self.membership.advance(room)
        actions, group.actions = group.actions, []
        return actions

    def _on_report(self, worker: Worker, report: m.Report) -> None:
        if self.group.schedule is not None:  # Only steps take a loop further.
            self.failures.progressed(-1)
            return
        self._position.call_began(self.group.generation)
        if report.resumed:
            self._position.resumed(worker.name)
        for step in self._position.reported(report.metrics, worker.name):
            self.failures.progressed(step)
        self.group.progress.steady = True

    def _on_ready(self, worker: Worker, ready: m.Ready) -> None:
        group = self.group
        worker.state, worker.watchdog.kill_at = State.READY, math.inf
        worker.holds, worker.shards = None if worker.outdated else ready.holds, ready.shards
        is_first, group.schedule = group.schedule is None, ready.schedule
        if is_first:
            group.phase = Phase.REGROUPING
            self.failures.loop_found()
            if refusal := self.table.require_multiples(ready.schedule.unit or 1):
                group.fail(Failure("crashed", refusal))
            for member in self.table.members.values():
                if member.returned:
                    self._skipped_loop(member)
        elif ready.error is not None and group.in_loop:
            self.failures.suspect(Failure("crashed", f"A collective failed on {worker}: {ready.error}"))
        elif group.phase is Phase.STEPPING and worker.name in self.table.members:  # It has left the step to save.
            group.abort()

    def _on_ended(self, worker: Worker, error: Raised | None) -> None:
        was_interrupted = worker.state is State.UNWINDING
        worker.state, worker.watchdog.kill_at, worker.pending_saves, worker.retrying = State.IDLE, math.inf, 0, False
        if was_interrupted:
            return
        if error is not None:
            self.failures.raised(worker, error)
        elif not self.group.in_loop:
            worker.returned = True
        elif not worker.joined:
            self._skipped_loop(worker)
        elif self.group.aborted:  # It broke out of the loop, and what the lost member did after the loop is unknown.
            self.group.interrupt_all()
        else:
            worker.returned = True
            self.group.tell_members(m.EndLoop())
            self._leave_loop()

    def _commit(self, step: int) -> None:
        group = self.group
        assert group.schedule is not None
        if step >= group.schedule.total_steps:
            group.tell_members(m.Commit())
            self._leave_loop()
            return
        self.failures.progressed(step)
        group.step = step + 1
        members = list(self.table.members.values())
        for worker in members:
            worker.copied_from = None
        grows = len(self.table.in_state(State.READY)) >= self.table.unit
        regroup = grows or group.stopping or any(one.leave_by is not None or one.outdated for one in members)
        if writers := shard_sources(members) if self.saves.is_due(group.schedule) else {}:
            self.saves.ordered(writers)
        compare = bool(writers) and len(members) > members[0].shards.of
        group.actions += [Send(worker.name, m.Commit(worker in writers, regroup, compare)) for worker in members]
        if regroup:
            group.phase = Phase.REGROUPING

    def _leave_loop(self) -> None:
        self.group.phase, self.group.progress = Phase.PLAIN, ProgressTimer(self.group.now)
        for worker in self.table.non_members():
            self.group.dismiss(worker)

    def _skipped_loop(self, worker: Worker) -> None:
        text = f"{worker} returned without running the ElasticLoop that the others run. Every worker must run it."
        self.group.fail(Failure("crashed", text))

    def _check_notices(self) -> None:
        """Interrupt a plain function that has not reached a checkpoint by the time that a worker must leave."""
        leaving = [w.leave_by for w in self.table.members.values() if w.leave_by is not None and not w.returned]
        if self.group.now >= min(leaving, default=math.inf) and self.awaits_checkpoint:
            self.group.abort()

    def _check_stop(self) -> None:
        """A run that is stopping brings its members to a point at which they can save, has them save, and ends."""
        group = self.group
        if group.stop_by is None or group.ended or self._awaits_members(group.stop_by):
            return
        ready = [worker for worker in self.table.members.values() if worker.state is State.READY]
        raised = [worker for worker in self.table.in_state(State.IDLE) if worker.raised_at == group.step]
        group.close()
        if not self.saves.save_now(shard_sources([*ready, *raised])):
            group.end(self.saves.checked_end(group.failure or End("stopped")))

    def _awaits_members(self, deadline: float) -> bool:
        group, members = self.group, self.table.members.values()
        running = [worker for worker in members if worker.state is State.RUNNING]
        if group.phase is Phase.PLAIN:
            if group.failure is not None and group.schedule is None:
                return False
            return group.now < deadline or any(worker.retrying for worker in running)
        if not (group.in_loop and any(worker.joined or worker.holds is not None for worker in members)):
            return False
        # An abort would lose shards that are on the move, or in use in the loop's body.
        awaits_commit = group.sharded and (group.joining or group.now < deadline - NOTICE_S / 2)
        if group.phase is Phase.STEPPING and not awaits_commit:
            group.abort()
        # After the deadline, only workers that still make progress, as in a long save, are waited for.
        return any(group.now < max(deadline, worker.watchdog.progress.at + NOTICE_S) for worker in running)
