"""Processes that work beside the group, such as samplers. They hold no state, so a lost one is simply replaced.

Each is an ordinary worker process that never gets a rank. Its function runs until the run ends.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from shoal._runs import StageStatus
from shoal._supervision import Failure, FailureBudget, WorkerProcesses, failure_of, silence
from shoal.cluster import Draining, Exited, Started, spelled
from shoal.errors import _BAD_INPUT
from shoal.train import _messages as m
from shoal.train._config import FailureConfig
from shoal.train._driver.recorder import Recorder
from shoal.train._driver.work import StageWork

_FIRST_BEAT_S = 30.0
_PATIENCE_S, _REMINDER_S = 5.0, 30.0


@dataclass
class _Hand:
    born: float
    silent_by: float = math.inf
    leaving: bool = False


class StageProcesses:
    """Keeps `count` processes of one role at work. The controller feeds it, as it does the coordinator."""

    def __init__(
        self,
        work: StageWork,
        crew: WorkerProcesses,
        config: FailureConfig,
        recorder: Recorder,
        job: m.Job,
        send: Callable[[str, m.Message], None],
    ) -> None:
        self.work, self.crew, self.count = work, crew, work.count
        self.failure: tuple[str, Failure] | None = None
        """Why the run must end, if it must."""
        self.waiting_for: str | None = None
        """Set while it has no process, and none is on its way."""
        self._timeout, self._budget = config.heartbeat_timeout_s, FailureBudget(config.max_failures)
        self._log, self._job, self._send = recorder.log, job, send
        self._hands: dict[str, _Hand] = {}
        self._now, self._remind_at = 0.0, math.inf

    def heard(self, name: str, message: m.ToController) -> None:
        if (hand := self._hands[name]).leaving:
            return
        hand.silent_by = self._now + self._timeout
        match message:
            case m.Hello():
                self._send(name, self._job)
                self._send(name, m.Enter(None, m.Placement(), self.crew.threads(name)))
                self._count_heads()
            case m.Report():
                self._budget.progress(self._now)
                self._send(name, m.Proceed())
            case m.Warn(event, text):
                self._log(event, text, True)
            case m.Notice():
                self._let_go(name)
            case m.Ended(error):
                how = "returned" if error is None else f"raised {error.type}: {error.message}"
                self._lose(name, Failure("raised", how, error, bool(error and error.out_of_memory), name))

    def advance(self, now: float, *, hiring: bool) -> None:
        self._now = now
        for name, event in self.crew.events():
            match event:
                case Started(pid):
                    self._hands[name].silent_by = now + max(self._timeout, _FIRST_BEAT_S)
                    node = self.crew.nodes[name]
                    self._log("stage_started", f"{name} started on {node}.", worker=name, node=node.id, pid=pid)
                case Draining():
                    self._let_go(name)
                case Exited():
                    failure = failure_of(event, self.work.memory_advice)
                    self._let_go(name) if failure is None else self._lose(name, failure)
                    del self._hands[name]
        for name in self._staying():
            if now >= self._hands[name].silent_by:
                self._lose(name, silence(self._timeout))
        for name in self._staying()[self.count :]:
            self._let_go(name)
        self._hire(self.count - len(self._staying()) if hiring else 0)

    def expect_room(self) -> None:
        self._remind_at, self.waiting_for = self._now + _REMINDER_S, None

    def status(self) -> list[StageStatus]:
        processes = ((name, self.crew.processes[name]) for name in self._staying())
        return [StageStatus(self.work.role, p.pid, p.slot.node.id, name, p.slot.host) for name, p in processes if p.pid]

    def close(self) -> None:
        self.crew.claim.want(0, 0)
        for name in self._staying():
            self._dismiss(name)

    def _staying(self) -> list[str]:
        return [name for name, hand in self._hands.items() if not hand.leaving]

    def _hire(self, wanted: int) -> None:
        while wanted and (hired := self.crew.hire(1, wanted)):
            self._hands |= {name: _Hand(self._now) for name in hired}
            wanted -= len(hired)
        self.crew.claim.want(min(wanted, 1), wanted, minimum=min(wanted + len(self._staying()), 1))
        if not wanted or self._staying() or self.crew.claim.arriving():
            self._remind_at, self.waiting_for = self._now + _PATIENCE_S, None
        elif self._now >= self._remind_at or self._remind_at == math.inf:
            self._remind_at = self._now + _REMINDER_S
            why = (self.crew.claim.obstacle() or "The cluster has no room for one").rstrip(".")
            needs = spelled(self.work.resources) or "a node"
            self.waiting_for = f"a {self.work.role} process, which needs {needs}. {why}"
            self._log("waiting", f"Waiting for {self.waiting_for}.", True)

    def _let_go(self, name: str) -> None:
        if self._dismiss(name):
            self._log("stage_left", f"{name} has left.", worker=name)

    def _lose(self, name: str, failure: Failure) -> None:
        if not self._dismiss(name):
            return
        failure = replace(failure, text=f"{name} {failure.text.rstrip('.')}.")
        if failure.raised is not None and failure.raised.type in _BAD_INPUT:
            self.failure = self.failure or ("Training failed.", failure)  # another would meet the same input
        elif not self._budget.belongs_to_last(failure, self._now, self._hands[name].born) and (
            reason := self._budget.charge(failure, self._now)
        ):
            self.failure = self.failure or (reason, failure)
        else:
            self._log("stage_lost", f"{failure.text} Another takes its place.", True, worker=name)

    def _dismiss(self, name: str) -> bool:
        """What it had in hand is offered again as it dies. Returns whether it was at work."""
        if (hand := self._hands[name]).leaving:
            return False
        hand.leaving = True
        self.crew.kill(name)
        self._count_heads()
        return True

    def _count_heads(self) -> None:
        for name in (staying := self._staying()):
            self._send(name, m.Headcount(len(staying)))
