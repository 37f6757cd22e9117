"""The folder that a user gives for an export. An earlier export there is replaced, and nothing else is."""

import contextlib
import filecmp
import glob
import logging
import os
import re
import shutil
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

from shoal._base import (
    EXPORT_RECORD,
    ExportRecord,
    copy_side_files,
    finish_interrupted_move,
    flush_to_disk,
    is_as_written,
    is_loaded,
    is_runs_export,
    listed,
    move_into_place,
    read_record,
    side_files,
    write_record,
)
from shoal._lm import remove_local_paths
from shoal.errors import CheckpointError, ConfigError

_INCOMING = ".shoal-incoming"

_log = logging.getLogger("shoal")


class ExportFolder:
    """Call `begin`, write the weights in `partial`, call `publish`, and in any case call `clean`.

    Attributes:
        partial: Where the export is to be written. The folder changes only once that is whole.
    """

    def __init__(self, folder: Path, source: Path) -> None:
        self._folder, self._source = folder.resolve(), source
        self._prefix = f".{self._folder.name}.export-"
        # Within the folder if it exists, since that may be a disk of its own.
        parent = self._folder if self._folder.exists() else self._folder.parent
        self.partial = parent / (self._prefix + uuid.uuid4().hex[:8])

    def begin(self) -> None:
        folder = self._folder
        if folder == self._source.resolve():
            raise ConfigError(f"{folder} is the model that the training began with. Export to another folder.")
        if is_runs_export(folder):
            raise ConfigError(f"{folder} is the model of a run, and others may be based on it. Export elsewhere.")
        finish_interrupted_move(folder)
        if (folder / _INCOMING).exists():
            self._move_files_in()
        record = read_record(folder)
        paths = (path for inner in ("", "adapter", "additional_chat_templates") for path in (folder / inner).glob("*"))
        names = (str(path.relative_to(folder)) for path in paths)
        others = [name for name in names if is_loaded(name) and not self._is_ours(name, record)]
        if others and (record is None or any(map(_defines_weights, others))):
            raise CheckpointError(
                f"{folder} holds files of a model that are not as Shoal wrote them: {listed(others)}. An export would "
                "replace them, or load wrongly beside them. Export to another folder, or move them."
            )
        if others:  # as after a tokenizer's `save_pretrained` into the earlier export
            _log.warning("These files of yours stay in %s, in place of the export's own: %s.", folder, listed(others))
        for parent in (folder, folder.parent):
            for killed in parent.glob(glob.escape(self._prefix) + "[0-9a-f]" * 8):
                shutil.rmtree(killed, ignore_errors=True)

    def publish(self, step: int, without: Sequence[Path] = (), amend: Callable[[Path], None] = lambda _: None) -> None:
        """`without` is as for `copy_side_files`. `amend` may change the export once it has those files."""
        copy_side_files(self._source, self.partial, without=[self._folder, *without])
        amend(self.partial)
        remove_local_paths(self.partial, self._source, self._folder)
        write_record(self.partial, step)
        if not (self._holds_only_an_export() and self._swap()):
            self.partial.rename(self._folder / _INCOMING)
            self._move_files_in()
        flush_to_disk([self._folder, self._folder.parent])

    def clean(self) -> None:
        """Remove an export that failed, or the one that has been replaced."""
        shutil.rmtree(self.partial, ignore_errors=True)

    def _is_ours(self, name: str, record: ExportRecord | None) -> bool:
        """Whether an export wrote the file, or it is a copy of one of the source's side files."""
        if is_as_written(self._folder, name, record):
            return True
        is_side_file = side_files([name]) and name != "generation_config.json" and (self._source / name).is_file()
        return bool(is_side_file) and filecmp.cmp(self._source / name, self._folder / name, shallow=False)

    def _holds_only_an_export(self) -> bool:
        record = read_record(self._folder)
        files = record.files if record else []
        known = {EXPORT_RECORD, *files, *(str(parent) for name in files for parent in Path(name).parents)}
        paths = (path for path in self._folder.rglob("*") if not path.is_relative_to(self.partial))
        if any(str(path.relative_to(self._folder)) not in known for path in paths):
            return False
        # `begin` has read the weights.
        return all(_defines_weights(name) or is_as_written(self._folder, name, record) for name in files)

    def _swap(self) -> bool:
        """Replace the whole folder by one rename. False if it must stay, as a mount point must."""
        if not self._folder.exists():
            self.partial.rename(self._folder)
            return True
        with contextlib.suppress(OSError):
            if not Path.cwd().is_relative_to(self._folder):
                shutil.copymode(self._folder, self.partial)
                self.partial = self.partial.rename(self._folder.parent / self.partial.name)
                move_into_place(self.partial, self._folder)
                return True
        finish_interrupted_move(self._folder)
        return False

    def _move_files_in(self) -> None:
        """One at a time, among the user's files. If it is interrupted, the next export finishes it."""
        folder, incoming = self._folder, self._folder / _INCOMING
        old, new = read_record(folder), read_record(incoming)

        def remove(name: str) -> None:
            if is_as_written(folder, name, old):
                (folder / name).unlink()

        def move(name: str) -> None:
            if (incoming / name).exists() and (not os.path.lexists(folder / name) or is_as_written(folder, name, old)):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (incoming / name).replace(folder / name)

        if new is not None:
            if "model.safetensors" not in new.files and (incoming / "config.json").exists():
                remove("config.json")  # so that a mixture of old and new files of weights does not load
            for name in set(new.files) - {"config.json"}:
                move(name)
            for name in set(old.files if old else ()) - set(new.files):
                remove(name)
            move("config.json")
            (incoming / EXPORT_RECORD).replace(folder / EXPORT_RECORD)
        shutil.rmtree(incoming)


def _defines_weights(name: str) -> bool:
    """Of the files that a loader reads, those that are not a tokenizer's or settings for generation."""
    return is_loaded(name) and re.search(r"^config\.json|^adapter|\.safetensors|\.bin", name) is not None
