"""The run directory: its layout, its lock, and the small files in which a run describes itself."""

import contextlib
import logging
import os
import queue
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal, Self

import msgspec

from shoal._base import (
    EXPORTS_FOLDER,
    decode_versioned,
    expand,
    finish_replacing,
    first_bytes,
    release_lock,
    replace_model,
    write_json,
)
from shoal._runs.checkpoint import Checkpoint
from shoal._runs.checkpoint_manifest import MANIFEST
from shoal._runs.driver_lock import HOLDER, LOCK, Heartbeat, has_driver, silent_since, take_lock
from shoal.errors import ConfigError, RunDirectoryError, ShoalError

_FORMAT = 1

RunState = Literal["starting", "running", "waiting", "stopping", "finished", "stopped", "failed", "killed"]


class WorkerStatus(msgspec.Struct):
    rank: int
    pid: int
    node: str
    name: str
    host: str = "127.0.0.1"


class StageStatus(msgspec.Struct):
    role: str
    pid: int
    node: str
    name: str
    host: str


class ErrorStatus(msgspec.Struct):
    text: str
    type: str | None
    message: str


class Status(msgspec.Struct, kw_only=True):
    """`status.json`. Its format number is that of the whole directory, and of its JSON Lines files."""

    format: int = _FORMAT
    state: RunState = "starting"
    step: int = 0
    total_steps: int | None = None
    workers: list[WorkerStatus] = []
    stages: list[StageStatus] = []
    min_workers: int | None = None
    max_workers: int | None = None
    waiting_for: str | None = None
    error: ErrorStatus | None = None
    checkpoints: list[str] = []
    """Their names, from the worst to the best."""
    best_count: int | msgspec.UnsetType = msgspec.UNSET
    """How many of those, from the end, are kept for their score."""


def parse_status(location: str, data: bytes) -> Status | None:
    try:
        return decode_versioned(location, data, Status, _FORMAT)
    except ValueError:
        return None


def new_name(kind: str) -> str:
    return f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"


def check_folder_name(name: str, value: object) -> None:
    if not (isinstance(value, str) and re.fullmatch("[^./\0][^/\0]*", value) and len(os.fsencode(value)) <= 200):
        raise ConfigError(
            f"{name} must be a folder's name of up to 200 bytes, with no '/' and no leading '.', not {value!r}."
        )


def is_occupied(path: Path) -> bool:
    """Whether it is a file, or a folder with something in it."""
    return path.is_file() or any(path.glob("*"))


class RunDirectory:
    """The paths in a run directory. Anyone may read it, and the one writer holds its lock with a `with` block."""

    before: Status
    """Within the `with` block, the status that it found."""
    across_hosts = False
    """Whether drivers on other hosts may try for the lock, as the jobs of a run on Slurm do."""

    def __init__(self, path: str | os.PathLike[str], url: str | None = None) -> None:
        self.path = expand(os.fspath(path)).absolute()
        self.location = url or str(self.path)
        """The path or URL to show to users. For a run at a URL, `path` is only its local copy."""
        self.tell: Callable[[str, str, bool], None] = self.log_now
        """Logs an event, given its name, its text and whether it is a warning. Any thread may call it."""
        self.pending_events: queue.SimpleQueue[tuple[str, str, bool]] = queue.SimpleQueue()
        """Events that wait for the controller to write them to `events.jsonl`."""
        self.checkpoints = self.path / "checkpoints"
        self.logs = self.path / "logs"
        self.metrics = self.path / "metrics.jsonl"
        self.events = self.path / "events.jsonl"
        self.config = self.path / "config.toml"
        self.identity = self.path / "identity.json"
        self.model = self.path / "model"
        self.exports = self.path / EXPORTS_FOLDER
        self.samples = self.path / "samples"
        self.staging = self.path / ".staging"
        self.control = self.path / ".control"
        self._status = self.path / "status.json"
        self._lock_path = self.path / LOCK

    def __enter__(self) -> Self:
        try:
            str(self.path).encode()
        except UnicodeEncodeError:  # events and messages to workers carry it
            raise RunDirectoryError(f"The path {str(self.path)!a} is not valid UTF-8. Choose another.") from None
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                self._check_folder_is_free()
                self.lock_file = stack.enter_context(self._lock_path.open("a"))
                take_lock(self.lock_file, "run", self.location, across_hosts=self.across_hosts)
                self._heartbeat = Heartbeat(self.path)
                stack.callback(self._heartbeat.stop)
                finish_replacing(self.path)
                self._open()
                status = self._stored_status()
                self._clean()
                for folder in (self.checkpoints, self.logs, self.staging):
                    folder.mkdir(exist_ok=True)
                self.before = status or Status(state="stopped")
                self.write_status(Status(step=self.before.step, checkpoints=self.before.checkpoints))
            except OSError as error:
                raise RunDirectoryError(
                    f"Cannot write the run directory {self.path}: {error.strerror}. Choose another, or make room."
                ) from error
            stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self.lock_file:
            self._clean()
            if (status := self._stored_status()) and status.state == "starting":
                with contextlib.suppress(OSError):  # the run was refused before it began
                    self.write_status(self.before)
            try:
                self._close(error)
            except ShoalError as problem:
                if error is None:
                    raise
                if str(problem) != str(error):  # what ended the run comes first
                    self.log_now("storage_failed", str(problem), True)
            finally:
                self._heartbeat.stop()
                release_lock(self.lock_file)

    def locate(self, path: Path) -> str:
        return f"{self.location}/{path.relative_to(self.path)}"

    def checkpoint_at(self, path: Path) -> Checkpoint:
        return Checkpoint(self.locate(path), None if self.location == str(self.path) else str(path))

    def replace_model(self, new: Path) -> None:
        """Make a whole export the run's model. The earlier one is kept, and the user's files stay."""
        replace_model(self.path, new)

    def log_now(self, event: str, text: str, warning: bool) -> None:
        logging.getLogger("shoal").log(logging.WARNING if warning else logging.INFO, "%s", text, extra={"event": event})

    # `RemoteRunDirectory` overrides the methods from here to `_close`. A local directory needs none of them.

    @property
    def storing(self) -> bool:
        """Whether an upload that `store_soon` asked for is under way. It is False during an outage."""
        return False

    def check(self) -> None:
        """Raise if this is no longer the run's writer."""

    def store_soon(self) -> None:
        """Starts to upload a checkpoint that has just been published."""

    def store(self) -> None:
        """Waits until all that has been written here is uploaded."""

    def give_up(self) -> None:
        """Ends any wait for an upload or a download. It is safe in a signal handler."""

    def fetch(self, path: Path) -> None:
        """Downloads a folder, or a file from a `listing`, unless it is here already."""

    def listing(self, folder: Path) -> list[Path]:
        """Returns a folder's files in order, including those that a reader must first `fetch`."""
        return sorted(folder.glob("*"))

    def release(self, checkpoint: Path) -> bool:
        """Frees the local copy of a checkpoint that has been uploaded. Returns whether it did."""
        return False

    def discard(self, folder: Path) -> None:
        """Says that a folder is about to be removed on purpose, so that it may be removed at the URL too."""

    def _open(self) -> None:
        """Called when the lock has been taken, before anything is read."""

    def _close(self, error: BaseException | None) -> None:
        """Called just before the lock is released, with what the `with` block raised."""

    def is_live(self) -> bool:
        return has_driver(self.path)

    def silent_since(self) -> float | None:
        """When the driver last gave a sign of life, if it should have given one since. This may take a few seconds."""
        return silent_since(self.path)

    def read_status(self) -> Status:
        was_live = self.is_live()
        if (status := self._stored_status()) is None:
            raise RunDirectoryError(f"{self.location} is not a run directory: it has no readable status.json.")
        if status.state not in ("finished", "stopped", "failed") and not (was_live or self.is_live()):
            return msgspec.structs.replace(status, state="killed", workers=[], stages=[], waiting_for=None)
        return status

    def write_status(self, status: Status) -> None:
        write_json(self._status, status)

    def _stored_status(self) -> Status | None:
        try:
            return parse_status(self.location, self._status.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _check_folder_is_free(self) -> None:
        if self._stored_status() is not None:
            return
        lock = first_bytes(self._lock_path)
        # A run's status may have been deleted or damaged. But other programs have a `.lock` too.
        if HOLDER.fullmatch(lock) and (
            b'"run_started"' in first_bytes(self.events) or any(self.checkpoints.glob(f"*/{MANIFEST}"))
        ):
            return

        def is_there(path: Path) -> bool:
            # A driver that started at the same moment may have made it a run by now. The lock then decides.
            return is_occupied(path) and self._stored_status() is None

        self._refuse_to_overwrite(is_there, bool(lock) and not HOLDER.fullmatch(lock), self.samples.glob("*"))

    def _refuse_to_overwrite(self, is_there: Callable[[Path], bool], has_lock: bool, samples: Iterable[Path]) -> None:
        """Raises if a folder that is not a run already has a file that a run would write."""
        results = (self.checkpoints, self.metrics, self.events, self.config, self.identity, self.model)
        taken = [*filter(is_there, (*results, self._status, self.staging, self.control))]
        taken += [self._lock_path] if has_lock else []
        taken += [self.samples for path in samples if re.fullmatch(r"(step|eval.*)-\d{8}\.jsonl", path.name)]
        if taken:
            raise RunDirectoryError(
                f"{self.location} is not a run directory, and a run there would overwrite its {taken[0].name}. "
                "Choose a new or empty folder."
            )

    def _clean(self) -> None:
        self.control.unlink(missing_ok=True)
        shutil.rmtree(self.staging, ignore_errors=True)
