"""The rules of failure: when a worker counts as lost, whose fault an error is, and what it costs."""

import dataclasses
import math
from dataclasses import dataclass

from shoal._supervision import Failure, FailureBudget, Raised, silence
from shoal.train import _messages as m
from shoal.train._config import FailureConfig
from shoal.train._rules.actions import Kill, Reject
from shoal.train._rules.group_state import GRACE_S, GroupState, Phase
from shoal.train._rules.worker_table import State, Worker

_FIRST_BEAT_S = 30.0
_UNSTEADY_FACTOR = 10
_REMINDER_S = 60.0


@dataclass
class _Suspicion:
    """An error that a member's death may have caused. It counts once every member has shown it is alive."""

    failure: Failure
    culprit: Worker | None
    unheard: set[str]


class Supervisor:
    def __init__(self, group_state: GroupState, config: FailureConfig) -> None:
        self._group, self._roster, self._config = group_state, group_state.roster, config
        self._budget = FailureBudget(config.max_failures)
        self._suspicion: _Suspicion | None = None
        self._awaited_since: float | None = None
        self.doubts_checkpoint = False
        """Until there is progress, a missing file is taken for the checkpoint's fault."""

    @property
    def undecided(self) -> bool:
        """Whether an error still waits for its verdict."""
        return self._suspicion is not None

    def started(self, worker: Worker) -> None:
        worker.silent_by = self._group.now + max(self._config.heartbeat_timeout_s, _FIRST_BEAT_S)

    def heard(self, worker: Worker) -> None:
        worker.silent_by = self._group.now + self._config.heartbeat_timeout_s

    def beat(self, worker: Worker, beat: m.Beat) -> None:
        if beat.progress != worker.progress:
            worker.progress, worker.progress_at = beat.progress, self._group.now
            if worker.name in self._roster.members:
                self._group.progress_at = self._group.now
        if self._suspicion is not None and beat.probe == self._group.generation:
            self._suspicion.unheard.discard(worker.name)
            worker.stack = beat.stack

    def progress(self, step: int | None) -> None:
        """Note a committed step, or a report."""
        self._budget.progress(self._group.now, step)
        self.doubts_checkpoint = False
        self._group.progress_at = self._group.now

    def raised(self, worker: Worker, error: Raised) -> None:
        text = f"{worker} raised {error.type}: {error.message}"
        failure = Failure("raised", text, error, error.out_of_memory, worker.name)
        if worker.name in self._roster.members:
            self.suspect(failure, worker)
            self._group.unseat(worker)
        else:
            self._charge(failure, worker)

    def suspect(self, failure: Failure, culprit: Worker | None = None, *, stacks: bool = False) -> None:
        if self._group.broken:
            return  # an aborted group makes its members fail
        self._group.tell_members(m.Probe(self._group.generation, stacks))
        self._suspicion = _Suspicion(failure, culprit, set(self._roster.members))
        self._group.give_up()

    def lose(self, worker: Worker, failure: Failure | None) -> None:
        """Go on without a worker that has died, or that is about to be killed. No `failure` is a preemption."""
        group = self._group
        self._write_off(worker)
        member = worker.name in self._roster.members
        if member and worker.returned:
            del self._roster.members[worker.name]
            return
        together = member and bool(group.lost) and self._suspicion is None
        if member:
            self._excuse()
            group.unseat(worker)
            group.give_up()
        if failure is None or worker.leave_by is not None or group.ended:
            group.log("worker_left", f"{worker} has left.", worker)
            return
        failure = dataclasses.replace(failure, text=f"{worker} {failure.text}.")
        group.log("worker_lost", failure.text, worker, warning=True, out_of_memory=failure.out_of_memory)
        if failure.out_of_memory or not member:
            self._roster.back_off()
        if not member and group.phase is Phase.STEPPING and self._config.max_failures is None:
            return  # the members are at work, however long their step takes
        if not together and not self._budget.belongs_to_last(failure, group.now, worker.born):
            self._charge(failure, None)

    def check(self) -> None:
        """Act on the time that has passed."""
        for check in (self._check_deadlines, self._check_progress, self._remind, self._judge):
            if not self._group.ended:
                check()

    def _check_deadlines(self) -> None:
        group = self._group
        for worker in list(self._roster.workers.values()):
            if group.now >= worker.silent_by:
                self._evict(worker, silence(self._config.heartbeat_timeout_s))
            elif group.now >= worker.answer_by:
                if worker.state is not State.LEAVING:
                    where = f" It was at:\n{worker.stack}" if worker.stack else ""
                    text = f"{worker} did not stop when told, and was evicted.{where}"
                    group.log("worker_evicted", text, worker, warning=bool(where), stack=worker.stack)
                    self._roster.members.pop(worker.name, None)
                    if worker.joined and worker.rank is not None:
                        group.lost.add(worker.rank)
                self._write_off(worker)
                group.actions.append(Kill(worker.name))

    def _check_progress(self) -> None:
        if (timeout := self._config.step_timeout_s) is None:
            return
        group = self._group
        for newcomer in self._roster.outsiders():
            if newcomer.state is State.RUNNING and group.now - newcomer.progress_at >= timeout * _UNSTEADY_FACTOR:
                self._evict(newcomer, Failure("crashed", "was evicted for not reaching the loop in time"))
        running = [worker for worker in self._roster.members.values() if worker.state is State.RUNNING]
        timeout *= 1 if group.steady else _UNSTEADY_FACTOR
        if running and group.now - group.progress_at >= timeout:
            # Who holds up whom is unknown. Those that only wait for a peer answer the abort; the others go.
            group.progress_at, group.broken = group.now, self.undecided
            text = f"No progress was made for {timeout:g} s (step_timeout_s={self._config.step_timeout_s:g})."
            self.suspect(Failure("crashed", text), stacks=True)
            for worker in running:
                worker.answer_by = min(worker.answer_by, group.now + GRACE_S)

    def _remind(self) -> None:
        """A survivor may be in a long loop body, or stuck in a collective of its own. Only its user can tell."""
        group = self._group
        late = [str(worker) for worker in self._roster.members.values() if worker.state is State.RUNNING]
        if not (late and group.broken and group.in_loop):
            self._awaited_since = None
        elif self._awaited_since is None:
            self._awaited_since = group.now
        elif group.now - self._awaited_since >= _REMINDER_S:
            self._awaited_since = group.now
            text = f"Waiting for {', '.join(late)} to come back to the loop. step_timeout_s would limit this wait."
            group.log("waiting", text, warning=True)

    def _judge(self) -> None:
        suspicion = self._suspicion
        if suspicion is None or any(map(self._roster.listens_to, suspicion.unheard)):
            return
        self._suspicion, failure = None, suspicion.failure
        stacks = "".join(f"\n{one} was at:\n{one.stack}" for one in self._roster.members.values() if one.stack)
        self._charge(dataclasses.replace(failure, text=failure.text + stacks), suspicion.culprit)
        if failure.raised is None and self._group.failure is None:
            self._group.log("group_failed", failure.text, warning=True)

    def _excuse(self) -> None:
        """A member's death explains the error under suspicion, so whoever raised it was only interrupted."""
        culprit = None if self._suspicion is None else self._suspicion.culprit
        self._suspicion = None
        if culprit is not None and culprit.rank:  # rank 0 stays lost: another rank must speak for its last step
            self._group.lost.discard(culprit.rank)

    def _charge(self, failure: Failure, culprit: Worker | None) -> None:
        group = self._group
        if group.stop_by is not None or group.ended:
            return
        if self.doubts_checkpoint and failure.raised is not None and failure.raised.type == "FileNotFoundError":
            self.doubts_checkpoint = False
            group.actions.append(Reject())
        elif reason := self._budget.charge(failure, group.now):
            group.fail(reason, failure)
        elif culprit is not None:
            group.log("worker_failed", failure.text, culprit, warning=True)
            if self._roster.listens_to(culprit.name):
                group.dismiss(culprit)  # a fresh process, since this one may be what is wrong

    def _evict(self, worker: Worker, failure: Failure) -> None:
        self.lose(worker, failure)
        self._group.actions.append(Kill(worker.name))

    def _write_off(self, worker: Worker) -> None:
        self._group.save_owed |= worker.saves > 0
        worker.state, worker.silent_by, worker.answer_by, worker.saves = State.LEAVING, math.inf, math.inf, 0
