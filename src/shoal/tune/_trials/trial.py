"""A trial that has begun and not ended, as its sweep sees it: its history, its checkpoints and its record."""

import contextlib
from collections.abc import Callable
from typing import Any

from shoal._base import JsonLines
from shoal._runs import (
    ITERATION,
    Checkpoint,
    CheckpointStore,
    ErrorStatus,
    FileClient,
    FileServer,
    PublishedCheckpoint,
    RunDirectory,
    Status,
)
from shoal._supervision import FailureBudget, HangLimit, Position
from shoal.cluster import Runtime
from shoal.errors import RunDirectoryError, UsageError
from shoal.train import RunConfig
from shoal.tune import _messages as m
from shoal.tune._config import Outcome
from shoal.tune._directory import SweepDirectory, TrialRecord

Retrying = Callable[[Callable[[], None]], None]


class Trial:
    def __init__(
        self,
        record: TrialRecord,
        sweep: SweepDirectory,
        config: RunConfig,
        runtime: Runtime,
        limit: HangLimit,
        warn: Callable[..., None],
    ) -> None:
        self.record, self._sweep, self._warn = record, sweep, warn
        self.outcome: Outcome | None = None
        """Set once it is known that no further process will be started."""
        self.error: ErrorStatus | None = None
        self.budget = FailureBudget(config.failure_config.max_failures)
        self.interruptions = FailureBudget(None)
        """A SIGTERM is no failure, unless the trial never gets further."""
        self.limit = limit
        self.fault: dict[str, Any] = {}
        """The text, the cause and the cost of the failure that has ended it, for its event."""
        self.position = Position()
        self.excuses_bad_nodes = config.failure_config.max_failures is None
        self.must_resume = False
        """The scheduler has stopped it, and its function has not taken the checkpoint yet."""
        self._previous: dict[str, Any] = {}  # the row that the next one's count and time go on from
        self._earlier: list[dict[str, Any]] = []  # the history as it was when the function was last called
        self._serials: list[int] = []  # the number that the trial gave each row of the history
        self._kept: int | None = None  # the rows that a restarted trial keeps, until its first report
        self._unsaved: str | None = None  # why its latest checkpoint was not saved, if it was not
        with contextlib.ExitStack() as stack:
            self.directory = stack.enter_context(RunDirectory(sweep.folder_of(record.id)))
            self.history = JsonLines(self.directory.metrics)
            self._store = CheckpointStore(self.directory, config.checkpoint_config, self._on_damage)
            stack.callback(self._store.close)
            self.files = None
            if runtime.spans_machines:
                self.files = FileServer(self.directory, {}, runtime.host, encrypt_bulk=runtime.encrypts_bulk)
                stack.callback(self.files.close)
            record.state = "running"
            sweep.write_trial(record)
            self._open = stack.pop_all()

    def rewind(self) -> tuple[str | None, int]:
        """Before each call of the function. Returns its checkpoint, and how much of the history that leaves."""
        stored = self._store.in_use = self._store.latest_intact(of_loop=False)
        # The rest stays until the function has something in its place, since it may be stopped before that.
        self._kept = min(stored.manifest.history_rows if stored else 0, len(self.history.rows))
        self._previous = {ITERATION: self._kept} | (stored.manifest.metrics if stored else {})
        self._earlier = list(self.history.rows)
        self.must_resume &= stored is not None
        self.position.call_began(self.position.call + 1)
        self._write_status(Status(state="running", step=self._kept))
        return None if stored is None else str(stored.path), self._kept

    @property
    def latest(self) -> PublishedCheckpoint | None:
        return self._store.latest(of_loop=False)

    def row_of(self, report: m.Report) -> dict[str, Any]:
        """The report as the next row of the history. It gains those of Ray Tune's fields that it lacks."""
        count, total = (_number(self._previous.get(name)) for name in (ITERATION, "time_total_s"))
        index, seconds = len(self.history.rows) if self._kept is None else self._kept, report.seconds
        if report.is_repeat and index < len(self._earlier):  # The work took its time before the restart.
            seconds = _number(self._earlier[index].get("time_this_iter_s"))
        seconds = _number(report.metrics.get("time_this_iter_s", seconds))
        times = {"time_this_iter_s": round(seconds, 6), "time_total_s": round(total + seconds, 6)}
        added = {ITERATION: count + 1, **times, "done": False, "trial_id": self.record.id}
        for unit in ("timesteps", "episodes"):
            if (more := f"{unit}_this_iter") in report.metrics:
                added[f"{unit}_total"] = _number(self._previous.get(f"{unit}_total")) + _number(report.metrics[more])
        return report.metrics | {name: value for name, value in added.items() if name not in report.metrics}

    def take_over(self, donor: PublishedCheckpoint, changes: Any, retrying: Retrying) -> bool:
        """Go on from a copy of another trial's checkpoint, with another config. False if it cannot be copied."""
        rows = self.latest.manifest.history_rows if self.latest else 0
        try:
            files = FileClient(None, self.directory.staging, "sweep", lambda: None).send(donor.path)
            metrics = donor.manifest.metrics | {"trial_id": self.record.id}
            self._store.publish([files], None, metrics, history_rows=rows, retrying=retrying)
        except OSError as error:
            self._warn("checkpoint_failed", f"Trial {self.record.id} cannot copy {donor.path}, and goes on: {error}")
            return False
        if self.record.changes_at_report is None:
            self.record.changes_at_report = self.record.changes
        self.record.changes = changes
        self._write_record()
        self._store.prune()
        return True

    def compared(self, time: float) -> None:
        self.record.compared_at = time
        self._write_record()

    def fail(self, text: str) -> None:
        self.outcome, self.error = "failed", ErrorStatus(text, UsageError.__name__, text)
        self.fault = {"text": text, "cause": "raised"}

    def add(self, report: m.Report, row: dict[str, Any], retrying: Retrying) -> Checkpoint | None:
        if self._kept is not None:
            if self._kept < len(self.history.rows):
                self.history.replace(self.history.rows[: self._kept])
            self._serials, self._kept = list(range(self._kept)), None
        self.history.append(row)
        if self.record.changes_at_report is not None:
            self.record.changes_at_report = None
            self._write_record()
        self._previous = row
        self._serials.append(report.serial)
        if report.files is None:
            return None
        try:
            stored = self._store.publish(
                [report.files], report.name, row, history_rows=len(self._serials), retrying=retrying
            )
        except OSError as error:
            self._unsaved = str(error)
            self._warn("checkpoint_failed", f"A checkpoint of trial {self.record.id} was not saved: {error}")
            return None
        self._unsaved = None
        if (runs := dict.fromkeys(self.record.runs, 0) | report.forwarded) != self.record.runs:
            self.record.runs = runs
            self._write_record()
        self._store.prune()
        return Checkpoint(str(stored.path))

    def add_run(self, run: str) -> None:
        if run not in self.record.runs:
            self.record.runs[run] = 0
            self._write_record()

    def end_early(self, outcome: Outcome) -> None:
        """The scheduler's decision is stored at once, since a restore could not repeat it."""
        self.outcome = self.record.state = outcome
        self._write_record()

    def drop_reports(self, serials: set[int]) -> None:
        kept = [pair for pair in zip(self._serials, self.history.rows, strict=True) if pair[0] not in serials]
        self._serials = [serial for serial, _ in kept]
        self.history.replace([row for _, row in kept])
        self._previous = {ITERATION: len(kept)} | (kept[-1][1] if kept else {})

    def close(self) -> None:
        """The record comes last: until that says how the trial ended, a restore takes it for unfinished."""
        with self._open:
            self._store.in_use = None
            self._store.prune()
            if (problem := self.history.flush()) is not None:
                self._warn("storage_failed", problem)
            if self.outcome == "finished" and self._unsaved is not None:
                text = f"The last checkpoint of trial {self.record.id} was not saved: {self._unsaved}"
                self.outcome, self.error = "failed", ErrorStatus(text, "CheckpointError", text)
                self.fault = {"text": text, "cause": "raised"}
            outcome = self.record.state = self.outcome or "stopped"
            names = [stored.path.name for stored in self._store.ranked()]
            state = "stopped" if outcome == "pruned" else outcome
            step, best = len(self.history.rows), self._store.best_count
            self._write_status(Status(state=state, step=step, error=self.error, checkpoints=names, best_count=best))
            self._write_record()

    def _write_record(self) -> None:
        try:
            self._sweep.write_trial(self.record)
        except RunDirectoryError as error:
            self._warn("storage_failed", f"A restore may run trial {self.record.id} again. {error}")

    def _write_status(self, status: Status) -> None:
        with contextlib.suppress(OSError):  # a full disk must not end the sweep
            self.directory.write_status(status)

    def _on_damage(self, name: str, damage: str) -> None:
        text = f"Checkpoint {name} of trial {self.record.id} is damaged: {damage}. Falling back to what came before it."
        self._warn("checkpoint_damaged", text)


def _number(value: object) -> float:
    """A trial may have reported anything under one of those names."""
    return value if isinstance(value, int | float) else 0
