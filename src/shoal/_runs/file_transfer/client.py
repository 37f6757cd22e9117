"""A worker's side: it reads the driver's folders, and writes into its staging area.

The workers of a node share its copy of a folder, and a copy that none of them holds is removed.
"""

import contextlib
import errno
import fcntl
import functools
import os
import shutil
import socket
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TypeVar

import xxhash

from shoal._base import cache_folder, try_lock
from shoal._runs.checkpoint_staging import Sink, StagedFiles, StagingFolder
from shoal._runs.file_transfer import protocol as p
from shoal.errors import ClusterError
from shoal.wire import Stream

_PAUSES_S = (0.1, 1.0, 5.0)
_UNREACHABLE = (errno.EHOSTUNREACH, errno.ENETUNREACH)

_Result = TypeVar("_Result")


class FileClient:
    """Fetched folders are kept until `close`. `file_server` is None if all workers are on the driver's machine."""

    def __init__(
        self, file_server: p.FileServerAddress | None, staging: Path, owner: str, on_progress: Callable[[], None]
    ) -> None:
        self._server, self._staging, self._owner, self._on_progress = file_server, staging, owner, on_progress
        self._held = contextlib.ExitStack()

    def fetch(self, folder: Path, check: Callable[[], None]) -> Path:
        """Returns the folder if this node sees the same files there, or else a copy. `check` may raise to give up."""
        if (server := self._server) is None:
            return folder

        def progressed() -> None:
            self._on_progress()
            check()

        def attempt() -> Path:
            with contextlib.closing(server.connect()) as stream:
                stream.send(p.List(str(folder)))
                files = p.answer_from(stream)
                if files and all(_is_here(folder / name, version) for name, version in files.items()):
                    return folder
                key = xxhash.xxh3_128_hexdigest(repr((str(folder), sorted(files.items()))).encode())
                fill = functools.partial(_download, stream, str(folder), files, progressed)
                return self._held.enter_context(_held_copy(key, fill, progressed))

        try:
            return _with_retries(attempt)
        except OSError as error:
            if error.errno == errno.ENOENT and error.filename is None:  # it is gone from the driver too
                return folder
            fix = "Make room there, or set XDG_CACHE_HOME on that node."
            raise ClusterError(
                f"The node {socket.gethostname()} cannot see {folder}, and cannot copy it from the driver into "
                f"{cache_folder()}: {error}. {'Check the network between them.' if _is_network_error(error) else fix}"
            ) from error

    def send(self, folder: Path, rename: str | None = None) -> StagedFiles:
        """Copy a folder into the staging area."""

        def attempt() -> StagedFiles:
            with self.stage(rename) as stage:
                stage.copy(folder)
            return stage.staged

        return _with_retries(attempt)

    def stage(self, rename: str | None = None) -> StagingFolder:
        if self._server is None or self.shares_disk:
            return StagingFolder(self._staging, self._owner, self._on_progress)
        return _RemoteStagingFolder(self._staging, self._owner, self._on_progress, self._server, rename)

    @contextlib.contextmanager
    def delivery(self, name: str) -> Iterator[Path]:
        """Yields a path for a new folder, which is then moved to `.staging/NAME`, unless that exists already."""
        if self.shares_disk:
            yield (partial := self._staging / f"delivery-{uuid.uuid4().hex}")
            if not (self._staging / name).exists():
                partial.rename(self._staging / name)
            return
        with _held_copy(uuid.uuid4().hex, lambda folder: None, lambda: None) as scratch:
            yield (partial := Path(tempfile.mkdtemp(dir=scratch)))
            self.send(partial, name)
            shutil.rmtree(partial)

    def close(self) -> None:
        self._held.close()

    @functools.cached_property
    def shares_disk(self) -> bool:
        try:
            return self._server is None or Path(self._server.shared_disk_marker).exists()
        except OSError:  # a folder of that name is here, and is another user's
            return False


class _RemoteStagingFolder(StagingFolder):
    def __init__(
        self, area: Path, owner: str, on_progress: Callable[[], None], server: p.FileServerAddress, rename: str | None
    ) -> None:
        super().__init__(area, owner, on_progress)
        self._server, self._rename = server, rename
        self._stream: Stream | None = None

    def write(self, data: memoryview, /) -> None:
        self._connected().send(len(data), [data])

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[Sink]:
        self._connected().send(p.Put(self.staged.folder, name))
        try:
            yield self
            self.write(memoryview(b""))
        except BaseException:
            self._disconnect()
            raise
        p.answer_from(self._connected())

    def _make_folder(self, name: Path) -> None:
        pass

    def _finish(self, *, keep: bool) -> None:
        try:
            self._connected().send(p.Finish(self.staged.folder, keep, self._rename))
            p.answer_from(self._connected())
        finally:
            self._disconnect()

    def _connected(self) -> Stream:
        self._stream = self._stream or self._server.connect()
        return self._stream

    def _disconnect(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()


def _with_retries(attempt: Callable[[], _Result]) -> _Result:
    for pause in _PAUSES_S:
        try:
            return attempt()
        except OSError as error:
            if not _is_network_error(error.__cause__ or error):
                raise
        time.sleep(pause)
    return attempt()


def _is_network_error(error: BaseException) -> bool:
    return isinstance(error, ConnectionError | TimeoutError) or getattr(error, "errno", None) in _UNREACHABLE


def _is_here(path: Path, version: p.Version) -> bool:
    try:
        return p.version_of(path.stat()) == version
    except OSError:
        return False


def _download(
    stream: Stream, folder: str, files: dict[str, p.Version], progressed: Callable[[], None], into: Path
) -> None:
    buffer = memoryview(bytearray(p.CHUNK))
    for name, version in files.items():
        stream.send(p.Get(folder, name))
        if p.answer_from(stream) != {name: version}:
            raise ConnectionError(f"{name} changed meanwhile")
        (into / name).parent.mkdir(parents=True, exist_ok=True)
        with (into / name).open("wb") as file:
            for start in range(0, version[0], p.CHUNK):
                stream.receive_bytes([chunk := buffer[: version[0] - start]])
                file.write(chunk)
                progressed()


@contextlib.contextmanager
def _held_copy(key: str, fill: Callable[[Path], None], on_wait: Callable[[], None]) -> Iterator[Path]:
    """Yields this node's copy of a folder. Of the workers that ask at once, one calls `fill` and the others wait."""
    entry = cache_folder() / "copies" / key
    with _hold(entry):
        with (entry / "filling").open("a") as turn:
            while not try_lock(turn):
                on_wait()
                time.sleep(0.02)
            if not (entry / "files").exists():
                remove_unheld()
                shutil.rmtree(entry / "partial", ignore_errors=True)
                (entry / "partial").mkdir()
                fill(entry / "partial")
                (entry / "partial").rename(entry / "files")
        yield entry / "files"


def remove_unheld() -> None:
    for entry in (cache_folder() / "copies").glob("*"):
        with contextlib.suppress(OSError), (entry / "held").open("a") as lock:
            if try_lock(lock) and _is_current(lock):
                shutil.rmtree(entry.rename(entry.with_name(f"trash-{uuid.uuid4().hex}")))


def _hold(entry: Path) -> IO[str]:
    while True:
        entry.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack, contextlib.suppress(FileNotFoundError):
            lock = stack.enter_context((entry / "held").open("a+"))
            fcntl.flock(lock, fcntl.LOCK_SH)
            if _is_current(lock):  # else it was being removed
                stack.pop_all()
                return lock


def _is_current(lock: IO[str]) -> bool:
    return os.path.samestat(os.fstat(lock.fileno()), Path(lock.name).stat())
