"""A trial that has begun and not ended, as its sweep sees it: its history, its checkpoints and its record."""

import contextlib
from collections.abc import Callable
from typing import Any

from shoal._base import JsonLines
from shoal._runs import Checkpoint, CheckpointStore, ErrorStatus, FileServer, RunDirectory, Status
from shoal._supervision import FailureBudget, HangLimit, Position
from shoal.cluster import Runtime
from shoal.errors import RunDirectoryError
from shoal.train import RunConfig
from shoal.tune import _messages as m
from shoal.tune._config import Outcome
from shoal.tune._directory import SweepDirectory, TrialRecord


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
        self.position.call_began(self.position.call + 1)
        self._write_status(Status(state="running", step=self._kept))
        return None if stored is None else str(stored.path), self._kept

    def add(self, report: m.Report, retrying: Callable[[Callable[[], None]], None]) -> Checkpoint | None:
        if self._kept is not None:
            if self._kept < len(self.history.rows):
                self.history.replace(self.history.rows[: self._kept])
            self._serials, self._kept = list(range(self._kept)), None
        self.history.append(report.metrics)
        self._serials.append(report.serial)
        if report.files is None:
            return None
        try:
            stored = self._store.publish(
                [report.files], report.name, report.metrics, history_rows=len(self._serials), retrying=retrying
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
            self._write_status(Status(state=state, step=len(self.history.rows), error=self.error, checkpoints=names))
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
