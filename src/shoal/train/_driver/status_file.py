"""Keeps `status.json` in step with a live run."""

from collections.abc import Sequence

from shoal._runs import ErrorStatus, RunDirectory, RunState, Status, WorkerStatus
from shoal._supervision import WorkerProcesses
from shoal.cluster import spelled
from shoal.train._driver.recorder import Recorder
from shoal.train._driver.stage_processes import StageProcesses
from shoal.train._rules import Coordinator


class StatusFile:
    def __init__(
        self,
        directory: RunDirectory,
        coordinator: Coordinator,
        crew: WorkerProcesses,
        stages: Sequence[StageProcesses],
        recorder: Recorder,
    ) -> None:
        self._directory, self._coordinator, self._roster = directory, coordinator, coordinator.roster
        self._crew, self._stages, self._recorder = crew, stages, recorder
        self.status = Status()
        self._written = Status()

    @property
    def step(self) -> int:
        """The steps committed; for a plain function, the reports made."""
        of_loop = self._coordinator.schedule is not None or self._coordinator.step
        return self._coordinator.step if of_loop else len(self._recorder.history.rows)

    def waiting_for(self) -> str:
        if not self._coordinator.starved:
            return "; ".join(stage.waiting_for for stage in self._stages if stage.waiting_for)
        have, need = len(self._roster.staying()), self._roster.minimum
        obstacle = self._crew.claim.obstacle()
        supply = (
            f". {obstacle.rstrip('.')}" if obstacle else f", and the cluster has room for {self._crew.claim.room()}"
        )
        return (
            f"{span(need - have, need - have)} with {spelled(self._crew.resources)} each: the run has {have} and needs "
            f"{need}{supply}"
        )

    def update(self) -> None:
        coordinator = self._coordinator
        state: RunState = "running"
        if coordinator.stopping:
            state = "stopping"
        elif coordinator.starved or any(stage.waiting_for for stage in self._stages):
            state = "waiting"
        elif not coordinator.group.generation:
            state = "starting"
        workers = [
            WorkerStatus(worker.rank, process.pid, worker.node, name, process.slot.host)
            for name, worker in self._roster.members.items()
            if worker.rank is not None and (process := self._crew.processes.get(name))
        ]
        self.write(state, workers)

    def write(self, state: RunState, workers: list[WorkerStatus], error: ErrorStatus | None = None) -> None:
        schedule = self._coordinator.schedule
        status = Status(
            state=state,
            step=self.step,
            total_steps=None if schedule is None else schedule.total_steps,
            workers=workers,
            stages=[one for stage in self._stages for one in stage.status()],
            min_workers=self._roster.minimum,
            max_workers=self._roster.maximum,
            waiting_for=self.waiting_for() if state == "waiting" else None,
            error=error,
            checkpoints=[stored.path.name for stored in self._recorder.store.ranked()],
        )
        self.status = status
        try:
            if status != self._written:
                self._directory.write_status(status)
                self._written = status
        except OSError as problem:  # a full disk must not end the run
            if state in ("finished", "stopped", "failed"):
                text = f"The run has {state}, but its status.json cannot be written to say so: {problem.strerror}."
                self._directory.tell_now("storage_failed", text, True)


def span(minimum: int, maximum: int) -> str:
    count = str(minimum) if minimum == maximum else f"{minimum} to {maximum}"
    return f"{count} worker{'' if maximum == 1 else 's'}"
