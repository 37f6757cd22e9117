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
from shoal._runs.driver_lock import LockedError, has_driver, holder_of
from shoal._runs.run_directory import RunDirectory
from shoal._runs.same_run import Fact, Facts, differences
from shoal.cluster import Runtime, SlurmRuntime, requeue_when_warned
from shoal.errors import ClusterError, ConfigError, RunDirectoryError
from shoal.wire import Address

_INVITATION = ".slurm"
_INVITATION_S = 30.0  # for how long after taking its lock a driver may take to write it
_POLL_S = 0.5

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
    is_at_url: bool = False

    @classmethod
    def of_run(cls, directory: RunDirectory, *, is_named: bool = True) -> "Place":
        def writing(across_hosts: bool) -> RunDirectory:
            directory.across_hosts = across_hosts
            return directory

        is_at_url = directory.location != str(directory.path)
        return cls(directory.path, writing, lambda: set(directory.checkpoints.glob("*")), is_named, is_at_url)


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
    facts = command() | {"Shoal's version": Fact(__version__, __version__)}
    obstacle: list[str] = []
    with requeue_when_warned(runtime.job, lambda: next(iter(obstacle), None)), contextlib.ExitStack() as stack:
        while True:
            try:
                stack.enter_context(place.writing(True))
                break
            except LockedError as locked:
                if _lend_nodes(runtime, place.path, facts, locked):
                    yield False
                    return
                runtime.expects_jobs = True
        address = stack.enter_context(runtime.inviting())
        _invite(runtime, place, _Invitation(holder_of(place.path), runtime.job.name, address, facts))
        before = place.saved()
        try:
            yield True
        except SystemExit:
            if not place.is_named:
                obstacle.append("Its run has no name, and would start afresh.")
            elif place.saved() == before:
                obstacle.append("It saved nothing, and so might never finish. Give it more --time, or save more often.")
            raise
        (place.path / _INVITATION).unlink(missing_ok=True)


def _invite(runtime: SlurmRuntime, place: Place, invitation: _Invitation) -> None:
    """Also checks that the job's nodes see the invitation, since a requeued job may have its driver on any of them."""
    path, content = place.path / _INVITATION, msgspec.json.encode(invitation)
    try:
        write_atomically(path, content, 0o600)
    except OSError as error:
        raise RunDirectoryError(f"Cannot write in {place.path}: {error.strerror}.") from error
    if not place.is_at_url and (blind := runtime.nodes_without(path, content)):
        path.unlink()
        raise ClusterError(
            f"{place.path} is not shared with {join_first(5, blind)}, so a requeued job could not resume from it. "
            "Choose a folder on a file system that every node has, such as your home or the cluster's scratch."
        )


def _lend_nodes(runtime: SlurmRuntime, folder: Path, facts: Facts, locked: LockedError) -> bool:
    """Serve the folder's driver until it has gone. Returns whether it ended its run."""
    if (invitation := _await_invitation(folder, locked)) is None:
        return False
    if changes := differences(invitation.facts, facts, str):
        raise ConfigError(
            f"Slurm job {invitation.job} is running another command in {folder}: {'; '.join(changes.values())}. "
            "To join it, give the same command. To change its number of workers, use `shoal scale`."
        )
    job = runtime.job
    with contextlib.ExitStack() as stack:
        steps = None
        if invitation.job != job.name:  # Otherwise `srun` started several copies, and the first has the nodes.
            steps = stack.enter_context(runtime.lend_nodes(invitation.address))
            _log.warning(
                "Job %s is running this already, so job %s lends it %s. They are used up to its maximum of workers. "
                "`shoal status %s` shows them.",
                *(invitation.job, job.name, counted(len(job.nodes), "node"), folder),
            )
        try:
            while has_driver(folder):
                if _read(folder) not in (None, invitation):
                    return False
                if steps is not None and steps.failure is not None and steps.awaited == set(job.nodes):
                    raise ClusterError(steps.failure)
                time.sleep(_POLL_S)
        except (SystemExit, KeyboardInterrupt):
            if steps is not None:
                steps.leave()
            raise
    return _read(folder) is None


def _await_invitation(folder: Path, locked: LockedError) -> _Invitation | None:
    """Returns None if the driver has gone meanwhile, and raises `locked` if it is not one that takes other jobs."""
    deadline = time.monotonic() + _INVITATION_S
    while has_driver(folder):
        holder = holder_of(folder)
        if (invitation := _read(folder)) is not None and invitation.holder == holder:
            return invitation
        if holder.isdigit() or time.monotonic() > deadline:  # The first is not on Slurm.
            raise RunDirectoryError(f"{locked} A job can join only your own run, and only one that is on Slurm.")
        time.sleep(_POLL_S / 5)
    return None


def _read(folder: Path) -> _Invitation | None:
    try:
        return msgspec.json.decode((folder / _INVITATION).read_bytes(), type=_Invitation)
    except (OSError, ValueError):
        return None
