"""A run's published checkpoints. Only the controller changes them, so an evicted worker cannot."""

import contextlib
import math
import shutil
import uuid
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from shoal._base.files import FileSum, finish_interrupted_moves, flush_to_disk, move_into_place, sum_file
from shoal._base.formats import decode_json, decode_versioned
from shoal.train._checkpoint import MANIFEST
from shoal.train._config import CheckpointConfig
from shoal.train._directory import RunDirectory
from shoal.train._staging import Staged, owner_of

_FORMAT = 1


class Manifest(msgspec.Struct):
    sequence: int
    """Its place in the order of publication."""
    step: int | None
    """The steps committed, if `ElasticLoop` wrote it; None if it was reported."""
    history_rows: int
    """How much of the history a replay from it keeps."""
    ranks: int
    """How many ranks gave files."""
    metrics: dict[str, Any]
    files: dict[str, FileSum]


class _Envelope(msgspec.Struct):
    format: int
    xxh3: str = ""
    manifest: msgspec.Raw = msgspec.Raw(b"null")


@dataclass(frozen=True, eq=False)
class Stored:
    path: Path
    manifest: Manifest

    @property
    def of_loop(self) -> bool:
        return self.manifest.step is not None

    def damage(self) -> str | None:
        """What is wrong with its files, if anything. This reads them all."""
        for name, expected in self.manifest.files.items():
            try:
                if sum_file(self.path / name) != expected:
                    return f"{name} does not match its checksum"
            except OSError as error:
                return f"{name} cannot be read: {error.strerror}"
        return None


def scan(folder: Path) -> tuple[list[Stored], list[Path]]:
    """The checkpoints in a folder, oldest first, and the subfolders that have no sound manifest."""
    found, unreadable = [], []
    for path in sorted(folder.glob("[!.]*/")):
        try:
            envelope = decode_versioned(path, (path / MANIFEST).read_bytes(), _Envelope, _FORMAT)
            if xxhash.xxh3_128_hexdigest(envelope.manifest) != envelope.xxh3:
                raise ValueError("the checksum differs")
            found.append(Stored(path, decode_json(envelope.manifest, Manifest)))
        except (OSError, ValueError):
            unreadable.append(path)
    return sorted(found, key=lambda stored: stored.manifest.sequence), unreadable


def score(metrics: dict[str, Any], attribute: str | None, order: str) -> float:
    """Higher is better. A missing or NaN score is the worst."""
    value = metrics.get(attribute or "")
    if not isinstance(value, int | float) or math.isnan(value):
        return -math.inf
    return value if order == "max" else -value


class CheckpointStore:
    def __init__(
        self, directory: RunDirectory, config: CheckpointConfig, on_damage: Callable[[str, str], None]
    ) -> None:
        self._directory, self._config, self._on_damage = directory, config, on_damage
        self._folder, self._staging = directory.checkpoints, directory.staging
        # Flushing and deleting take seconds for a large model, and steps wait for the controller.
        self._chores = ThreadPoolExecutor(1, "shoal-checkpoints")
        self.in_use: Stored | None = None
        """What the function was entered with. A slow rank may still be reading it, so it is not deleted."""
        self._handed_out: set[Stored] = set()
        finish_interrupted_moves(self._folder)
        self.stored, unreadable = scan(self._folder)
        for path in unreadable:
            self._set_aside(path, "its manifest is missing or corrupt")
        self._sequence = max((stored.manifest.sequence for stored in self.stored), default=0)

    def latest(self, *, of_loop: bool) -> Stored | None:
        kind = [stored for stored in self.stored if stored.of_loop == of_loop]
        return kind[-1] if kind else None

    def latest_sound(self, *, of_loop: bool) -> Stored | None:
        """The newest checkpoint whose files match their checksums. Those that do not are set aside."""
        while stored := self.latest(of_loop=of_loop):
            self._directory.fetch(stored.path)
            if (damage := stored.damage()) is not None and self._directory.release(stored.path):
                self._directory.fetch(stored.path)  # only the local copy may be at fault
                damage = stored.damage()
            if damage is None:
                self._handed_out.add(stored)
                break
            self.reject(stored, damage)
        return stored

    def reject(self, stored: Stored, damage: str) -> None:
        if stored in self.stored:
            self.stored.remove(stored)
            self._set_aside(stored.path, damage)

    def publish(
        self,
        parts: Sequence[Staged],
        name: str | None,
        metrics: dict[str, Any],
        *,
        step: int | None = None,
        history_rows: int = 0,
    ) -> Stored:
        """Merge the ranks' files, and make them appear as one checkpoint with one rename."""
        self._sequence += 1
        merged, files = self._staging / parts[0].folder, dict(parts[0].files)
        try:
            for part in parts[1:]:
                for file in part.files.keys() - files.keys():  # of two files with one name, the lower rank's
                    (merged / file).parent.mkdir(parents=True, exist_ok=True)
                    (self._staging / part.folder / file).rename(merged / file)
                    files[file] = part.files[file]
            manifest = Manifest(self._sequence, step, history_rows, len(parts), metrics, files)
            body = msgspec.json.encode(manifest)
            envelope = _Envelope(_FORMAT, xxhash.xxh3_128_hexdigest(body), msgspec.Raw(body))
            (merged / MANIFEST).write_bytes(msgspec.json.encode(envelope))
            stored = Stored(self._folder / (name or f"checkpoint-{self._sequence:06d}"), manifest)
            move_into_place(merged, stored.path)
            self._chores.submit(
                flush_to_disk, [self._directory.metrics, stored.path / MANIFEST, stored.path, self._folder]
            )
        finally:
            self.discard(parts)
        self.stored = [*(other for other in self.stored if other.path != stored.path), stored]
        self._directory.store_soon()
        return stored

    def retract(self, stored: Stored, part: Staged) -> bool:
        """Make a checkpoint staged files again, as `part`. False if it has been deleted since."""
        if stored not in self.stored:
            return False
        self._directory.fetch(stored.path)
        self._directory.discard(stored.path)
        stored.path.rename(self._staging / part.folder)
        self.stored.remove(stored)
        return True

    def discard(self, parts: Sequence[Staged]) -> None:
        for part in parts:
            self._delete(self._staging / part.folder)

    def sweep(self, living: Collection[str], needed: Collection[str] = ()) -> None:
        """Delete what workers that have gone left half written, but for the `needed` folders."""
        for path in self._staging.glob("*.*"):
            if owner_of(path.name) not in living and path.name not in needed:
                self._delete(path)

    def ranked(self) -> list[Stored]:
        """From the worst to the best; without a score, from the oldest to the newest."""
        attribute, order = self._config.checkpoint_score_attribute, self._config.checkpoint_score_order
        return sorted(self.stored, key=lambda stored: score(stored.manifest.metrics, attribute, order))

    def prune(self) -> None:
        needed = (self.latest(of_loop=True), self.latest(of_loop=False), self.in_use)
        for stored in self.stored:
            if stored not in needed and stored not in self._handed_out:
                self._directory.release(stored.path)
        if self._config.num_to_keep is None:
            return
        for of_loop in (False, True):  # apart, so that the loop's never displace those that were reported
            kind = [stored for stored in self.ranked() if stored.of_loop == of_loop]
            for stored in kind[: -self._config.num_to_keep]:
                if stored not in needed:
                    self.stored.remove(stored)
                    self._directory.discard(stored.path)
                    self._delete(stored.path)

    def close(self) -> None:
        self.in_use = None
        self.prune()
        self._chores.shutdown()

    def _delete(self, path: Path) -> None:
        trash = self._staging / f"trash-{uuid.uuid4().hex}"
        try:
            path.rename(trash)
        except FileNotFoundError:
            return  # and nothing later, since a retracted checkpoint may take that path
        except OSError:  # a full disk may refuse even a rename
            trash = path
        self._chores.submit(shutil.rmtree, trash, ignore_errors=True)

    def _set_aside(self, path: Path, damage: str) -> None:
        aside = self._directory.path / "damaged" / f"{path.name}-{uuid.uuid4().hex[:6]}"
        self._directory.fetch(path)
        self._directory.discard(path)
        with contextlib.suppress(OSError):
            aside.parent.mkdir(exist_ok=True)
            path.rename(aside)
        self._on_damage(path.name, damage)
