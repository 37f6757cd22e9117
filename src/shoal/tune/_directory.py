"""A sweep's directory. Each trial has a run directory in it, with one more file."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from shoal._base.files import write_atomically
from shoal._base.locks import release_lock, take_lock
from shoal._base.paths import absolute
from shoal.errors import ConfigError, RunDirectoryError
from shoal.train._directory import Versioned, check_format
from shoal.train._stored.bucket import url_of
from shoal.tune._config import ASHAScheduler, OptunaSearch
from shoal.tune._space import Draws

_FORMAT = 1
_Stored = TypeVar("_Stored")

TrialState = Literal["running", "finished", "pruned", "stopped", "failed"]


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


class SweepDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if url_of(path) is not None:
            raise ConfigError(
                f"A sweep cannot be kept at a URL such as {path}. Give it a folder; its trainers' runs can be at URLs."
            )
        self.path = Path(absolute(os.fspath(path).removeprefix("file://")))
        self.events = self.path / "events.jsonl"
        self.table = self.path / "results.csv"
        self._plan, self._trials, self._lock = self.path / "sweep.json", self.path / "trials", self.path / ".lock"

    def exists(self) -> bool:
        return self._plan.is_file()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        if not self.exists():
            for path in filter(Path.exists, (self.events, self.table, self._trials, self.path / "status.json")):
                raise RunDirectoryError(
                    f"{self.path} is not a sweep's directory, and has a {path.name} of its own. "
                    "Choose a new or empty one."
                )
        with contextlib.ExitStack() as stack:
            with self._refusing_os_errors():
                self.path.mkdir(parents=True, exist_ok=True)
                take_lock(lock := stack.enter_context(self._lock.open("a")), "sweep", str(self.path))
            stack.callback(release_lock, lock)
            yield

    def read_plan(self) -> Plan:
        if not self.exists():
            raise RunDirectoryError(f"{self.path} is not a sweep's directory: it has no sweep.json.")
        check_format(self.path, _read(self._plan, Versioned).format, _FORMAT)
        return _read(self._plan, Plan)

    def write_plan(self, plan: Plan) -> None:
        with self._refusing_os_errors():
            _write(self._plan, plan)

    def folder_of(self, record: TrialRecord) -> Path:
        return self._trials / record.id

    def read_trials(self) -> list[TrialRecord]:
        """In order. One whose record has been deleted or damaged is left out, and so is run again."""
        records = []
        for path in self._trials.glob("*/trial.json"):
            with contextlib.suppress(RunDirectoryError):
                if (record := _read(path, TrialRecord)).id == path.parent.name:  # and not a copy that was kept
                    records.append(record)
        return sorted(records, key=lambda record: record.number)

    def write_trial(self, record: TrialRecord) -> None:
        with self._refusing_os_errors():
            _write(self.folder_of(record) / "trial.json", record)

    @contextlib.contextmanager
    def _refusing_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunDirectoryError(
                f"Cannot write the sweep's directory {self.path}: {error.strerror}. Choose another, or make room."
            ) from error


def _read(path: Path, kind: type[_Stored]) -> _Stored:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise RunDirectoryError(f"Cannot read {path}: {error}. Restore it, or start a sweep elsewhere.") from None


def _write(path: Path, value: msgspec.Struct) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")
