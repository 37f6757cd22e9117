"""A checkpoint as users see it: a folder."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from shoal.errors import CheckpointError, StorageError
from shoal.train._stored.bucket import Bucket, each, url_of

MANIFEST = ".shoal-checkpoint.json"
UNFINISHED = ".shoal-uploading"
"""At a URL, it marks a folder whose files are coming or going."""
STUB = ".shoal-elsewhere"
"""In the local copy of a run at a URL, it marks a folder whose files have not been fetched."""


@dataclass(frozen=True)
class Checkpoint:
    """A folder of files.

    Attributes:
        path: Where it is: a local folder, or a URL if the run's `storage_path` is one.
    """

    path: str
    _nearby: str | None = field(default=None, repr=False, compare=False)

    @classmethod
    def from_directory(cls, path: str | os.PathLike[str]) -> "Checkpoint":
        """Refer to a folder. `report` copies it, so it may be deleted or rewritten afterwards."""
        checkpoint = cls(str(Path(path).absolute()))
        checkpoint._check()
        return checkpoint

    @contextlib.contextmanager
    def as_directory(self) -> Iterator[str]:
        """The folder, for reading only. One at a URL is downloaded for the length of the block."""
        if (folder := self._local()) is not None:
            yield folder
            return
        with tempfile.TemporaryDirectory(prefix="checkpoint-") as folder:
            yield self.to_directory(folder)

    def to_directory(self, path: str | os.PathLike[str] | None = None) -> str:
        """Copy the files into `path`, or into a new temporary folder, and return that."""
        source = self._local()
        target = tempfile.mkdtemp(prefix="checkpoint-") if path is None else os.fspath(path)
        if source is None:
            self._download(Path(target))
        else:
            shutil.copytree(source, target, dirs_exist_ok=True, ignore=shutil.ignore_patterns(MANIFEST))
        return target

    def _local(self) -> str | None:
        if url_of(self.path) is None:
            self._check()
            return self.path
        is_whole = self._nearby and Path(self._nearby, MANIFEST).exists() and not Path(self._nearby, STUB).exists()
        return self._nearby if is_whole else None

    def _download(self, target: Path) -> None:
        bucket = Bucket(self.path)

        def download(name: str) -> None:
            if not bucket.download(name, target / name):
                raise StorageError(f"{name} has gone")

        try:
            manifest = bucket.read(MANIFEST)
            target.mkdir(parents=True, exist_ok=True)
            if manifest is not None:
                each(download, sorted(bucket.sizes().keys() - {MANIFEST, UNFINISHED}))
            if manifest is None or manifest != bucket.read(MANIFEST):
                raise StorageError("it is not there, or is being replaced")
        except StorageError as error:
            raise CheckpointError(f"Cannot read the checkpoint {self.path}: {error}.") from error

    def _check(self) -> None:
        if not Path(self.path).is_dir():
            raise CheckpointError(f"{self.path} is not a folder. A checkpoint is a folder that holds your files.")
