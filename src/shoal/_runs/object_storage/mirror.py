"""Copies a run from its URL, and back. The order of writes keeps the URL fit to resume from at every moment."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path

from shoal._base import files_in
from shoal._runs.buckets import Bucket, Entry, each
from shoal._runs.checkpoint_manifest import STUB
from shoal._runs.object_storage import local_copy
from shoal._runs.object_storage.atomic_folders import Folders, counted, read_seals
from shoal._runs.object_storage.conditional_writes import FencedBucket
from shoal._runs.object_storage.folder_manifests import Seals, is_whole, own_files
from shoal.errors import StorageError

_BEFORE = ("identity.json", "config.toml", "metrics.jsonl")
"""What a resume from a checkpoint needs, and so must not be behind it."""
_AFTER = ("events.jsonl", "status.json")
"""What tells of checkpoints, and so must not be ahead of them."""


def pull(
    bucket: Bucket, root: Path, entries: dict[str, Entry], seals: Seals, keep: Callable[[str], bool] = lambda _: False
) -> None:
    """Make a local copy stand for the URL: its small files, and a stub of each folder.

    A copy that is ahead of the URL keeps its small files, the folders that the URL lacks, and those that `keep` picks.
    """
    for folder, files in counted(entries).items():
        if not keep(folder):
            shutil.rmtree(root / folder, ignore_errors=True)
            local_copy.make_stub(root, folder, seals[folder], own_files(folder, seals[folder], files))
    wanted = [name for name in (*_BEFORE, *_AFTER) if name in entries and not (root / name).exists()]
    each(lambda name: local_copy.download(bucket, name, root / name), wanted)
    (root / "logs").mkdir(exist_ok=True)
    for name in entries:
        if name.rpartition("/")[0] == "logs":
            (root / name).touch()  # so that new workers take new numbers


class Mirror:
    """One thread at a time may `survey` or `push`."""

    def __init__(self, reader: Bucket, bucket: FencedBucket, root: Path) -> None:
        self._reader, self._bucket, self._root = reader, bucket, root
        self._folders = Folders(bucket)
        self.stored: Seals = {}
        """The folders that the URL is known to have."""
        self._incomplete: set[str] = set()
        self._unwanted: set[str] = set()
        self._surveyed = False
        self._sent: dict[str, object] = {}

    def survey(self) -> dict[str, Entry]:
        """Repair the URL, and learn what it holds. Returns all of its files."""
        entries = self._folders.repair()
        folders = counted(entries)
        seals = read_seals(self._reader, folders)
        self._incomplete = {name for name, files in folders.items() if not is_whole(name, seals[name], files)}
        self.stored, self._surveyed = seals, True
        return entries

    def holds(self, folder: str, seal: bytes) -> bool:
        """Whether the URL has all of this version of the folder."""
        return self.stored.get(folder) == seal and folder not in self._incomplete

    def discard(self, folder: str) -> None:
        """Let it be removed at the URL, once it has gone here. Its mere absence here might be an accident."""
        self._unwanted.add(folder)

    def push(self, on_stored: Callable[[str], None], *, verify: bool = False) -> None:
        """With `verify`, and before any removal, it checks that what was stored earlier is still there."""
        if not self._surveyed:
            self.survey()
        self._surveyed, outgoing = False, self._root / ".outgoing"  # until this has gone through
        try:
            after, discarded = self._read(_AFTER), self._unwanted.copy()
            seals = self._pin_new(outgoing)
            self._send(self._read(_BEFORE))
            self._send_grown("samples")  # a resume does not write those of earlier steps again
            new = [folder for folder in seals if (outgoing / folder).exists()]
            for folder in sorted(new, key=self.stored.__contains__):  # one may be the new name of one that is replaced
                self._folders.upload(outgoing / folder, folder)
                self.stored[folder] = seals[folder]
                self._incomplete.discard(folder)
                on_stored(folder)
            self._send_grown("damaged")  # before the checkpoints that they were are removed
            unwanted = (self.stored.keys() - seals.keys()) & discarded
            if verify or unwanted:
                self._verify({folder: seal for folder, seal in seals.items() if folder not in new})
            for folder in unwanted:
                self._folders.remove(folder)
                del self.stored[folder]
            self._unwanted -= discarded - seals.keys()
            self._send(after)
            self._send_grown("logs")
        finally:
            shutil.rmtree(outgoing, ignore_errors=True)
        self._surveyed = True

    def _verify(self, seals: Seals) -> None:
        """Only a folder whose files are here can be uploaded again, which the next push then does."""
        for folder, seal in seals.items():
            is_here = local_copy.has_files(self._root / folder, folder)
            if is_here and not is_whole(folder, seal, self._folders.files(folder)):
                raise StorageError(f"{folder} has lost a file there, and is to be uploaded again")

    def _pin_new(self, outgoing: Path) -> Seals:
        """The local folders at one moment. The controller may replace or prune any while it is uploaded."""
        for _ in range(100):
            shutil.rmtree(outgoing, ignore_errors=True)
            with contextlib.suppress(FileNotFoundError):
                seals = local_copy.seals_in(self._root)
                for folder, seal in seals.items():
                    if self._is_new(folder, seal):
                        local_copy.pin(self._root / folder, outgoing / folder)
                if seals == local_copy.seals_in(self._root):
                    return seals
        raise OSError(f"the folders in {self._root} keep changing")

    def _is_new(self, folder: str, seal: bytes) -> bool:
        path = self._root / folder
        if self.holds(folder, seal) or (path / STUB).exists():
            return False
        return folder not in self.stored or local_copy.has_files(path, folder)  # a damaged one replaces nothing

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
        each(send, [f"{folder}/{name}" for name in names])

    def _version(self, name: str) -> tuple[int, int, int]:
        status = (self._root / name).stat()
        return status.st_size, status.st_mtime_ns, status.st_ino
