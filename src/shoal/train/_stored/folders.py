"""Folders that appear whole on a store that cannot rename: checkpoints, the model, and tokenized rows.

Each has a *seal*, a file that is written last and removed first, and without which the folder does not count.
While files come or go, a mark says that the remains are Shoal's to remove. A folder that replaces another
is first sealed under `.incoming/`, from where an interrupted swap is finished.

In the local copy, a folder whose files are only at the URL is a *stub*: its seal, and an empty file for each other.
"""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from shoal._base.files import files_in
from shoal.train._checkpoint import MANIFEST, STUB, UNFINISHED
from shoal.train._stored.bucket import Bucket, each

_SEALS = {
    "checkpoints/[^./][^/]*": MANIFEST,
    "model": ".shoal-model.json",
    r"\.tokens/\w+/rows-\w{32}": "manifest.json",
}
_GLOBS = ("checkpoints/*/", "model/", ".tokens/*/rows-*/")
_INCOMING = ".incoming/"

Seals = dict[str, bytes]
"""By folder. It is empty for a folder that has none."""


class Folders:
    def __init__(self, bucket: Bucket, root: Path, fence: Callable[[], None]) -> None:
        """`fence` raises if this is no longer the run's writer."""
        self._bucket, self._root, self._fence = bucket, root, fence

    def repair(self) -> tuple[Seals, dict[str, int]]:
        """Finish or undo what was interrupted. Returns the URL's folders, and the sizes of all its files."""
        sizes = self._bucket.sizes()
        incoming = by_folder(name.removeprefix(_INCOMING) for name in sizes if name.startswith(_INCOMING))
        for folder, names in incoming.items():
            if _seal(folder) in names:
                self._swap_in(folder)
            else:
                self.remove(_INCOMING + folder)
        sizes = self._bucket.sizes() if incoming else sizes
        for folder, names in by_folder(sizes).items():
            if is_abandoned(folder, names):
                self.remove(folder)
                sizes = {name: size for name, size in sizes.items() if not name.startswith(f"{folder}/")}
        return self.read_seals(by_folder(sizes)), sizes

    def read_seals(self, folders: Iterable[str]) -> Seals:
        seals: Seals = {}
        each(lambda name: seals.update({name: self._bucket.read(f"{name}/{_seal(name)}") or b""}), list(folders))
        return seals

    def local_seals(self) -> Seals:
        """Raises `FileNotFoundError` if a folder goes meanwhile."""
        seals = {}
        for path in (path for pattern in _GLOBS for path in self._root.glob(pattern)):
            if _split(f"{(folder := str(path.relative_to(self._root)))}/"):
                seal = path / _seal(folder)
                seals[folder] = b"" if (path / STUB).exists() and not seal.exists() else seal.read_bytes()
        return seals

    def differs(self, folder: str, seal: bytes) -> bool:
        """Whether the local copy has the files of another version of it."""
        ours = self._root / folder / _seal(folder)
        return ours.exists() and ours.read_bytes() != seal and not (self._root / folder / STUB).exists()

    def upload(self, source: Path, folder: str, *, replacing: bool) -> None:
        target = _INCOMING + folder if replacing else folder
        names = [name for name in files_in(source) if name != _seal(folder)]
        self._fill(target, names, lambda name: self._bucket.upload(source / name, f"{target}/{name}"))
        self._commit(target, (source / _seal(folder)).read_bytes())
        if replacing:
            self._swap_in(folder)

    def remove(self, folder: str) -> None:
        self._unseal(folder)
        self._bucket.remove(f"{folder}/{UNFINISHED}")

    def make_stub(self, folder: str, seal: bytes, names: Iterable[str]) -> None:
        path = self._root / folder
        path.mkdir(parents=True, exist_ok=True)
        (path / STUB).touch()
        for name in set(names) - {UNFINISHED, _seal(folder), STUB}:
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).unlink(missing_ok=True)  # not truncated: it may be open, or have another link
            (path / name).touch()
        if seal and not (path / _seal(folder)).exists():
            (path / _seal(folder)).write_bytes(seal)

    def fill_stub(self, folder: str) -> None:
        """A file that is missing at the URL stays empty, for the folder's checksums to find."""
        path = self._root / folder
        names = [name for name in files_in(path) if name not in (STUB, _seal(folder))]
        each(lambda name: self._bucket.download(f"{folder}/{name}", path / name), names)
        (path / STUB).unlink()

    def _swap_in(self, folder: str) -> None:
        source = _INCOMING + folder
        names = [name for name in self._names(source) if name not in (_seal(folder), UNFINISHED)]
        if (seal := self._bucket.read(f"{source}/{_seal(folder)}")) is not None:
            self._unseal(folder)
            self._fill(folder, names, lambda name: self._bucket.copy(f"{source}/{name}", f"{folder}/{name}"))
            self._commit(folder, seal)
        self.remove(source)

    def _fill(self, folder: str, names: list[str], put: Callable[[str], None]) -> None:
        def fenced(name: str) -> None:
            self._fence()
            put(name)

        self._bucket.write(f"{folder}/{UNFINISHED}", b"")
        each(fenced, names)

    def _commit(self, folder: str, seal: bytes) -> None:
        self._fence()
        self._bucket.write(f"{folder}/{_seal(folder)}", seal)
        self._bucket.remove(f"{folder}/{UNFINISHED}")

    def _unseal(self, folder: str) -> None:
        self._fence()
        self._bucket.write(f"{folder}/{UNFINISHED}", b"")
        self._bucket.remove(f"{folder}/{_seal(folder)}")
        names = [name for name in self._names(folder) if name != UNFINISHED]
        each(lambda name: self._bucket.remove(f"{folder}/{name}"), names)

    def _names(self, folder: str) -> list[str]:
        return [name.removeprefix(f"{folder}/") for name in self._bucket.sizes(folder) if name != folder]


def by_folder(names: Iterable[str]) -> dict[str, list[str]]:
    """Those of these files that are in sealed folders."""
    folders = defaultdict(list)
    for name in names:
        if parts := _split(name):
            folders[parts[0]].append(parts[1])
    return folders


def is_abandoned(folder: str, names: list[str]) -> bool:
    return UNFINISHED in names and _seal(folder) not in names


def pin(source: Path, target: Path) -> None:
    """Keep a folder's files as they are now, whatever becomes of the folder."""
    for name in files_in(source):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source / name, target / name)
        except OSError:  # a file system without links; a missing file fails here too
            shutil.copyfile(source / name, target / name)


def _split(name: str) -> tuple[str, str] | None:
    match = re.fullmatch(f"({'|'.join(_SEALS)})/(.*)", name, re.DOTALL)
    return None if match is None else (match[1], match[2])


def _seal(folder: str) -> str:
    return next(seal for pattern, seal in _SEALS.items() if re.fullmatch(pattern, folder.removeprefix(_INCOMING)))
