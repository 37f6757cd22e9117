"""The sealed folders of a run's local copy.

One whose files are only at the URL is a *stub*: it has its seal, a marker, and an empty file for each other file.
"""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from shoal._base import files_in
from shoal._runs.buckets import Bucket, each
from shoal._runs.checkpoint_manifest import STUB
from shoal._runs.object_storage.folder_manifests import GLOBS, Seals, is_whole, own_files, seal_name, split


def seals_in(root: Path) -> Seals:
    """A folder without a seal is left out, unless it stands for one at the URL."""
    folders = (str(path.relative_to(root)) for pattern in GLOBS for path in root.glob(pattern))
    seals = {folder: seal_of(root / folder, folder) for folder in folders if split(f"{folder}/")}
    return {folder: seal for folder, seal in seals.items() if seal or (root / folder / STUB).exists()}


def seal_of(path: Path, folder: str) -> bytes:
    try:
        return (path / seal_name(folder)).read_bytes()
    except FileNotFoundError:
        return b""


def has_files(path: Path, folder: str) -> bool:
    """Whether it is no stub, and has its seal and every file that the seal lists."""
    try:
        return not (path / STUB).exists() and is_whole(folder, seal_of(path, folder), set(files_in(path)))
    except FileNotFoundError:  # it has just been pruned
        return False


def make_stub(root: Path, folder: str, seal: bytes, names: Iterable[str]) -> None:
    path = root / folder
    path.mkdir(parents=True, exist_ok=True)
    (path / STUB).touch()
    own = own_files(folder, b"", names)
    parents = {str(parent) for name in own for parent in Path(name).parents}
    for name in own - parents:  # a bucket can have a file and a folder of the same name
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).unlink(missing_ok=True)  # not truncated: it may be open, or have another link
        (path / name).touch()
    if seal and not (path / seal_name(folder)).exists():
        (path / seal_name(folder)).write_bytes(seal)


def fill_stub(bucket: Bucket, root: Path, folder: str) -> None:
    """A file that is missing at the URL goes here too, for the folder's checksums to find."""
    path = root / folder

    def fill(name: str) -> None:
        if not bucket.download(f"{folder}/{name}", path / name):
            (path / name).unlink(missing_ok=True)

    each(fill, list(own_files(folder, b"", files_in(path))))
    (path / STUB).unlink()


def download(bucket: Bucket, name: str, target: Path) -> None:
    """Whole or not at all, since a small file that is here counts as newer than the URL's."""
    partial = target.with_name(f".{target.name}.partial")
    if bucket.download(name, partial):
        partial.replace(target)


def pin(source: Path, target: Path) -> None:
    """Keep a folder's files as they are now, whatever becomes of the folder."""
    for name in files_in(source):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source / name, target / name)
        except OSError:  # a file system without links; a missing file fails here too
            shutil.copyfile(source / name, target / name)
