"""Checkpoints as users see them: a folder each, and the setting for which of them a run keeps."""

import contextlib
import filecmp
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from shoal._base import check_count, files_in, listed, refuses, replacing, sum_file, write_atomically
from shoal._runs.buckets import in_parallel, is_safe_name, open_bucket, url_of
from shoal._runs.checkpoint_manifest import MANIFEST, PLACEHOLDER, UNFINISHED, parse_listing
from shoal.errors import CheckpointError, ConfigError, StorageError

_MARK = "user.shoal.xxh3"
_METADATA = ".metadata.json"  # as in Ray's checkpoints
_BY_REPORT = "Give report() a checkpoint when you want one."


@refuses(filesystem="Give an fsspec URL as the path.")
@dataclass(frozen=True)
class Checkpoint:
    """A folder of files.

    Attributes:
        path: Where it is: a local folder, or a URL if the run's `storage_path` is one.
    """

    path: str
    _local_copy: str | None = field(default=None, repr=False, compare=False)

    @classmethod
    def from_directory(cls, path: str | os.PathLike[str]) -> "Checkpoint":
        """Returns a checkpoint for an existing folder. `report` copies the files, so you may delete them afterwards."""
        checkpoint = cls(str(Path(path).absolute()))
        checkpoint._check()
        return checkpoint

    @contextlib.contextmanager
    def as_directory(self) -> Iterator[str]:
        """Yields a local folder with the files, for reading only. One at a URL is downloaded for the `with` block."""
        if (folder := self._local()) is not None:
            yield folder
            return
        with tempfile.TemporaryDirectory(prefix="checkpoint-") as folder:
            self._download(Path(folder))
            yield folder

    def to_directory(self, path: str | os.PathLike[str] | None = None) -> str:
        """Copy the files into `path`, or into a new temporary folder, and return that.

        A file there is replaced only if this method wrote it, and it has not been changed since.
        """
        source = self._local()
        target = Path(tempfile.mkdtemp(prefix="checkpoint-") if path is None else path)
        if source is not None:
            _copy(Path(source), target)
        elif not any(target.glob("*")):
            self._download(target)
            for name in files_in(target):
                _mark_as_copy(target / name)
        else:
            with tempfile.TemporaryDirectory(prefix=".checkpoint-", dir=target) as downloaded:
                self._download(Path(downloaded))
                _copy(Path(downloaded), target)
        return str(target) if path is None else os.fspath(path)

    def get_metadata(self) -> dict[str, Any]:
        """What `set_metadata` stored, or an empty dict."""
        with self.as_directory() as folder:
            path = Path(folder, _METADATA)
            return dict(json.loads(path.read_bytes())) if path.exists() else {}

    def set_metadata(self, metadata: Mapping[str, Any]) -> None:
        """Store JSON-like values in the checkpoint's folder. Do it before `report`."""
        if url_of(self.path) is not None or Path(self.path, MANIFEST).exists():
            raise CheckpointError(
                f"{self.path} is a run's checkpoint, which cannot change. Call set_metadata before report(), or on a "
                "copy from to_directory()."
            )
        write_atomically(Path(self.path, _METADATA), json.dumps(dict(metadata)).encode())

    def update_metadata(self, metadata: Mapping[str, Any]) -> None:
        """As `set_metadata`, but keys that `metadata` lacks stay."""
        self.set_metadata({**self.get_metadata(), **metadata})

    def _local(self) -> str | None:
        if url_of(self.path) is None:
            self._check()
            return self.path
        copy = self._local_copy
        return copy if copy and Path(copy, MANIFEST).exists() and not Path(copy, PLACEHOLDER).exists() else None

    def _download(self, target: Path) -> None:
        bucket = open_bucket(self.path)

        def download(name: str) -> None:
            if not bucket.download(name, target / name):
                raise StorageError(f"{name} is missing")

        try:
            manifest = bucket.read(MANIFEST)
            target.mkdir(parents=True, exist_ok=True)
            if manifest is not None:
                names = {*bucket.entries(), *filter(is_safe_name, parse_listing(manifest).files or ())}
                in_parallel(download, sorted(names - {MANIFEST, UNFINISHED}))
            if manifest is None or manifest != bucket.read(MANIFEST):
                raise StorageError("it is not there, or is being replaced")
        except StorageError as error:
            raise CheckpointError(f"Cannot read the checkpoint {self.path}: {error}.") from error

    def _check(self) -> None:
        if not Path(self.path).is_dir():
            raise CheckpointError(f"{self.path} is not a folder. A checkpoint is a folder that holds your files.")


@refuses(checkpoint_frequency=(0, _BY_REPORT), checkpoint_at_end=(False, _BY_REPORT))
@dataclass(frozen=True)
class CheckpointConfig:
    """Which checkpoints stay on disk. The latest always does.

    Attributes:
        num_to_keep: How many to keep: the newest, or the best if there is a score. None keeps all. Reported
            checkpoints and a loop's own are counted apart.
        checkpoint_score_attribute: The metric that ranks them, such as "loss", or "eval/loss" for a nested one. A
            checkpoint without it, or with NaN, ranks last. Until one has it, all are kept.
        checkpoint_score_order: Whether "max" or "min" is best.
        keep_newest: Keep the newest `num_to_keep` although there is a score, and the best one beside them.
    """

    num_to_keep: int | None = None
    checkpoint_score_attribute: str | None = None
    checkpoint_score_order: Literal["max", "min"] = "max"
    keep_newest: bool = False

    def __post_init__(self) -> None:
        if self.num_to_keep is not None:
            check_count("num_to_keep", self.num_to_keep)
        if self.checkpoint_score_order not in ("max", "min"):
            raise ConfigError(f"checkpoint_score_order must be 'max' or 'min', not {self.checkpoint_score_order!r}.")


def _copy(source: Path, target: Path) -> None:
    walk = os.walk(source, followlinks=True)
    names = [os.path.relpath(Path(parent, name), source) for parent, _, files in walk for name in files]
    if (target / MANIFEST).exists():
        raise CheckpointError(f"{target} is a run's checkpoint, which a copy would damage. Choose another folder.")
    if others := [name for name in names if Path(name).name != MANIFEST and _would_lose(source / name, target / name)]:
        raise CheckpointError(
            f"{target} holds files that a copy of the checkpoint would overwrite: {listed(others)}. "
            "Choose another folder, or move them."
        )

    def copy(file: str, to: str) -> None:
        # By a rename, since the file that is there may be a link to another checkpoint's.
        with replacing(Path(to)) as partial:
            _mark_as_copy(Path(shutil.copy2(file, partial)))

    shutil.copytree(source, target, dirs_exist_ok=True, ignore=shutil.ignore_patterns(MANIFEST), copy_function=copy)


def _mark_as_copy(copy: Path) -> None:
    """Stores the file's checksum in an extended attribute, where the file system has those."""
    with contextlib.suppress(OSError):
        os.setxattr(copy, _MARK, sum_file(copy).xxh3.encode())


def _would_lose(new: Path, there: Path) -> bool:
    if not there.is_file():
        return there.exists()
    with contextlib.suppress(OSError):
        if os.getxattr(there, _MARK) == sum_file(there).xxh3.encode():
            return False
    return not filecmp.cmp(new, there, shallow=False)
