"""A worker's side: it reads the driver's folders, and writes into its staging area."""

import contextlib
import errno
import functools
import shutil
import socket
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import xxhash

from shoal._base import cache_folder
from shoal._runs.checkpoint_staging import Sink, StagedFiles, StagingFolder
from shoal._runs.file_transfer import protocol as p
from shoal._runs.file_transfer.node_copies import held_copy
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
        self._file_server, self._staging, self._owner, self._on_progress = file_server, staging, owner, on_progress
        self._held = contextlib.ExitStack()

    def fetch(self, folder: Path, check: Callable[[], None]) -> Path:
        """Returns the folder if this node sees the same files there, or else a copy. `check` may raise to give up."""
        if self._file_server is None:
            return folder

        def progressed() -> None:
            self._on_progress()
            check()

        def attempt(file_server: p.FileServerAddress) -> Path:
            with contextlib.closing(_connect(file_server)) as stream:
                stream.send(p.List(str(folder)))
                files = p.answer_from(stream)
                if files and all(_is_here(folder / name, version) for name, version in files.items()):
                    return folder
                key = xxhash.xxh3_128_hexdigest(repr((str(folder), sorted(files.items()))).encode())
                fill = functools.partial(_download, stream, str(folder), files, progressed)
                return self._held.enter_context(held_copy(key, fill, progressed))

        try:
            return _with_retries(functools.partial(attempt, self._file_server))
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
        if self.shares_disk:
            return StagingFolder(self._staging, self._owner, self._on_progress)
        assert self._file_server is not None
        return _RemoteStagingFolder(self._staging, self._owner, self._on_progress, self._file_server, rename)

    @contextlib.contextmanager
    def delivery(self, name: str) -> Iterator[Path]:
        """Yields a path for a new folder, which is then moved to `.staging/NAME`, unless that exists already."""
        if self.shares_disk:
            yield (partial := self._staging / f"delivery-{uuid.uuid4().hex}")
            if not (self._staging / name).exists():
                partial.rename(self._staging / name)
            return
        with held_copy(uuid.uuid4().hex, lambda folder: None, lambda: None) as scratch:
            yield (partial := Path(tempfile.mkdtemp(dir=scratch)))
            self.send(partial, name)
            shutil.rmtree(partial)

    def close(self) -> None:
        self._held.close()

    @functools.cached_property
    def shares_disk(self) -> bool:
        try:
            return self._file_server is None or Path(self._file_server.shared_disk_marker).exists()
        except OSError:  # a folder of that name is here, and is another user's
            return False


class _RemoteStagingFolder(StagingFolder):
    def __init__(
        self,
        area: Path,
        owner: str,
        on_progress: Callable[[], None],
        file_server: p.FileServerAddress,
        rename: str | None,
    ) -> None:
        super().__init__(area, owner, on_progress)
        self._file_server, self._rename = file_server, rename
        self._stream: Stream | None = None

    def write(self, data: memoryview, /) -> None:
        self._connected().send(p.Chunk(len(data)), [data])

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

    def _keep(self) -> None:
        self._finish(keep=True)

    def _drop(self) -> None:
        with contextlib.suppress(OSError):  # If this fails, the controller deletes the folder later.
            self._finish(keep=False)

    def _finish(self, *, keep: bool) -> None:
        try:
            self._connected().send(p.Finish(self.staged.folder, keep, self._rename))
            p.answer_from(self._connected())
        finally:
            self._disconnect()

    def _connected(self) -> Stream:
        self._stream = self._stream or _connect(self._file_server)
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


def _connect(file_server: p.FileServerAddress) -> Stream:
    return Stream.connect(
        (file_server.host, file_server.port), file_server.secret, encrypt_bulk=file_server.encrypt_bulk
    )


def _is_here(path: Path, version: p.Version) -> bool:
    try:
        status = path.stat()
    except OSError:
        return False
    return (status.st_size, status.st_mtime_ns) == version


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
