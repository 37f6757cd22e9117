"""The record in an exported model's folder. It tells the files that Shoal wrote from those that a user added."""

import contextlib
import re
import shutil
import uuid
from pathlib import Path

import msgspec

from shoal._base.atomic_writes import flush_to_disk
from shoal._base.checksums import FileSum, sum_file
from shoal._base.paths import files_in
from shoal._base.stored_json import decode_versioned

EXPORT_RECORD = ".shoal-model.json"
_FORMAT = 1

# What transformers, peft or vLLM would read as the model, its tokenizer or its settings, if it were there.
_LOADED = re.compile(
    r"(adapter/)?("
    r"[^/]*\.safetensors(\.index\.json)?|(pytorch|adapter)_model[^/]*\.bin(\.index\.json)?"
    r"|((adapter|generation|\w*processor|tokenizer)_)?config\.json"
    r"|(tokenizer|tekken|special_tokens_map|added_tokens|vocab)\.json|(vocab|merges)\.txt|[^/]*\.model"
    r"|chat_template\.(jinja|json)|additional_chat_templates/.*"
    r")"
)


class ExportRecord(msgspec.Struct):
    format: int
    step: int
    files: list[str]
    export: str = ""
    """A random id, which tells two exports of one step apart."""
    sums: dict[str, FileSum] = {}
    """The files' checksums when they were written. The first release recorded none."""


def write_record(folder: Path, step: int) -> ExportRecord:
    """Completes an export: writes its record, and flushes all of its files to the disk."""
    files = [name for name in files_in(folder) if name != EXPORT_RECORD]  # which a failed attempt may have left
    record = ExportRecord(_FORMAT, step, files, uuid.uuid4().hex, {name: sum_file(folder / name) for name in files})
    (folder / EXPORT_RECORD).write_bytes(msgspec.json.encode(record))
    for name in files:  # safetensors writes its files for their owner alone, whatever the umask is
        with contextlib.suppress(OSError):  # Some file systems have no permissions.
            shutil.copymode(folder / EXPORT_RECORD, folder / name)
    flush_to_disk([*folder.rglob("*"), folder])
    return record


def parse_record(where: Path | str, data: bytes) -> ExportRecord | None:
    try:
        return decode_versioned(where, data, ExportRecord, _FORMAT)
    except ValueError:
        return None


def read_record(folder: Path) -> ExportRecord | None:
    try:
        return parse_record(folder / EXPORT_RECORD, (folder / EXPORT_RECORD).read_bytes())
    except OSError:
        return None


def is_loaded(name: str) -> bool:
    """Whether a file of that name in a model's folder can change what loads from there."""
    return _LOADED.fullmatch(name) is not None


def is_as_written(folder: Path, name: str, record: ExportRecord | None) -> bool:
    """Whether this file is part of the export, and has not been changed since."""
    if record is None or name not in record.files or not (path := folder / name).is_file():
        return False
    if (written := record.sums.get(name)) is None:
        return path.stat().st_mtime_ns <= (folder / EXPORT_RECORD).stat().st_mtime_ns
    return path.stat().st_size == written.size and sum_file(path) == written
