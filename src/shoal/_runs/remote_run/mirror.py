"""Copies a run from its URL, and back. The order of writes keeps the URL fit to resume from at every moment.

In the local copy, a folder whose files are only at the URL is a *placeholder*. It has its manifest, a marker file, and
an empty file in place of each other file.
"""

import contextlib
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from shoal._base import files_in, link_or_copy
from shoal._runs.buckets import Bucket, Entry, in_parallel
from shoal._runs.checkpoint_manifest import PLACEHOLDER
from shoal._runs.remote_run.atomic_folders import AtomicFolders, complete_folders, read_manifests
from shoal._runs.remote_run.folder_manifests import GLOBS, Manifests, is_whole, manifest_name, own_files, split_path
from shoal._runs.remote_run.lease import ConditionalBucket
from shoal.errors import StorageError

_BEFORE = ("identity.json", "config.toml", "metrics.jsonl")
"""These are uploaded before a checkpoint, since a resume from it needs them."""
_AFTER = ("events.jsonl", "status.json")
"""These are uploaded after a checkpoint, since they say that it exists."""


def manifests_in(root: Path) -> Manifests:
    """Returns each folder's manifest. A folder that has none is left out, unless it is a placeholder."""
    folders = (str(path.relative_to(root)) for pattern in GLOBS for path in root.glob(pattern))
    manifests = {folder: manifest_of(root / folder, folder) for folder in folders if split_path(f"{folder}/")}
    return {folder: data for folder, data in manifests.items() if data or (root / folder / PLACEHOLDER).exists()}


def manifest_of(path: Path, folder: str) -> bytes:
    try:
        return (path / manifest_name(folder)).read_bytes()
    except FileNotFoundError:
        return b""


def has_files(path: Path, folder: str) -> bool:
    """Whether the folder has its manifest and every file that it lists, and is not a placeholder."""
    try:
        return not (path / PLACEHOLDER).exists() and is_whole(folder, manifest_of(path, folder), set(files_in(path)))
    except FileNotFoundError:  # it has just been pruned
        return False


def make_placeholder(root: Path, folder: str, manifest: bytes, names: Iterable[str]) -> None:
    path = root / folder
    path.mkdir(parents=True, exist_ok=True)
    (path / PLACEHOLDER).touch()
    own = own_files(folder, names)
    parents = {str(parent) for name in own for parent in Path(name).parents}
    for name in own - parents:  # a bucket can have a file and a folder of the same name
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).unlink(missing_ok=True)  # not truncated: it may be open, or have another link
        (path / name).touch()
    if manifest and not (path / manifest_name(folder)).exists():
        (path / manifest_name(folder)).write_bytes(manifest)


def fill_placeholder(bucket: Bucket, root: Path, folder: str) -> None:
    """Downloads a placeholder's files. One that the URL lacks is removed here too, so that it counts as damage."""
    path = root / folder

    def fill(name: str) -> None:
        if not bucket.download(f"{folder}/{name}", path / name):
            (path / name).unlink(missing_ok=True)

    in_parallel(fill, own_files(folder, files_in(path)))
    (path / PLACEHOLDER).unlink()


def pull(
    bucket: Bucket, root: Path, entries: dict[str, Entry], stored: Manifests, keep: Callable[[str], bool] | None = None
) -> None:
    """Fills a local copy from the URL: it downloads the small files, and makes a placeholder for each folder.

    A copy that is ahead of the URL keeps its small files, the folders that the URL lacks, and those that `keep` picks.
    """
    for folder, files in complete_folders(entries).items():
        if keep is None or not keep(folder):
            shutil.rmtree(root / folder, ignore_errors=True)
            make_placeholder(root, folder, stored[folder], own_files(folder, files, stored[folder]))
    wanted = [name for name in (*_BEFORE, *_AFTER) if name in entries and not (root / name).exists()]

    def download(name: str) -> None:
        # It must appear whole, since a small file that is here counts as newer than the URL's.
        if bucket.download(name, partial := root / f".{name}.partial"):
            partial.replace(root / name)

    in_parallel(download, wanted)
    (root / "logs").mkdir(exist_ok=True)
    for name in entries:
        if name.rpartition("/")[0] == "logs":
            (root / name).touch()  # so that new workers take new numbers


class Mirror:
    """One thread at a time may `repair_and_list` or `push`."""

    def __init__(self, bucket: ConditionalBucket, root: Path) -> None:
        self._bucket, self._root = bucket, root
        self._folders = AtomicFolders(bucket)
        self.stored: Manifests = {}
        """The folders that the URL is known to have."""
        self._incomplete: set[str] = set()
        self._unwanted: set[str] = set()
        self._is_listed = False
        self._sent: dict[str, object] = {}

    def repair_and_list(self) -> dict[str, Entry]:
        """Repair the URL, and learn what it holds. Returns all of its files."""
        entries = self._folders.repair()
        folders = complete_folders(entries)
        manifests = read_manifests(self._bucket, folders)
        self._incomplete = {name for name, files in folders.items() if not is_whole(name, manifests[name], files)}
        self.stored, self._is_listed = manifests, True
        return entries

    def holds(self, folder: str, manifest: bytes) -> bool:
        """Whether the URL has all of this version of the folder."""
        return self.stored.get(folder) == manifest and folder not in self._incomplete

    def discard(self, folder: str) -> None:
        """Allows a folder to be removed at the URL. Without this, its absence here is taken for an accident."""
        self._unwanted.add(folder)

    def push(self, on_stored: Callable[[str], None], *, verify: bool = False) -> None:
        """Uploads what has changed. With `verify`, and before any removal, it checks that earlier uploads are there."""
        if not self._is_listed:
            self.repair_and_list()
        self._is_listed, outgoing = False, self._root / ".outgoing"  # until this has gone through
        try:
            after, discarded = self._read(_AFTER), self._unwanted.copy()
            manifests = self._snapshot_new_folders(outgoing)
            self._send(self._read(_BEFORE))
            self._send_grown("samples")  # a resume does not write those of earlier steps again
            new = [folder for folder in manifests if (outgoing / folder).exists()]
            for folder in sorted(new, key=self.stored.__contains__):  # one may be the new name of one that is replaced
                self._folders.upload(outgoing / folder, folder)
                self.stored[folder] = manifests[folder]
                self._incomplete.discard(folder)
                on_stored(folder)
            self._send_grown("damaged")  # before the checkpoints that they were are removed
            unwanted = (self.stored.keys() - manifests.keys()) & discarded
            if verify or unwanted:
                self._verify({folder: manifest for folder, manifest in manifests.items() if folder not in new})
            for folder in unwanted:
                self._folders.remove(folder)
                del self.stored[folder]
            self._unwanted -= discarded - manifests.keys()
            self._send(after)
            self._send_grown("logs")
        finally:
            shutil.rmtree(outgoing, ignore_errors=True)
        self._is_listed = True

    def _verify(self, manifests: Manifests) -> None:
        """Raises if the URL has lost a file that is still here, so that the next push uploads its folder again."""
        for folder, manifest in manifests.items():
            is_here = has_files(self._root / folder, folder)
            if is_here and not is_whole(folder, manifest, self._folders.files(folder)):
                raise StorageError(f"{folder} has lost a file there, and is to be uploaded again")

    def _snapshot_new_folders(self, outgoing: Path) -> Manifests:
        """Links the new folders into `outgoing`, since the controller may replace or prune one during its upload."""
        for _ in range(100):
            shutil.rmtree(outgoing, ignore_errors=True)
            with contextlib.suppress(FileNotFoundError):
                manifests = manifests_in(self._root)
                for folder, manifest in manifests.items():
                    if self._is_new(folder, manifest):
                        _link_files(self._root / folder, outgoing / folder)
                if manifests == manifests_in(self._root):
                    return manifests
        raise OSError(f"the folders in {self._root} keep changing")

    def _is_new(self, folder: str, manifest: bytes) -> bool:
        path = self._root / folder
        if self.holds(folder, manifest) or (path / PLACEHOLDER).exists():
            return False
        return folder not in self.stored or has_files(path, folder)  # a damaged one replaces nothing

    def _read(self, names: tuple[str, ...]) -> dict[str, tuple[object, bytes]]:
        changed: dict[str, tuple[object, bytes]] = {}
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                if (version := self._version(name)) != self._sent.get(name):
                    changed[name] = version, (self._root / name).read_bytes()
        return changed

    def _send(self, files: dict[str, tuple[object, bytes]]) -> None:
        for name, (version, data) in files.items():
            self._bucket.write(name, data)
            self._sent[name] = version

    def _send_grown(self, folder: str) -> None:
        def send(name: str) -> None:
            version = self._version(name)
            if (version[0] or folder == "damaged") and version != self._sent.get(name):
                if folder == "logs":  # it may grow while it is read
                    self._bucket.write(name, (self._root / name).read_bytes())
                else:
                    self._bucket.upload(self._root / name, name)
                self._sent[name] = version

        names = [name for name in files_in(self._root / folder) if not name.startswith(".")]  # not half-written ones
        in_parallel(send, [f"{folder}/{name}" for name in names])

    def _version(self, name: str) -> tuple[int, int, int]:
        status = (self._root / name).stat()
        return status.st_size, status.st_mtime_ns, status.st_ino


def _link_files(source: Path, target: Path) -> None:
    for name in files_in(source):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        link_or_copy(source / name, target / name)
