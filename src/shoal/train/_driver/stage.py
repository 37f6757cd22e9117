"""Keeps a stage's processes at work beside the group, such as GRPO's samplers.

Each is a worker process that never gets a rank. It holds no state, so a lost one is simply replaced.
"""

import dataclasses
import math

from shoal._runs import EventLog
from shoal._supervision import Failure, FailureBudget, Process
from shoal.cluster import format_resources
from shoal.errors import BAD_INPUT_NAMES
from shoal.train import _messages as m
from shoal.train._driver.process_pool import ProcessPool
from shoal.train._driver.work import StageWork

_PATIENCE_S, _REMINDER_S = 5.0, 30.0


class Stage:
    """The controller passes on its processes' events, as it does those of the workers to the coordinator."""

    def __init__(self, work: StageWork, pool: ProcessPool, job: m.Job, budget: FailureBudget, events: EventLog) -> None:
        self.work, self.pool, self.count = work, pool, work.count
        self.working: dict[str, Process] = {}
        self.failure: tuple[Failure, str] | None = None
        """Set if the run must end, with the reason."""
        self.waiting_for: str | None = None
        """Set while it has no process, and none is on its way."""
        self._supervisor, self._job, self._budget, self._log = pool.supervisor, job, budget, events.log
        self._remind_at = -math.inf

    def heard(self, name: str, message: m.ToController) -> None:
        send = self._supervisor.send
        match message:
            case m.Hello():
                send(name, self._job)
                send(name, m.Enter(None, m.Placement(), self._supervisor.runtime.threads(self.working[name].slot)))
                self._send_count()
            case m.Report():
                self._budget.progress(self._supervisor.now)
                send(name, m.Proceed())
            case m.Warn(event, text):
                self._log(event, text, True)
            case m.Notice():
                self.remove(name)
            case m.Ended(error):
                how = "returned" if error is None else f"raised {error}"
                self.remove(name, Failure("raised", how, error, bool(error and error.out_of_memory), name))

    def advance(self, *, may_start: bool) -> None:
        now, claim = self._supervisor.now, self.pool.claim
        for name, process in list(self.working.items()):
            if now >= process.watchdog.frozen_at:
                self.remove(name, process.watchdog.frozen_failure())
        for name in list(self.working)[self.count :]:
            self.remove(name)
        wanted = self.count - len(self.working) if may_start else 0
        while wanted and (started := self.pool.start(1, wanted)):
            self.working |= {process.name: process for process in started}
            wanted -= len(started)
        claim.want(min(wanted, 1), wanted, minimum=min(wanted + len(self.working), 1))
        if not wanted or self.working or claim.arriving():
            self._remind_at, self.waiting_for = now + _PATIENCE_S, None
        elif now >= self._remind_at:
            self._remind_at = now + _REMINDER_S
            why = (claim.obstacle() or "The cluster has no room for one").rstrip(".")
            needs = format_resources(self.work.resources) or "a node"
            self.waiting_for = f"a {self.work.role} process, which needs {needs}. {why}"
            self._log("waiting", f"Waiting for {self.waiting_for}.", True)

    def expect_room(self) -> None:
        """A worker has been removed to make room for it."""
        self._remind_at, self.waiting_for = self._supervisor.now + _REMINDER_S, None

    def remove(self, name: str, failure: Failure | None = None) -> None:
        """Kill the process, if it is still at work. The queue then offers the rows that it held to another."""
        if (process := self.working.pop(name, None)) is None:
            return
        self._supervisor.kill(name)
        self._send_count()
        if failure is None:
            self._log("stage_left", f"{name} has left.", worker=name)
            return
        failure, now = dataclasses.replace(failure, text=f"{name} {failure.text.rstrip('.')}."), self._supervisor.now
        reason = None
        if failure.raised is not None and failure.raised.type in BAD_INPUT_NAMES:
            reason = "Training failed."  # Another process would meet the same input.
        elif not self._budget.belongs_to_last(failure, now, process.started_at):
            reason = self._budget.charge(failure, now)
        if reason is None:
            self._log("stage_lost", f"{failure.text} Another takes its place.", True, worker=name)
        elif self.failure is None:
            self.failure = failure, reason

    def close(self) -> None:
        self.pool.claim.want(0, 0)
        while self.working:
            self._supervisor.kill(self.working.popitem()[0])

    def _send_count(self) -> None:
        for name in self.working:
            self._supervisor.send(name, m.Headcount(len(self.working)))
