"""A sweep's directory. Each trial has a run directory in it, which also holds its `trial.json`."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec

from shoal._base import JsonLines, absolute, decode_json, decode_versioned, release_lock, write_json
from shoal._runs import (
    HOLDER,
    LOCK,
    Checkpoint,
    CheckpointConfig,
    Heartbeat,
    Identity,
    Result,
    RunDirectory,
    Status,
    result_of,
    take_lock,
    url_of,
)
from shoal.errors import ConfigError, RunDirectoryError, TrainingFailedError
from shoal.tune._config import FailureConfig, OptunaSearch, Outcome
from shoal.tune._schedulers import ASHAScheduler
from shoal.tune._search import Changes, Draws, Space, decode

CHECKPOINT_PATH_KEY = "checkpoint_path"
"""The key under which `TuneReportCallback` adds a checkpoint's path to a report."""
_FORMAT = 1
_MALFORMED = (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError)

TrialState = Literal["running", Outcome]


class Plan(msgspec.Struct, kw_only=True):
    """`sweep.json`: all that `Tuner.restore` needs but the function. Its format is also that of `trial.json`."""

    format: int = _FORMAT
    id: str
    space: Any
    seed: int
    metric: str | None
    mode: Literal["min", "max"] | None
    num_samples: int
    max_concurrent_trials: int | None
    search_alg: OptunaSearch | None
    scheduler: ASHAScheduler | None
    time_budget_s: float | None
    resources: dict[str, float] | None
    checkpoint_config: dict[str, Any]
    failure_config: dict[str, Any]
    echo_logs: bool
    other_scheduler: Any = None
    """One that is no `ASHAScheduler`. It and `stop` are encoded as the space is."""
    stop: Any = None
    chdir_to_trial_dir: bool = False
    first_grid_fastest: bool = False
    """As in Ray Tune. A sweep of the first release goes on in its own order, or it would repeat and miss points."""

    def run_settings(self) -> tuple[CheckpointConfig, FailureConfig]:
        failures: Any = {name: math.inf if value == "inf" else value for name, value in self.failure_config.items()}
        return CheckpointConfig(**self.checkpoint_config), FailureConfig(**failures)

    def shown_space(self) -> Space:
        """The space without unpickling anything, so an object in it is the text that describes it."""
        return Space(decode(self.space, unpickle=False))


class SweepIdentity(Identity):
    revisions: dict[str, str] = msgspec.field(default_factory=dict)
    """For each model of `shoal tune`, its commit on the Hub, or the fingerprint of its folder."""


class TrialRecord(msgspec.Struct, kw_only=True):
    """`trial.json`."""

    number: int
    id: str
    draws: Draws
    state: TrialState = "running"
    checkpoint: str | None = None
    """The latest of its trainers' checkpoints."""
    runs: dict[str, int] = {}
    """Its trainers' runs, each with how many of its reports came before the trial's own latest checkpoint."""
    changes: Any = []
    """How its config differs from the one that its draws give. They are encoded as the space is."""
    changes_at_report: Any = None
    """The `changes` that its last report was made with, if it has been given others since."""
    compared_at: float = 0.0
    """When it was last compared with its population, by the scheduler's measure of time."""

    def read_changes(self, *, unpickle: bool) -> Changes:
        return list(decode(self.changes, unpickle=unpickle))

    def read_reported_changes(self, *, unpickle: bool) -> Changes:
        at_report = self.changes if self.changes_at_report is None else self.changes_at_report
        return list(decode(at_report, unpickle=unpickle))


def _current_path(path: str, trial_folder: Path) -> str:
    """Where a path that a trial recorded is now, since the trial's folder may have been moved or copied."""
    _, found, inside = path.rpartition(f"/trials/{trial_folder.name}/")
    is_here = found and path.startswith("/") and (trial_folder / inside.partition("/")[0]).exists()
    return str(trial_folder / inside) if is_here else path


class SweepDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if url_of(path) is not None:
            raise ConfigError(
                f"A sweep cannot be kept at a URL such as {path}. Give it a folder; its trainers' runs can be at URLs."
            )
        self.path = Path(absolute(os.fspath(path).removeprefix("file://")))
        self.events = self.path / "events.jsonl"
        self.identity = self.path / "identity.json"
        self.table = self.path / "results.csv"
        self._plan, self._trials, self._lock = self.path / "sweep.json", self.path / "trials", self.path / LOCK

    def exists(self) -> bool:
        return self._plan.is_file()

    @contextlib.contextmanager
    def writing(self, across_hosts: bool = False) -> Iterator[None]:
        if not self.exists():
            ours = [self.events, self.table, self._trials, self.path / "status.json", self.identity]
            if self._lock.is_file() and not HOLDER.fullmatch(self._lock.read_bytes() or b"0"):
                ours.append(self._lock)
            for path in filter(Path.exists, ours):
                raise RunDirectoryError(
                    f"{self.path} is not a sweep's directory, and has a {path.name} of its own. "
                    "Choose a new or empty one."
                )
        with contextlib.ExitStack() as stack:
            with self._refusing_os_errors():
                self.path.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context(self._lock.open("a"))
                take_lock(lock, "sweep", str(self.path), across_hosts=across_hosts)
            stack.callback(release_lock, lock)
            stack.callback(Heartbeat(self.path).stop)
            yield

    def saved(self) -> object:
        """A value that changes whenever a trial has ended, or has saved more of its work."""
        records = self.read_trials(self.read_plan().shown_space()) if self.exists() else []
        ended = {record.id for record in records if record.state not in ("running", "stopped")}
        return ended, {*self._trials.glob("*/checkpoints/*"), *self._trials.glob("*/*/checkpoints/*")}

    def read_plan(self) -> Plan:
        if not self.exists():
            raise RunDirectoryError(f"{self.path} is not a sweep's directory: it has no sweep.json.")
        try:
            plan = decode_versioned(self.path, self._plan.read_bytes(), Plan, _FORMAT)
            plan.shown_space()
            plan.run_settings()
        except _MALFORMED as error:
            fix = "Restore it, or start a sweep elsewhere."
            raise RunDirectoryError(f"Cannot read {self._plan}: {error}. {fix}") from None
        return plan

    def write_plan(self, plan: Plan) -> None:
        with self._refusing_os_errors():
            write_json(self._plan, plan)

    def folder_of(self, trial_id: str) -> Path:
        return self._trials / trial_id

    def read_trials(self, space: Space) -> list[TrialRecord]:
        """In order. One whose record has been deleted or damaged is left out, and so is run again."""
        records = []
        for path in self._trials.glob("*/trial.json"):
            with contextlib.suppress(*_MALFORMED):
                space.config((record := decode_json(path.read_bytes(), TrialRecord)).draws)
                record.read_changes(unpickle=False), record.read_reported_changes(unpickle=False)
                if record.id == path.parent.name:  # and not a copy that was kept
                    record.checkpoint = record.checkpoint and _current_path(record.checkpoint, path.parent)
                    record.runs = {_current_path(run, path.parent): count for run, count in record.runs.items()}
                    records.append(record)
        return sorted(records, key=lambda record: record.number)

    def read_result(self, record: TrialRecord, rows: list[dict[str, Any]] | None) -> Result:
        """What the trial's folder holds. `rows` is its history, if the caller has that already."""
        directory, status = RunDirectory(folder := self.folder_of(record.id)), Status()
        with contextlib.suppress(RunDirectoryError):
            status = directory.read_status()
        history = [
            row | {CHECKPOINT_PATH_KEY: _current_path(path, folder)}
            if isinstance(path := row.get(CHECKPOINT_PATH_KEY), str)
            else row
            for row in (JsonLines(directory.metrics).rows if rows is None else rows)
        ]
        result = result_of(directory, status, history)
        if result.checkpoint is None and record.checkpoint is not None:
            result = dataclasses.replace(result, checkpoint=Checkpoint(record.checkpoint))
        if record.state == "failed" and result.error is None:
            error = TrainingFailedError(f"Trial {record.id} failed. See {directory.logs}.")
            result = dataclasses.replace(result, error=error)
        return result

    def write_trial(self, record: TrialRecord) -> None:
        with self._refusing_os_errors():
            write_json(self.folder_of(record.id) / "trial.json", record)

    @contextlib.contextmanager
    def _refusing_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunDirectoryError(
                f"Cannot write the sweep's directory {self.path}: {error.strerror}. Choose another, or make room."
            ) from error
