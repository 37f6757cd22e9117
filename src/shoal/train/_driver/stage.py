"""Keeps a stage's processes at work beside the group, such as GRPO's samplers.

Each is a worker process that never gets a rank. It holds no state, so a lost one is simply replaced.
"""

import dataclasses
import math

from shoal._supervision import (
    Failure,
    FailureBudget,
    HangLimit,
    LoneWatchdog,
    NodeHealth,
    Process,
    as_sentence,
    bad_node_fields,
)
from shoal.cluster import format_resources
from shoal.errors import BAD_INPUT_NAMES
from shoal.train import _messages as m
from shoal.train._config import FailureConfig
from shoal.train._driver.process_pool import ProcessPool
from shoal.train._driver.recorder import Recorder
from shoal.train._driver.work import StageWork

_PATIENCE_S, _REMINDER_S = 5.0, 30.0
_SILENCE_REMINDER_S = 60.0


class Stage:
    """The controller passes on its processes' events, as it does those of the workers to the coordinator."""

    def __init__(
        self, work: StageWork, pool: ProcessPool, job: m.Job, config: FailureConfig, recorder: Recorder
    ) -> None:
        self.work, self.pool, self.count = work, pool, work.count
        self.working: dict[str, Process] = {}
        self.failure: tuple[Failure, str] | None = None
        """Set if the run must end, with the reason."""
        self.waiting_for: str | None = None
        """Set while it has no process, and none is on its way."""
        self._supervisor, self._job, self._log, self._history = pool.supervisor, job, recorder.log, recorder.history
        self._budget, self._limit = FailureBudget(config.max_failures), HangLimit(config.step_timeout_s)
        self._health, self._counts_every_loss = NodeHealth(), config.max_failures is not None
        self._have_worked: set[str] = set()
        self._watchdogs: dict[str, LoneWatchdog] = {}  # of those that have said hello
        self._idle_at: dict[str, float] = {}  # when each was last known to hold no rows
        self._remind_at = -math.inf

    def heard(self, name: str, message: m.ToController) -> None:
        send, now, process = self._supervisor.send, self._supervisor.now, self.working[name]
        match message:
            case m.Hello():
                self._watchdogs[name] = LoneWatchdog(process.watchdog, self._limit, now)
                send(name, self._job)
                send(name, m.Enter(None, m.Placement(), self._supervisor.runtime.threads(process.slot)))
                self._send_count()
            case m.Beat(pulse):
                self._watchdogs[name].beat(pulse, now)
                if not pulse.in_known_work:
                    self._idle_at[name] = now
            case m.Report():
                self._watchdogs[name].progressed(now)
                self._watchdogs[name].timer.steady, self._idle_at[name] = True, now
                self._have_worked.add(name)
                self._limit.got_further()
                self._budget.progress(now)
                self._health.worked(process.slot.node.id, process.started_at)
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
        for name, watchdog in list(self._watchdogs.items()):
            if failure := watchdog.hang(now):
                self._idle_at[name] = min(self._idle_at.get(name, now), watchdog.timer.at)
                self.remove(name, failure)
            elif text := watchdog.reminder(now, _SILENCE_REMINDER_S):
                self._log("waiting", f"{name} {text}", True, stack=self.working[name].watchdog.stack)
        for name in list(self.working)[self.count :]:
            self.remove(name)
        wanted = self.count - len(self.working) if may_start else 0
        # No step can end while the stage has no process, so then any node will do.
        claim.avoid(self._health.barred(now) if self.working else frozenset(), self._health.last_resort())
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
        self._watchdogs.pop(name, None)
        has_worked = name in self._have_worked
        self._have_worked.discard(name)
        now, idle_at = self._supervisor.now, self._idle_at.pop(name, process.started_at)
        self._supervisor.kill(name)
        self._send_count()
        if failure is None:
            self._log("stage_left", f"{name} has left.", worker=name)
            return
        failure, reason = dataclasses.replace(failure, text=f"{name} {as_sentence(failure.text)}"), None
        is_same_incident = self._budget.belongs_to_last(failure, now, process.started_at)
        if failure.raised is not None and failure.raised.type in BAD_INPUT_NAMES:
            reason = "Training failed."  # Another process would meet the same input.
        elif (has_worked or not self._may_be_its_node(process, failure)) and not is_same_incident:
            reason = self._budget.charge(failure, now)
        node, step = process.slot.node.id, len(self._history.rows)
        text = failure.text if reason else as_sentence(failure.text, "Another takes its place.")
        fields = process.fault_fields(failure, now - idle_at)
        self._log("stage_lost", text, reason is None, worker=name, step=step, **fields)
        if reason is not None:
            self.failure = self.failure or (failure, reason)  # The run's error tells the user.
        elif verdict := self._health.failed(node, failure, now, process.started_at):
            self._log("node_avoided", verdict, True, step=step, **bad_node_fields(node))

    def _may_be_its_node(self, newcomer: Process, failure: Failure) -> bool:
        """Whether the stage works elsewhere, or the newcomer has failed together with another on its node."""
        if self._counts_every_loss or failure.raised is not None:
            return False
        node = newcomer.slot.node.id
        works_elsewhere = any(self.working[name].slot.node.id != node for name in self._have_worked)
        return works_elsewhere or self._health.has_failed_since(node, newcomer.started_at)

    def close(self) -> None:
        self.pool.claim.want(0, 0)
        self._watchdogs.clear()
        self._have_worked.clear()
        while self.working:
            self._supervisor.kill(self.working.popitem()[0])

    def _send_count(self) -> None:
        for name in self.working:
            self._supervisor.send(name, m.Headcount(len(self.working)))
