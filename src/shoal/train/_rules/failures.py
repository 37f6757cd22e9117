"""The rules of failure: when a worker is evicted, whose fault an error is, and what counts against the budget."""

import dataclasses
from collections import Counter

from shoal._supervision import (
    Failure,
    FailureBudget,
    HangLimit,
    NodeHealth,
    ProgressTimer,
    Pulse,
    Raised,
    bad_node_fields,
    pause_after,
)
from shoal.train import _messages as m
from shoal.train._config import FailureConfig
from shoal.train._rules.actions import Kill, Reject
from shoal.train._rules.group_state import UNWIND_GRACE_S, GroupState, Phase
from shoal.train._rules.worker_table import State, Worker

_REMINDER_S = 60.0


@dataclasses.dataclass
class _Suspicion:
    """An error that a member's death may have caused. It counts once every member has shown that it is alive."""

    failure: Failure
    raiser: Worker | None
    unheard: set[str]


class FailureRules:
    def __init__(self, group: GroupState, config: FailureConfig) -> None:
        self._group, self._table, self._config = group, group.table, config
        self._budget = FailureBudget(config.max_failures)
        self._limit = HangLimit(config.step_timeout_s)
        self._suspicion: _Suspicion | None = None
        self._reminded_at = 0.0
        self._nodes = NodeHealth()
        self._working_generation = 0  # the last that has made progress
        self._failed_newcomers = 0  # in a row
        self.doubts_checkpoint = False
        """The latest checkpoint may lack a lost rank's files. Until there is progress, a missing file is its fault."""

    @property
    def undecided(self) -> bool:
        """Whether it is still unknown if an error counts."""
        return self._suspicion is not None

    def nodes_to_avoid(self) -> tuple[frozenset[str], frozenset[str]]:
        """The arguments of `Claim.avoid`. A run below its minimum takes any node in the end."""
        barred = self._nodes.barred(self._group.now)
        is_short = barred and len(self._table.staying()) < self._table.minimum
        return frozenset() if is_short else barred, self._nodes.last_resort()

    def loop_found(self) -> None:
        """A loop tells of each micro-batch, so a hang shows even in its first step."""
        self._limit.got_further()

    def beat(self, worker: Worker, pulse: Pulse) -> None:
        if worker.watchdog.beat(pulse, self._limit):
            worker.watchdog.progress.at = self._group.now
            if worker.name in self._table.members:
                self._restart_timer()

    def answered(self, worker: Worker, probe: int) -> None:
        if self._suspicion is not None and probe == self._group.generation:
            self._suspicion.unheard.discard(worker.name)

    def progressed(self, step: int | None) -> None:
        """A step has been committed, or a report made. `step` is as for `FailureBudget.progress`."""
        if self._budget.progress(self._group.now, step):
            self._limit.got_further()
        self.doubts_checkpoint = False
        self._restart_timer()
        if self._working_generation != self._group.generation:
            self._working_generation = self._group.generation
            for worker in self._table.members.values():
                self._nodes.worked(worker.node, worker.started_at)
                self._failed_newcomers *= worker.has_worked
                worker.has_worked = True

    def _restart_timer(self) -> None:
        group = self._group
        if group.aborted:  # The silence was a fault's, so the limit must not learn from it.
            group.progress.at = group.now
        else:
            self._limit.restart(group.progress, group.now)

    def raised(self, worker: Worker, error: Raised) -> None:
        failure = Failure("raised", f"{worker} raised {error}", error, worker=worker.name)
        if worker.name in self._table.members:
            self.suspect(failure, worker)
            self._group.mark_lost(worker)
        else:
            self._charge(failure, worker)

    def suspect(self, failure: Failure, raiser: Worker | None = None) -> None:
        """Abort the generation, and ask every member whether it is alive."""
        if self._group.aborted:
            return  # The abort is what made its members fail.
        self._group.tell_members(m.Probe(self._group.generation))
        self._suspicion = _Suspicion(failure, raiser, set(self._table.members))
        self._group.abort()

    def lose(self, worker: Worker, failure: Failure | None) -> None:
        """Go on without a worker that has died, or that is about to be killed. No `failure` is a preemption."""
        group = self._group
        self._mark_gone(worker)
        member = worker.name in self._table.members
        if member and worker.returned:
            del self._table.members[worker.name]
            return
        same_incident = member and bool(group.lost) and self._suspicion is None
        if member:
            # This death explains any error that is in doubt, so the worker that raised it was only interrupted.
            suspicion, self._suspicion = self._suspicion, None
            if suspicion and suspicion.raiser and suspicion.raiser.rank:
                group.lost.discard(suspicion.raiser.rank)  # Rank 0 stays lost, so that another reports its last step.
            group.mark_lost(worker)
            group.abort()
        if failure is None or worker.leave_by is not None or group.ended:
            if member and not (group.ended or group.stopping):
                group.log("worker_left", f"{worker} has left before it could hand over.", worker, cause="notice")
            else:
                group.log("worker_left", f"{worker} has left.", worker)
            return
        failure = dataclasses.replace(failure, text=f"{worker} {failure.text}.")
        fields = {"out_of_memory": failure.out_of_memory, **failure.fields}
        group.log("worker_lost", failure.text, worker, warning=True, **fields)
        if failure.out_of_memory or not member:
            self._table.delay_replacements()
        may_be_its_node = self._may_be_its_node(worker)
        self._hold_against(worker, failure)
        members_work = not member and group.phase is Phase.STEPPING  # however long their step takes
        if self._config.max_failures is None and (members_work or may_be_its_node):
            return
        if not same_incident and not self._budget.belongs_to_last(failure, group.now, worker.started_at):
            self._charge(failure, None)

    def _may_be_its_node(self, lost: Worker) -> bool:
        """Whether it never got going, on a node that has not had its chance yet, while workers elsewhere are well."""
        elsewhere = (one.has_worked and one.node != lost.node for one in self._table.members.values())
        return not lost.has_worked and lost.node not in self._nodes.last_resort() and any(elsewhere)

    def _hold_against(self, worker: Worker, failure: Failure) -> None:
        """Keep new workers away from a node where they fail. If they fail anywhere, ask for them ever more rarely."""
        group = self._group
        if text := self._nodes.failed(worker.node, failure, group.now, worker.started_at):
            group.log("node_avoided", text, warning=True, **bad_node_fields(worker.node))
        if not worker.has_worked and worker.started_at >= self._table.grow_after:
            self._failed_newcomers += 1
            self._table.grow_after = group.now + pause_after(self._failed_newcomers)

    def check(self) -> None:
        """Act on the time that has passed."""
        if not self._group.ended:
            self._check_deadlines()
            self._check_progress()
            self._warn_of_silence()
            self._confirm_suspicion()

    def _check_deadlines(self) -> None:
        group = self._group
        for worker in self._table.workers.values():
            if group.now >= worker.watchdog.frozen_at:
                self.evict(worker, worker.watchdog.frozen_failure())
            elif group.now >= worker.watchdog.kill_at and not self._may_have_died(worker):
                if worker.state is not State.LEAVING:
                    self._log_eviction(worker)
                    self._table.members.pop(worker.name, None)
                    if worker.joined and worker.rank is not None:
                        group.lost.add(worker.rank)
                self._mark_gone(worker)
                group.actions.append(Kill(worker.name))

    def _may_have_died(self, worker: Worker) -> bool:
        """Whether its death may yet explain another's error. Its exit, answer or heartbeat timeout will tell."""
        doubt = self._suspicion
        return bool(doubt and doubt.raiser and worker.name in doubt.unheard and self._table.listens_to(worker.name))

    def _log_eviction(self, worker: Worker) -> None:
        group, stack = self._group, worker.watchdog.stack
        if worker.hung_since is None:
            text = f"{worker} did not stop when told, and was evicted."
            group.log("worker_evicted", text, worker, cause="unresponsive", stack=stack)
        else:
            hung_s = round(group.now - worker.hung_since, 1)
            failure = Failure("hung", f"{worker} hung for {hung_s:.0f} s, and was evicted.", stack=stack)
            group.log("worker_evicted", failure.text, worker, warning=True, hung_s=hung_s, **failure.fields)
            self._hold_against(worker, failure)

    def _check_progress(self) -> None:
        group, limit = self._group, self._limit
        for newcomer in self._table.non_members():
            if newcomer.state is State.RUNNING and limit.is_reached(newcomer.watchdog.progress, group.now):
                text = "was evicted for not reaching the loop in time"
                self.evict(newcomer, Failure("hung", text, stack=newcomer.watchdog.stack))
        for worker in self._table.workers.values():
            is_only_saving = worker.pending_saves and worker.state in (State.READY, State.IDLE)
            if is_only_saving and limit.is_reached(worker.watchdog.progress, group.now):
                self.evict(worker, Failure("hung", "was evicted in a save", stack=worker.watchdog.stack))
        if not limit.is_reached(group.progress, group.now):
            return
        running = [worker for worker in self._table.members.values() if worker.state is State.RUNNING]
        timer = ProgressTimer(group.progress.at, group.progress.steady and not self._may_take_long())
        if running and limit.is_reached(timer, group.now):
            # It is unknown who holds up whom. Workers that only wait for a peer answer the abort, and the others go.
            text = f"No progress was made for {limit.describe(timer)}."
            stacks = "".join(f"{one}:\n{one.watchdog.stack}" for one in _odd_one_last(running) if one.watchdog.stack)
            group.progress.at, group.aborted = group.now, self.undecided
            limit.evicted()
            self.suspect(Failure("hung", text, stack=stacks))
            for worker in running:
                worker.hung_since = timer.at
                worker.watchdog.kill_at = min(worker.watchdog.kill_at, group.now + UNWIND_GRACE_S)

    def _may_take_long(self) -> bool:
        """Nothing has been learnt before the first step, and a disk may be silent for long in a save."""
        group = self._group
        is_first = not self._working_generation and self._config.step_timeout_s is None
        at_end = group.schedule is not None and group.step >= group.schedule.total_steps
        return is_first or at_end or any(worker.pending_saves for worker in self._table.members.values())

    def _warn_of_silence(self) -> None:
        """The limit may be far off, or unknown as yet."""
        group = self._group
        if group.now - max(group.progress.at, self._reminded_at) < _REMINDER_S:
            return
        self._reminded_at = group.now
        if silent := [worker for worker in self._table.members.values() if worker.state is State.RUNNING]:
            odd = _odd_one_last(silent)[-1]
            text = f"No worker has done anything for {group.now - group.progress.at:.0f} s. Waiting for {odd}."
            group.log("waiting", text, warning=True, stack=odd.watchdog.stack)

    def _confirm_suspicion(self) -> None:
        """Once every member has answered, no death explains the error, and so it counts."""
        suspicion = self._suspicion
        if suspicion is None or any(map(self._table.listens_to, suspicion.unheard)):
            return
        self._suspicion, failure = None, suspicion.failure
        self._charge(failure, suspicion.raiser)
        if failure.raised is None and self._group.failure is None:
            self._group.log("group_failed", failure.text, warning=True, **failure.fields)

    def _charge(self, failure: Failure, raiser: Worker | None) -> None:
        group = self._group
        if group.stopping or group.ended:
            return
        if self.doubts_checkpoint and failure.raised is not None and failure.raised.type == "FileNotFoundError":
            self.doubts_checkpoint = False
            group.actions.append(Reject())
        elif reason := self._budget.charge(failure, group.now):
            group.fail(failure, reason)
        elif raiser is not None:
            group.log("worker_failed", failure.text, raiser, warning=True, **failure.fields)
            self._hold_against(raiser, failure)
            if self._table.listens_to(raiser.name):
                group.dismiss(raiser)  # The process itself may be what is wrong, so a fresh one replaces it.

    def evict(self, worker: Worker, failure: Failure) -> None:
        self.lose(worker, failure)
        self._group.actions.append(Kill(worker.name))

    def _mark_gone(self, worker: Worker) -> None:
        self._group.save_owed |= worker.pending_saves > 0
        worker.state, worker.pending_saves = State.LEAVING, 0
        worker.watchdog.retire()


def _odd_one_last(silent: list[Worker]) -> list[Worker]:
    """Most of them wait for a peer, in one place. The one that holds them up is elsewhere."""
    places = Counter(worker.watchdog.stack for worker in silent)
    return sorted(silent, key=lambda worker: -places[worker.watchdog.stack])
