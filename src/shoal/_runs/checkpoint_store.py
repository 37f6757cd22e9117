"""Publishes, ranks and deletes a run's checkpoints. Only the controller does this, so an evicted worker cannot."""

import contextlib
import itertools
import math
import shutil
import uuid
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from shoal._base import finish_interrupted_moves, flush_to_disk, listed, move_into_place, sum_file
from shoal._runs.checkpoint import CheckpointConfig
from shoal._runs.checkpoint_manifest import MANIFEST, Manifest, encode_manifest, read_manifest
from shoal._runs.checkpoint_staging import StagedFiles
from shoal._runs.metrics import flattened, value_of
from shoal._runs.run_directory import RunDirectory


@dataclass(frozen=True, eq=False)
class PublishedCheckpoint:
    """A published checkpoint: its folder in `checkpoints/`, and its manifest. `of_loop` is true for `ElasticLoop`'s."""

    path: Path
    manifest: Manifest

    @property
    def of_loop(self) -> bool:
        return self.manifest.step is not None

    def foreign_files(self) -> list[str]:
        """Returns the files in its folder that Shoal did not write."""
        paths = (path for path in self.path.rglob("*") if path.is_symlink() or not path.is_dir())
        names = {str(path.relative_to(self.path)) for path in paths if not path.name.startswith(".shoal-")}
        return sorted(names - self.manifest.files.keys())

    def damage(self, skipping: str | tuple[str, ...] = ()) -> str | None:
        """What is wrong with its files, if anything. This reads all but those whose names begin with `skipping`."""
        for name, expected in self.manifest.files.items():
            try:
                if not name.startswith(skipping) and sum_file(self.path / name) != expected:
                    return f"{name} does not match its checksum"
            except OSError as error:
                return f"{name} cannot be read: {error.strerror}"
        return None

    def fetch_and_check(self, directory: RunDirectory) -> str | None:
        """Download its files if they are at a URL, and return what is wrong with them, if anything."""
        directory.fetch(self.path)
        if (damage := self.damage()) is None or not directory.release(self.path):
            return damage
        directory.fetch(self.path)  # Only the local copy may be damaged.
        return self.damage()


def find_checkpoints(folder: Path) -> tuple[list[PublishedCheckpoint], list[Path]]:
    """Returns the checkpoints in a folder, oldest first, and the subfolders that have no valid manifest."""
    found, unreadable = [], []
    for path in sorted(folder.glob("[!.]*/")):
        if path.is_symlink() and path.resolve().parent == folder.resolve():
            continue  # a user's second name for a checkpoint
        try:
            found.append(PublishedCheckpoint(path, read_manifest(path)))
        except (OSError, ValueError):
            unreadable.append(path)
    return sorted(found, key=lambda stored: stored.manifest.sequence), unreadable


class CheckpointStore:
    def __init__(
        self, directory: RunDirectory, config: CheckpointConfig, on_damage: Callable[[str, str], None]
    ) -> None:
        self._directory, self._config, self._on_damage = directory, config, on_damage
        self._folder, self.staging = directory.checkpoints, directory.staging
        # Flushing and deleting take seconds for a large model, and steps wait for the controller.
        self._background = ThreadPoolExecutor(1, "shoal-checkpoints")
        self.in_use: PublishedCheckpoint | None = None
        """The checkpoint that the training function started from. It is kept while a slow rank may be reading it."""
        self._restored_from: set[PublishedCheckpoint] = set()
        self._warned: set[str] = set()
        finish_interrupted_moves(self._folder)
        self.stored, unreadable = find_checkpoints(self._folder)
        for path in unreadable:
            if (path / MANIFEST).exists() or path.name in directory.before.checkpoints:  # else it is a user's folder
                self._set_aside(path, "its manifest is missing or corrupt")
        self._sequence = max((stored.manifest.sequence for stored in self.stored), default=0)

    def latest(self, *, of_loop: bool) -> PublishedCheckpoint | None:
        return next((stored for stored in reversed(self.stored) if stored.of_loop == of_loop), None)

    def latest_intact(self, *, of_loop: bool) -> PublishedCheckpoint | None:
        """The newest checkpoint whose files match their checksums. Those that do not are set aside."""
        while stored := self.latest(of_loop=of_loop):
            if (damage := stored.fetch_and_check(self._directory)) is None:
                self._restored_from.add(stored)
                break
            self.reject(stored, damage)
        return stored

    def reject(self, stored: PublishedCheckpoint, damage: str) -> None:
        if stored in self.stored:
            self.stored.remove(stored)
            self._set_aside(stored.path, damage)

    def publish(
        self,
        parts: Sequence[StagedFiles],
        name: str | None,
        metrics: dict[str, Any],
        *,
        step: int | None = None,
        history_rows: int = 0,
        troubled: bool = False,
        retrying: Callable[[Callable[[], None]], None] | None = None,
    ) -> PublishedCheckpoint:
        """Merge the ranks' files, and make them appear as one checkpoint with one rename.

        It is on disk when this returns, so older ones may then be deleted. `retrying` may make several attempts.
        """
        self._sequence += 1
        merged, moves = self.staging / parts[0].folder, _merge_plan(parts)
        files = {merged_name: part.files[file] for merged_name, (part, file) in moves.items()}
        manifest = Manifest(self._sequence, step, history_rows, len(parts), metrics, files, troubled)
        stored = PublishedCheckpoint(self._folder / (name or f"checkpoint-{self._sequence:06d}"), manifest)

        def attempt() -> None:
            for merged_name, (part, file) in moves.items():
                _move_file(self.staging / part.folder / file, merged / merged_name)
            (merged / MANIFEST).write_bytes(encode_manifest(manifest))
            flush_to_disk([merged / MANIFEST, *{merged / folder for file in files for folder in Path(file).parents}])
            self._folder.mkdir(exist_ok=True)
            self._rename_conflicting(stored)
            move_into_place(merged, stored.path)

        try:
            attempt() if retrying is None else retrying(attempt)
            self.stored = [*(other for other in self.stored if other.path != stored.path), stored]
            flush_to_disk([self._folder])
        finally:
            self.discard(parts)
        self._background.submit(flush_to_disk, [self._directory.metrics])
        self._directory.store_soon()
        self._warn_of_problems(stored, [file for merged_name, (_, file) in moves.items() if merged_name != file])
        return stored

    def retract(self, stored: PublishedCheckpoint, parts: Sequence[StagedFiles]) -> bool:
        """Undoes `publish`, by moving the files back into the staged `parts`. False if the checkpoint is gone."""
        if stored not in self.stored:
            return False
        self._directory.fetch(stored.path)
        self._directory.discard(stored.path)
        self.stored.remove(stored)
        (stored.path / MANIFEST).unlink()
        for part in parts:
            (self.staging / part.folder).mkdir(exist_ok=True)
        for merged_name, (part, file) in _merge_plan(parts).items():
            _move_file(stored.path / merged_name, self.staging / part.folder / file)
        self._remove(stored)
        return True

    def discard(self, parts: Sequence[StagedFiles]) -> None:
        for part in parts:
            self._delete(self.staging / part.folder)

    def keep_refused(self, parts: Sequence[StagedFiles]) -> None:
        """Moves files that make no checkpoint to `damaged/`, since they may be the only copy of trained weights."""
        self._sequence += 1
        for part in parts:
            self._move_to_damaged(self.staging / part.folder, f"report-{self._sequence:06d}-rank-{part.rank}")

    def sweep(self, living: Collection[str], needed: Collection[str] = ()) -> None:
        """Deletes the staged folders of workers that are no longer `living`, except those that are `needed`."""
        for path in self.staging.glob("*.*"):
            if path.name.partition(".")[0] not in living and path.name not in needed:
                self._delete(path)

    def ranked(self) -> list[PublishedCheckpoint]:
        """From the worst to the best; without a score, from the oldest to the newest."""
        return sorted(self.stored, key=self._score)

    @property
    def best_count(self) -> int | msgspec.UnsetType:
        """How many of them are kept for their score. The latest is kept too, however poor it is."""
        is_by_score = not (self._config.keep_newest or self._lack_scores(self.stored))
        count = self._config.num_to_keep if is_by_score and self._config.checkpoint_score_attribute else None
        return count or msgspec.UNSET

    def prune(self) -> None:
        needed = [self.latest(of_loop=True), self.latest(of_loop=False), self.in_use]
        for stored in self.stored:
            if stored not in needed and stored not in self._restored_from:
                self._directory.release(stored.path)
        if self._config.num_to_keep is None:
            return
        needed += [stored for stored in self.stored if stored.of_loop and not stored.manifest.troubled][-1:]
        for of_loop in (False, True):  # apart, so that the loop's never displace those that were reported
            kind = [stored for stored in self.ranked() if stored.of_loop == of_loop]
            if self._config.keep_newest:
                scored = [stored for stored in kind if self._score(stored) > -math.inf]
                needed.append(max(scored, key=self._score, default=None))  # of equal ones, the first
                kind = [stored for stored in self.stored if stored.of_loop == of_loop]
            elif self._lack_scores(self.stored if of_loop else kind):
                continue  # any of them may be the best
            for stored in kind[: -self._config.num_to_keep]:
                if stored not in needed:
                    self.stored.remove(stored)
                    self._directory.discard(stored.path)
                    self._remove(stored)

    def close(self) -> None:
        self.in_use = None
        self.prune()
        self._background.shutdown()

    def _score(self, stored: PublishedCheckpoint) -> float:
        """Higher is better. A score that is missing, or is not a finite number, is the worst."""
        attribute = self._config.checkpoint_score_attribute
        value = None if attribute is None else value_of(stored.manifest.metrics, attribute)
        if value is None or math.isnan(value):
            return -math.inf
        return value if self._config.checkpoint_score_order == "max" else -value

    def _lack_scores(self, checkpoints: Sequence[PublishedCheckpoint]) -> bool:
        """Whether the user has named a score, and none of these has it."""
        named = self._config.checkpoint_score_attribute is not None
        return named and all(self._score(stored) == -math.inf for stored in checkpoints)

    def _warn_of_problems(self, stored: PublishedCheckpoint, clashes: Sequence[str]) -> None:
        if not self._config.keep_newest and self._lack_scores(self.stored if stored.of_loop else [stored]):
            self._warn_once(
                "checkpoint_unscored",
                f"{stored.path.name} has no finite number for checkpoint_score_attribute="
                f"{self._config.checkpoint_score_attribute!r} among its metrics, which are "
                f"{sorted(flattened(stored.manifest.metrics))}. Such checkpoints rank last. Until one has a score, "
                "all are kept.",
            )
        if clashes:
            self._warn_once(
                "checkpoint_clash",
                f"Several ranks gave different files named {listed(clashes)}. In {stored.path.name} and later "
                "checkpoints, the lowest rank's has that name, and rank N's is in the folder rank-N. Put the rank in "
                "the files' names, or save them on one rank only.",
            )

    def _warn_once(self, event: str, text: str) -> None:
        if event not in self._warned:
            self._warned.add(event)
            self._directory.tell(event, text, True)

    def _rename_conflicting(self, new: PublishedCheckpoint) -> None:
        """Give another name to whatever has the new checkpoint's name and must not be replaced by it."""
        if not (new.path.exists() or new.path.is_symlink()):
            return
        old = next((stored for stored in self.stored if stored.path == new.path), None)
        reported_scores = (self._score(stored) for stored in self.stored if not stored.of_loop)
        if old is None or old.foreign_files():
            reason = "holds files that Shoal did not write"
        elif old.of_loop != new.of_loop:
            reason = "is another kind of checkpoint"
        elif not old.of_loop and self._score(new) < self._score(old) == max(reported_scores):
            reason = "has the best score so far"
        else:
            return
        numbers = itertools.count(new.manifest.sequence if old is None else old.manifest.sequence)
        names = (new.path.with_name(f"{new.path.name}-{number:06d}") for number in numbers)
        free = next(path for path in names if not path.exists())
        self._directory.fetch(new.path)
        new.path.rename(free)
        self.stored = [PublishedCheckpoint(free, one.manifest) if one is old else one for one in self.stored]
        text = f"The earlier {new.path.name} {reason}, so it was not replaced. It is now {free.name}."
        self._directory.tell("checkpoint_renamed", text, old is None)

    def _remove(self, stored: PublishedCheckpoint) -> None:
        """Delete a checkpoint. Files that others have put in its folder stay where they are."""
        if not stored.foreign_files():
            self._delete(stored.path)
            return
        for name in (MANIFEST, *stored.manifest.files):
            self._delete(stored.path / name)

    def _delete(self, path: Path) -> None:
        trash = self.staging / f"trash-{uuid.uuid4().hex}"
        try:
            path.rename(trash)
        except FileNotFoundError:
            return  # and nothing later, since a retracted checkpoint may take that path
        except OSError:  # a full disk may refuse even a rename
            trash = path
        self._background.submit(_erase, trash)

    def _set_aside(self, path: Path, damage: str) -> None:
        self._directory.fetch(path)
        self._directory.discard(path)
        self._move_to_damaged(path, path.name)
        self._on_damage(path.name, damage)

    def _move_to_damaged(self, path: Path, name: str) -> None:
        aside = self._directory.path / "damaged" / f"{name}-{uuid.uuid4().hex[:6]}"
        with contextlib.suppress(OSError):
            aside.parent.mkdir(exist_ok=True)
            path.rename(aside)


def _merge_plan(parts: Sequence[StagedFiles]) -> dict[str, tuple[StagedFiles, str]]:
    """For each file of the merged checkpoint, the part that it comes from and its name there."""
    plan: dict[str, tuple[StagedFiles, str]] = {}
    given = {file for part in parts for file in part.files}
    for part in parts:
        for file, checksum in part.files.items():
            first, _ = plan.setdefault(file, (part, file))
            if first.files[file] != checksum:
                name = f"rank-{part.rank}/{file}"
                while name in given:
                    name = f"rank-{part.rank}/{name}"
                plan[name] = part, file
    return plan


def _move_file(source: Path, target: Path) -> None:
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)


def _erase(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
