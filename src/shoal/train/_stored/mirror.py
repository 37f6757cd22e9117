"""Copies a run from its URL, and back. The order of writes keeps the URL fit to resume from at every moment."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path

from shoal._base.files import files_in
from shoal.train._checkpoint import STUB
from shoal.train._stored.bucket import Bucket, each
from shoal.train._stored.folders import Folders, Seals, by_folder, is_abandoned, pin

_BEFORE = ("identity.json", "config.toml", "metrics.jsonl")
"""What a resume from a checkpoint needs, and so must not be behind it."""
_AFTER = ("events.jsonl", "status.json")
"""What tells of checkpoints, and so must not be ahead of them."""


class Mirror:
    """One thread at a time may `pull` or `push`."""

    def __init__(self, bucket: Bucket, root: Path, fence: Callable[[], None]) -> None:
        self._bucket, self._root, self._fence = bucket, root, fence
        self.folders = Folders(bucket, root, fence)
        self.stored: Seals = {}
        """What the URL is known to hold."""
        self._unwanted: set[str] = set()
        self._surveyed = False
        self._sent: dict[str, object] = {}

    def pull(self, *, repair: bool, is_sound: Callable[[str], bool] | None = None) -> None:
        """Make the local copy stand for the URL: its small files, and a stub of each folder.

        With `is_sound`, the copy is ahead of the URL. It keeps its small files, and those of its folders that are
        sound and that the URL lacks.
        """
        sizes = self._survey() if repair else self._bucket.sizes()
        folders = {name: files for name, files in by_folder(sizes).items() if not is_abandoned(name, files)}
        seals = self.stored if repair else self.folders.read_seals(folders)
        for folder, names in folders.items():
            if not (is_sound and self.folders.differs(folder, seals[folder]) and is_sound(folder)):
                shutil.rmtree(self._root / folder, ignore_errors=True)
                self.folders.make_stub(folder, seals[folder], names)
        wanted = [name for name in (*_BEFORE, *_AFTER) if name in sizes and not (self._root / name).exists()]
        each(lambda name: self._bucket.download(name, self._root / name), wanted)
        (self._root / "logs").mkdir(exist_ok=True)
        for name in sizes:
            if name.rpartition("/")[0] == "logs":
                (self._root / name).touch()  # so that new workers take new numbers

    def discard(self, folder: str) -> None:
        """Let it be removed at the URL, once it has gone here. Its mere absence here might be an accident."""
        self._unwanted.add(folder)

    def push(self, on_stored: Callable[[str], None]) -> None:
        if not self._surveyed:
            self._survey()
        self._surveyed, outgoing = False, self._root / ".outgoing"  # until this has gone through
        try:
            after = self._read(_AFTER)
            seals = self._pin_new(outgoing)
            self._send(self._read(_BEFORE))
            for folder, seal in seals.items():
                if self.stored.get(folder) != seal and (outgoing / folder).exists():
                    self.folders.upload(outgoing / folder, folder, replacing=folder in self.stored)
                    self.stored[folder] = seal
                    on_stored(folder)
            self._send_grown("damaged")  # before the checkpoints that they were are removed
            for folder in (self.stored.keys() - seals.keys()) & self._unwanted.copy():
                self.folders.remove(folder)
                del self.stored[folder]
            self._send(after)
            self._send_grown("logs")
            self._send_grown("samples")
        finally:
            shutil.rmtree(outgoing, ignore_errors=True)
        self._surveyed = True

    def _survey(self) -> dict[str, int]:
        self.stored, sizes = self.folders.repair()
        self._surveyed = True
        return sizes

    def _pin_new(self, outgoing: Path) -> Seals:
        """The local folders at one moment. The controller may replace or prune any while it is uploaded."""
        for _ in range(100):
            shutil.rmtree(outgoing, ignore_errors=True)
            with contextlib.suppress(FileNotFoundError):
                seals = self.folders.local_seals()
                for folder, seal in seals.items():
                    if self.stored.get(folder) != seal and not (self._root / folder / STUB).exists():
                        pin(self._root / folder, outgoing / folder)
                if seals == self.folders.local_seals():
                    return seals
        raise OSError(f"the folders in {self._root} keep changing, or one has lost its manifest")

    def _read(self, names: tuple[str, ...]) -> dict[str, tuple[object, bytes]]:
        changed: dict[str, tuple[object, bytes]] = {}
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                if (version := self._version(name)) != self._sent.get(name):
                    changed[name] = version, (self._root / name).read_bytes()
        return changed

    def _send(self, files: dict[str, tuple[object, bytes]]) -> None:
        if files:
            self._fence()
        for name, (version, data) in files.items():
            self._bucket.write(name, data)
            self._sent[name] = version

    def _send_grown(self, folder: str) -> None:
        def send(name: str) -> None:
            version = self._version(name)
            if version[0] and version != self._sent.get(name):
                if folder == "logs":  # it may grow while it is read
                    self._bucket.write(name, (self._root / name).read_bytes())
                else:
                    self._bucket.upload(self._root / name, name)
                self._sent[name] = version

        each(send, [f"{folder}/{name}" for name in files_in(self._root / folder)])

    def _version(self, name: str) -> tuple[int, int, int]:
        status = (self._root / name).stat()
        return status.st_size, status.st_mtime_ns, status.st_ino
