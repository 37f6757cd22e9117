"""Keeps `status.json` in step with a live run."""

from collections.abc import Collection

from shoal._base import counted
from shoal._runs import ErrorStatus, RunState, StageStatus, Status, WorkerStatus
from shoal.cluster import format_resources
from shoal.train._driver.process_pool import ProcessPool
from shoal.train._driver.recorder import Recorder
from shoal.train._driver.stage import Stage
from shoal.train._rules import GroupState


class StatusFile:
    def __init__(self, group: GroupState, workers: ProcessPool, stages: Collection[Stage], recorder: Recorder) -> None:
        self._group, self._table, self._workers = group, group.table, workers
        self._stages, self._recorder = stages, recorder
        self.status = self._written = Status()

    @property
    def step(self) -> int:
        """The number of steps committed, or for a plain function the number of reports."""
        is_loop = self._group.schedule is not None or self._group.step
        return self._group.step if is_loop else len(self._recorder.history.rows)

    def waiting_for(self) -> str:
        if not self._group.starved:
            return "; ".join(stage.waiting_for for stage in self._stages if stage.waiting_for)
        have, need, claim = len(self._table.staying()), self._table.minimum, self._workers.claim
        obstacle, each = claim.obstacle(), format_resources(self._workers.resources)
        supply = f". {obstacle.rstrip('.')}" if obstacle else f", and the cluster has room for {claim.room()}"
        return f"{counted(need - have, 'worker')} with {each} each: the run has {have} and needs {need}{supply}"

    def update(self) -> None:
        state: RunState = "running"
        if self._group.stopping:
            state = "stopping"
        elif self._group.starved or any(stage.waiting_for for stage in self._stages):
            state = "waiting"
        elif not self._group.generation:
            state = "starting"
        workers = [
            WorkerStatus(worker.rank, process.pid, worker.node, name, process.slot.host)
            for name, worker in self._table.members.items()
            if worker.rank is not None and (process := self._workers.supervisor.processes.get(name))
        ]
        self.write(state, workers)

    def write(self, state: RunState, workers: list[WorkerStatus], error: ErrorStatus | None = None) -> None:
        self.status = Status(
            state=state,
            step=self.step,
            total_steps=None if self._group.schedule is None else self._group.schedule.total_steps,
            workers=workers,
            stages=[
                StageStatus(stage.work.role, process.pid, process.slot.node.id, name, process.slot.host)
                for stage in self._stages
                for name, process in stage.working.items()
                if process.pid
            ],
            min_workers=self._table.minimum,
            max_workers=self._table.maximum,
            waiting_for=self.waiting_for() if state == "waiting" else None,
            error=error,
            checkpoints=[stored.path.name for stored in self._recorder.store.ranked()],
            best_count=self._recorder.store.best_count,
        )
        try:
            if self.status != self._written:
                self._recorder.directory.write_status(self.status)
                self._written = self.status
        except OSError as problem:  # A full disk must not end the run.
            if state in ("finished", "stopped", "failed"):
                text = f"The run has {state}, but its status.json cannot be written to say so: {problem.strerror}."
                self._recorder.directory.log_now("storage_failed", text, True)
