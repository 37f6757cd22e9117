"""Several Slurm jobs with the same command: one drives the run, and the others lend it their nodes.

The driver leaves an invitation in the directory, which only its user can read. It removes that when the run is over.
If the driver has gone and the invitation is still there, the run was interrupted, and one of the other jobs resumes it.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from shoal._base import counted, join_first, write_atomically
from shoal._runs.driver_lock import LOCK, LockedError, has_driver, holder_of, silent_since
from shoal._runs.remote_run import open_for_reading
from shoal._runs.run_directory import RunDirectory
from shoal._runs.same_run import Fact, Facts, differences
from shoal.cluster import Runtime, SlurmRuntime
from shoal.errors import ClusterError, ConfigError, RunDirectoryError, TrainingFailedError
from shoal.wire import Address

_INVITATION = ".slurm"
_POLL_S = 0.5
_SILENT_S, _REMINDER_S = 5.0, 60.0

_log = logging.getLogger("shoal")


@dataclass(frozen=True)
class Place:
    """The directory of a run or of a sweep."""

    path: Path
    writing: Callable[[bool], AbstractContextManager[object]]
    """Holds its lock. It is told whether drivers on other hosts may try for that too."""
    saved: Callable[[], object]
    """Gives a value that changes whenever more work has been saved."""
    is_named: bool = True
    """Whether the same command would find it again."""
    url: str | None = None
    """Where the run is, if `path` is only its local copy."""

    @classmethod
    def of_run(cls, directory: RunDirectory, *, is_named: bool = True) -> "Place":
        def writing(across_hosts: bool) -> RunDirectory:
            directory.across_hosts = across_hosts
            return directory

        url = None if directory.location == str(directory.path) else directory.location
        return cls(directory.path, writing, lambda: set(directory.checkpoints.glob("*")), is_named, url)


class _Invitation(msgspec.Struct):
    holder: str
    job: str
    address: Address
    facts: Facts


@contextlib.contextmanager
def drive_or_join(runtime: Runtime, place: Place, command: Callable[[], Facts]) -> Iterator[bool]:
    """Yields True while this process holds the directory's lock, or False once a run that it had joined is over.

    `command` describes what the user asked for. A job joins only a run that was asked for the same.
    """
    if not isinstance(runtime, SlurmRuntime):
        with place.writing(False):
            yield True
        return
    from shoal import __version__

    if not place.is_named:
        _log.warning("The run has no name, so a requeued job would start it afresh. Give its RunConfig a name.")
        runtime.signals.would_start_afresh = True
    facts = command() | {"Shoal's version": Fact(__version__, __version__)}
    with contextlib.ExitStack() as stack:
        while (locked := _try_to_drive(place, stack)) is not None:
            if _lend_nodes(runtime, place, facts, locked):
                yield False
                return
        address = stack.enter_context(runtime.inviting())
        _invite(runtime, place, _Invitation(holder_of(place.path), runtime.job.name, address, facts))
        before, invitation = place.saved(), place.path / _INVITATION
        try:
            yield True
        except TrainingFailedError:  # Every other job would only fail in the same way.
            invitation.unlink(missing_ok=True)
            raise
        finally:
            runtime.signals.has_progressed |= place.saved() != before
        invitation.unlink(missing_ok=True)


def _try_to_drive(place: Place, stack: contextlib.ExitStack) -> str | None:
    """Returns the refusal if another driver has the lock."""
    try:
        stack.enter_context(place.writing(True))
    except LockedError as error:
        return str(error)
    return None


def _invite(runtime: SlurmRuntime, place: Place, invitation: _Invitation) -> None:
    """Also checks that the job's nodes see the invitation, since a requeued job may have its driver on any of them."""
    path, content = place.path / _INVITATION, msgspec.json.encode(invitation)
    try:
        write_atomically(path, content, 0o600)
    except OSError as error:
        raise RunDirectoryError(f"Cannot write in {place.path}: {error.strerror}.") from error
    if place.url is None and (blind := runtime.nodes_without(path, content)):
        path.unlink()
        raise ClusterError(
            f"{place.path} is not shared with {join_first(5, blind)}, so a requeued job could not resume from it. "
            "Choose a folder on a file system that every node has, such as your home or the cluster's scratch."
        )


def _lend_nodes(runtime: SlurmRuntime, place: Place, facts: Facts, locked: str) -> bool:
    """Serve the directory's driver until it has gone. Returns whether it ended its run."""
    folder, job, invitation, steps = place.path, runtime.job, None, None
    remind_at = time.monotonic() + _SILENT_S
    with contextlib.ExitStack() as stack:
        try:
            while has_driver(folder):
                found, is_silent = _read(folder, locked), silent_since(folder) is not None
                if invitation is not None and found not in (None, invitation):
                    return False
                if invitation is None and found is not None and found.holder == holder_of(folder) and not is_silent:
                    _check_may_join(job.name, invitation := found, facts, folder, locked)
                    steps = stack.enter_context(runtime.lend_nodes(invitation.address))
                    runtime.expects_jobs = runtime.signals.has_progressed = True
                    _log.warning(
                        "Job %s is running this already, so job %s lends it %s. They are used up to its maximum of "
                        "workers. `shoal status %s` shows them.",
                        *(invitation.job, job.name, counted(len(job.nodes), "node"), place.url or folder),
                    )
                if steps is not None and steps.failure and steps.awaited == set(job.nodes) and not is_silent:
                    raise ClusterError(steps.failure)
                if (is_silent or invitation is None) and time.monotonic() > remind_at:
                    remind_at = time.monotonic() + _REMINDER_S
                    stale = f" It is silent. If its node has died, delete {folder / LOCK}." if is_silent else ""
                    _log.warning("Waiting for the run's driver, process %s.%s", holder_of(folder), stale)
                time.sleep(_POLL_S)
        except (SystemExit, KeyboardInterrupt):
            if steps is not None:
                steps.leave()
            raise
    if invitation is None or _read(folder, locked) is not None:
        return False
    if place.url is None:
        return True
    with open_for_reading(place.url) as ended:  # Its local copy goes whenever its driver does.
        return ended.read_status().state in ("finished", "failed")


def _check_may_join(job: str, invitation: _Invitation, facts: Facts, folder: Path, locked: str) -> None:
    if invitation.job == job:
        raise RunDirectoryError(locked)
    if changes := differences(invitation.facts, facts, str):
        raise ConfigError(
            f"Slurm job {invitation.job} is running another command in {folder}: {'; '.join(changes.values())}. "
            "To join it, give the same command. To change its number of workers, use `shoal scale`."
        )


def _read(folder: Path, locked: str) -> _Invitation | None:
    """Raises if the folder's driver is not one that this job could join."""
    refusal = RunDirectoryError(f"{locked} A job can join only your own run, and only one that is on Slurm.")
    if holder_of(folder).isdigit():
        raise refusal
    try:
        return msgspec.json.decode((folder / _INVITATION).read_bytes(), type=_Invitation)
    except PermissionError:
        raise refusal from None
    except (OSError, ValueError):
        return None
