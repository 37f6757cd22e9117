"""How a worker writes a checkpoint: into the run's `.staging/`, with checksums, for the controller to publish."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import msgspec
import xxhash

from shoal._base import FileSum, flush_to_disk
from shoal._runs.checkpoint_manifest import MANIFEST
from shoal.errors import CheckpointError

_CHUNK = 4 << 20


class StagedFiles(msgspec.Struct):
    """The files that one worker has written into a folder of `.staging/`, which are not yet a checkpoint."""

    folder: str
    files: dict[str, FileSum]
    rank: int = 0
    """The worker's rank, if the files were given to `report`."""


class Sink(Protocol):
    def write(self, data: memoryview, /) -> object: ...


class SummingWriter:
    """Writes to a file, and computes the checksum. It keeps any `OSError`, which `torch.save` would disguise."""

    def __init__(self, file: Sink, on_progress: Callable[[], None]) -> None:
        self._file, self._on_progress = file, on_progress
        self.digest, self.size = xxhash.xxh3_128(), 0
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        view = memoryview(data)
        for start in range(0, len(view), _CHUNK):
            chunk = view[start : start + _CHUNK]
            self.digest.update(chunk)
            try:
                self._file.write(chunk)
            except OSError as error:
                self.error = error
                raise
            self._on_progress()
        self.size += len(view)
        return len(view)

    def flush(self) -> None:
        pass


class StagingFolder:
    """Writes a new folder in `.staging/`. If its `with` block fails, the folder is removed."""

    def __init__(self, area: Path, owner: str, on_progress: Callable[[], None]) -> None:
        self.staged = StagedFiles(f"{owner}.{uuid.uuid4().hex}", {})
        self._path = area / self.staged.folder
        self._on_progress = on_progress

    def __enter__(self) -> "StagingFolder":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            try:
                self._finish(keep=True)
            except OSError as late:
                error = late
        if error is not None:
            with contextlib.suppress(OSError):  # The controller then deletes the folder later.
                self._finish(keep=False)
        if isinstance(error, OSError):
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            raise CheckpointError(
                f"Cannot write a checkpoint in {self._path.parent.parent}: {error}. Earlier checkpoints are whole."
                + (" Free some space there, or keep fewer checkpoints." if full else "")
            ) from error

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[SummingWriter]:
        with self._open(name) as file:
            writer = SummingWriter(file, self._on_progress)
            try:
                yield writer
            finally:
                if writer.error is not None:
                    raise writer.error
            self.staged.files[name] = FileSum(writer.size, writer.digest.hexdigest())

    def copy(self, source: Path) -> None:
        """Copy a folder's files, following links."""
        if self._path.resolve().is_relative_to(source.resolve()):
            raise OSError(errno.EINVAL, f"{source} holds the run directory itself; save into a folder of its own")
        for folder, _, names in os.walk(source, followlinks=True, onerror=_raise):
            inside = Path(folder).relative_to(source)
            self._make_folder(inside)
            for name in names:
                if name != MANIFEST:
                    with Path(folder, name).open("rb") as file, self.create(str(inside / name)) as writer:
                        shutil.copyfileobj(file, writer, _CHUNK)

    def _open(self, name: str) -> contextlib.AbstractContextManager[Sink]:
        self._make_folder(Path(name).parent)
        return (self._path / name).open("wb")

    def _make_folder(self, name: Path) -> None:
        (self._path / name).mkdir(parents=True, exist_ok=True)

    def _finish(self, *, keep: bool) -> None:
        if not keep:
            shutil.rmtree(self._path, ignore_errors=True)
            return
        for name in self.staged.files:  # Flushing last lets a snapshot free its memory sooner.
            flush_to_disk([self._path / name])
            self._on_progress()


def _raise(error: OSError) -> None:
    raise error
