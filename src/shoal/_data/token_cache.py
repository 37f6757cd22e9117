"""The cache of tokenized rows. An entry is a folder of flat arrays, which appears whole or not at all."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import xxhash

from shoal._base import decode_json, sum_file
from shoal._data.options import DataOptions
from shoal._data.readers import explain_read_errors
from shoal._data.scanning import Arrays, Paths, as_list
from shoal._data.stored_rows import ABOUT_ROWS, ENTRY, StoredRows
from shoal._data.summary import Summary
from shoal.errors import DataError, RunDirectoryError

# Raise it when the layout changes, or when the same file and options would give other tokens or targets.
FORMAT_VERSION = 2

_VERSION_1_OPTIONS = ("format", "prompt_column", "completion_column", "messages_column", "text_column")
_MANIFEST = "manifest.json"
_PARTIAL = "rows-partial"
_Rows = TypeVar("_Rows", bound=StoredRows[Any])


class _Manifest(msgspec.Struct):
    version: int
    digest: str
    summary: Any


def stored_entries(kind: type[_Rows], cache_dir: Path) -> dict[str, _Rows]:
    """Returns the undamaged entries of a cache by their keys, oldest first, whichever version wrote them."""
    folders = (folder for folder in cache_dir.glob("rows-*") if ENTRY.fullmatch(folder.name))
    by_age = sorted(folders, key=lambda folder: folder.stat().st_mtime)
    found = {folder.name.removeprefix("rows-"): _read(kind, folder, oldest_version=1) for folder in by_age}
    return {key: entry for key, entry in found.items() if entry is not None}


def load_or_write(
    kind: type[_Rows],
    paths: Paths,
    inputs: Sequence[str],
    options: DataOptions,
    cache_dir: Path,
    batches: Iterable[Arrays],
    summary: Summary,
    resuming: bool,
    columns: Set[str] | None = None,
) -> _Rows:
    """Returns the entry of some files. If it is missing, it is written from `batches`, which fill in `summary`.

    `columns` are those that the rows keep, if they do not keep all.
    """
    hashes = [(path, _content_hash(path)) for path in as_list(paths)]
    content = "+".join(one for _, one in hashes)
    # The key leaves out the options that have their defaults, so that a new option does not change existing keys.
    given = {name: value for name, value in vars(options).items() if value != getattr(DataOptions, name)}
    kept = [] if columns is None else [repr(sorted(columns))]
    key = xxhash.xxh3_128_hexdigest(repr((content, *inputs, *kept, sorted(given.items()))).encode())
    is_like_version_1 = given.keys() <= {*_VERSION_1_OPTIONS, "max_length", "context"}
    for name, old in (stored_entries(kind, cache_dir) if resuming else {}).items():
        if name == key or (is_like_version_1 and name == _version_1_key([content, *inputs], options, old.summary)):
            return old

    def batches_of_unchanged_files() -> Iterator[Arrays]:
        yield from batches
        for path, before in hashes:
            if _content_hash(path) != before:
                raise DataError(f"{path} changed while it was being read. Run again once it is complete.")

    folder = cache_dir / f"rows-{key}"
    try:
        cache_dir.mkdir(parents=True, exist_ok=True)
        with (cache_dir / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            shutil.rmtree(cache_dir / _PARTIAL, ignore_errors=True)
            return _read(kind, folder, FORMAT_VERSION) or _write(kind, folder, batches_of_unchanged_files(), summary)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = "the disk is full. Free 5 bytes for each token" if full else f"{error.strerror}. Fix that"
        raise RunDirectoryError(
            f"The tokenized rows cannot be written to {cache_dir}: {cause}, or give --out another place."
        ) from error


def _content_hash(path: Path) -> str:
    with explain_read_errors(path):
        return sum_file(path).xxh3


def digest_of(sums: Iterable[str]) -> str:
    """An entry's digest, from the checksums of its files."""
    return xxhash.xxh3_128_hexdigest("".join(sums).encode())


def _digest(folder: Path, names: Iterable[str]) -> str:
    return digest_of(sum_file(folder / name).xxh3 for name in names)


def _read(kind: type[_Rows], folder: Path, oldest_version: int) -> _Rows | None:
    """None if the entry is missing or damaged, or of another version."""
    try:
        found = decode_json((folder / _MANIFEST).read_bytes(), _Manifest)
        if not oldest_version <= found.version <= FORMAT_VERSION or found.digest != _digest(folder, kind.files):
            return None
        summary = kind.migrate_summary(found.summary, folder) if found.version == 1 else found.summary
        return kind(folder, msgspec.convert(summary, kind.summary_type), found.digest)
    except (FileNotFoundError, LookupError, TypeError, ValueError, msgspec.ValidationError):
        return None


def _write(kind: type[_Rows], folder: Path, batches: Iterable[Arrays], summary: Summary) -> _Rows:
    partial, dtypes = folder.with_name(_PARTIAL), kind.files | ABOUT_ROWS
    partial.mkdir()
    try:
        with ExitStack() as stack:
            files = {name: stack.enter_context((partial / name).open("wb")) for name in dtypes}
            for batch in batches:
                for name, dtype in dtypes.items():
                    files[name].write(np.asarray(batch[name], dtype).tobytes())
            # A network file system may report a full disk no sooner than this.
            for file in files.values():
                file.flush()
                os.fsync(file.fileno())
        manifest = _Manifest(FORMAT_VERSION, _digest(partial, kind.files), summary)
        (partial / _MANIFEST).write_bytes(msgspec.json.encode(manifest))
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return kind(folder, summary, manifest.digest)


def _version_1_key(inputs: Sequence[str], options: DataOptions, summary: Summary) -> str:
    """The key that the same command had in version 1, which always had a `max_length`."""
    shown = "".join(f"{name}={getattr(options, name)!r}, " for name in _VERSION_1_OPTIONS)
    parts = ", ".join(map(repr, inputs))
    text = f"(1, {parts}, DataOptions({shown}max_length={options.max_length or summary.max_length}))"
    return xxhash.xxh3_128_hexdigest(text.encode())
