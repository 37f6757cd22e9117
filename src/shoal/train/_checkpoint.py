"""A checkpoint as users see it: a folder."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from shoal.errors import CheckpointError

MANIFEST = ".shoal-checkpoint.json"


@dataclass(frozen=True)
class Checkpoint:
    """A folder of files."""

    path: str

    @classmethod
    def from_directory(cls, path: str | os.PathLike[str]) -> "Checkpoint":
        """Refer to a folder. `report` copies it, so it may be deleted or rewritten afterwards."""
        checkpoint = cls(str(Path(path).absolute()))
        checkpoint._check()
        return checkpoint

    @contextlib.contextmanager
    def as_directory(self) -> Iterator[str]:
        """The folder, for reading only."""
        self._check()
        yield self.path

    def to_directory(self, path: str | os.PathLike[str] | None = None) -> str:
        """Copy the files into `path`, or into a new temporary folder, and return that."""
        self._check()
        target = tempfile.mkdtemp(prefix="checkpoint-") if path is None else os.fspath(path)
        shutil.copytree(self.path, target, dirs_exist_ok=True, ignore=shutil.ignore_patterns(MANIFEST))
        return target

    def _check(self) -> None:
        if not Path(self.path).is_dir():
            raise CheckpointError(f"{self.path} is not a folder. A checkpoint is a folder that holds your files.")
