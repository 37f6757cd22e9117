"""The cache of tokenized rows. An entry is a folder of flat arrays, which appears whole or not at all."""

import errno
import fcntl
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from shoal._base import decode_json, sum_file
from shoal._data.options import DataOptions
from shoal._data.readers import explain_read_errors
from shoal._data.summary import DataSummary, Summary
from shoal.errors import DataError, RunDirectoryError

# Raise it when the layout changes, or when the same file and options would give other tokens or targets.
FORMAT_VERSION = 2
LINES = "lines.bin"
"""The rows' line numbers. They are left out of the digest, since the same rows have other lines in another file."""

_VERSION_1_OPTIONS = ("format", "prompt_column", "completion_column", "messages_column", "text_column")
_MANIFEST = "manifest.json"
_TOKENS_AT_ONCE = 1 << 24
_PARTIAL = "rows-partial"
_ENTRY = re.compile(r"rows-[0-9a-f]{32}")
_Summary = TypeVar("_Summary", bound=Summary)
_Rows = TypeVar("_Rows", bound="StoredRows[Any]")


class Example(NamedTuple):
    """One sequence. `targets[i]` says that token i is predicted from those before it, so `targets[0]` is False."""

    input_ids: NDArray[np.int64]
    targets: NDArray[np.bool_]


class _Manifest(msgspec.Struct):
    version: int
    digest: str
    summary: Any


class StoredRows(Generic[_Summary]):
    """The kept rows of a file, in order. It pickles as a path, and maps its files on first use.

    Attributes:
        folder: Where its files are.
        summary: What became of the file's rows.
        digest: A hash of the rows alone, whatever file they came from.
    """

    files: ClassVar[dict[str, str]]
    """The dtype of each of its files, by name. These include tokens.bin and lengths.bin."""
    summary_type: ClassVar[type]

    def __init__(self, folder: Path, summary: _Summary, digest: str) -> None:
        self.folder = folder.absolute()
        self.summary = summary
        self.digest = digest
        self._mapped: dict[str, NDArray[Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder, self.summary, self.digest)

    def __len__(self) -> int:
        return self.summary.rows

    @classmethod
    def migrate_summary(cls, old: dict[str, Any], folder: Path) -> dict[str, Any]:
        """A summary of version 1, in today's form."""
        raise NotImplementedError

    def at(self, folder: Path) -> Self:
        """The same rows, read from a copy of their folder."""
        return type(self)(folder, self.summary, self.digest)

    def largest_id(self) -> int:
        return int(self._map("tokens.bin").max())

    def evict_others(self) -> None:
        """Remove the cache's entries for other content or options."""
        for entry in self.folder.parent.iterdir():
            if entry != self.folder and _ENTRY.fullmatch(entry.name):
                shutil.rmtree(entry, ignore_errors=True)

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        """The number of tokens in each row."""
        return self._map("lengths.bin").astype(np.int64)

    @cached_property
    def _ends(self) -> NDArray[np.int64]:
        return np.cumsum(self.lengths)

    def _span(self, index: int) -> slice:
        end = int(self._ends[index := range(len(self))[index]])
        return slice(end - int(self.lengths[index]), end)

    def _map(self, name: str) -> NDArray[Any]:
        try:
            if name not in self._mapped:
                self._mapped[name] = np.asarray(np.memmap(self.folder / name, self.files[name], mode="r"))
            return self._mapped[name]
        except OSError as error:
            raise RunDirectoryError(
                f"The tokenized rows in {self.folder} cannot be read: {error.strerror}. "
                "If they were removed, run the command again to rebuild them."
            ) from error


class TokenizedRows(StoredRows[DataSummary]):
    files: ClassVar[dict[str, str]] = {"tokens.bin": "<u4", "targets.bin": "?", "lengths.bin": "<u4"}
    summary_type = DataSummary

    @classmethod
    def migrate_summary(cls, old: dict[str, Any], folder: Path) -> dict[str, Any]:
        """Version 1 also took the token after an earlier turn for a stop token, though it may end no reply."""
        rows = cls(folder, DataSummary(), "")
        stop_ids = np.intersect1d(old["stop_ids"], rows._map("tokens.bin")[rows._ends - 1]).tolist()
        findings = {"dropped": (old["dropped"], old["dropped_lines"]), "truncated": (old["truncated"], [])}
        return {**old, "stop_ids": stop_ids, "findings": findings}

    def __getitem__(self, index: int) -> Example:
        row = self._span(index)
        return Example(self._map("tokens.bin")[row].astype(np.int64), self._map("targets.bin")[row].copy())

    def target_ids(self) -> set[int]:
        """Returns the ids of the tokens that are trained anywhere in the rows."""
        tokens, targets, found = self._map("tokens.bin"), self._map("targets.bin"), set[int]()
        for start in range(0, len(tokens), _TOKENS_AT_ONCE):
            part = slice(start, start + _TOKENS_AT_ONCE)
            found.update(np.flatnonzero(np.bincount(tokens[part][targets[part]])).tolist())
        return found


def stored_entries(kind: type[_Rows], cache_dir: Path) -> dict[str, _Rows]:
    """Returns the undamaged entries of a cache by their keys, oldest first, whichever version wrote them."""
    folders = (folder for folder in cache_dir.glob("rows-*") if _ENTRY.fullmatch(folder.name))
    by_age = sorted(folders, key=lambda folder: folder.stat().st_mtime)
    found = {folder.name.removeprefix("rows-"): _read(kind, folder, oldest_version=1) for folder in by_age}
    return {key: entry for key, entry in found.items() if entry is not None}


def load_or_write(
    kind: type[_Rows],
    path: Path,
    inputs: Sequence[str],
    options: DataOptions,
    cache_dir: Path,
    rows: Iterable[Sequence[Any]],
    summary: Summary,
    resuming: bool,
    columns: Set[str] | None = None,
) -> _Rows:
    """Returns the entry of a file. If it is missing, it is written from `rows`, and reading them fills in `summary`.

    Each row has a value for each of the entry's files. `columns` are those that the rows keep, if they do not keep all.
    """
    content = _content_hash(path)
    # The key leaves out the options that have their defaults, so that a new option does not change existing keys.
    given = {name: value for name, value in vars(options).items() if value != getattr(DataOptions, name)}
    kept = [] if columns is None else [repr(sorted(columns))]
    key = xxhash.xxh3_128_hexdigest(repr((content, *inputs, *kept, sorted(given.items()))).encode())
    is_like_version_1 = given.keys() <= {*_VERSION_1_OPTIONS, "max_length", "context"}
    for name, old in (stored_entries(kind, cache_dir) if resuming else {}).items():
        if name == key or (is_like_version_1 and name == _version_1_key([content, *inputs], options, old.summary)):
            return old

    def rows_of_unchanged_file() -> Iterator[Sequence[Any]]:
        yield from rows
        if _content_hash(path) != content:
            raise DataError(f"{path} changed while it was being read. Run again once it is complete.")

    folder = cache_dir / f"rows-{key}"
    try:
        cache_dir.mkdir(parents=True, exist_ok=True)
        with (cache_dir / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            shutil.rmtree(cache_dir / _PARTIAL, ignore_errors=True)
            return _read(kind, folder, FORMAT_VERSION) or _write(kind, folder, rows_of_unchanged_file(), summary)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = "the disk is full. Free 5 bytes for each token" if full else f"{error.strerror}. Fix that"
        raise RunDirectoryError(
            f"The tokenized rows cannot be written to {cache_dir}: {cause}, or give --out another place."
        ) from error


def _content_hash(path: Path) -> str:
    with explain_read_errors(path):
        return sum_file(path).xxh3


def digest_of(sums: dict[str, str]) -> str:
    """An entry's digest, from the checksum of each of its files."""
    return xxhash.xxh3_128_hexdigest("".join(one for name, one in sums.items() if name != LINES).encode())


def _digest(folder: Path, names: Iterable[str]) -> str:
    return digest_of({name: sum_file(folder / name).xxh3 for name in names if name != LINES})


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


def _write(kind: type[_Rows], folder: Path, rows: Iterable[Sequence[Any]], summary: Summary) -> _Rows:
    partial, dtypes = folder.with_name(_PARTIAL), kind.files
    partial.mkdir()
    try:
        with ExitStack() as stack:
            files = {name: stack.enter_context((partial / name).open("wb")) for name in dtypes}
            for row in rows:
                for name, values in zip(dtypes, row, strict=True):
                    files[name].write(np.asarray(values, dtypes[name]).tobytes())
            # A network file system may report a full disk no sooner than this.
            for file in files.values():
                file.flush()
                os.fsync(file.fileno())
        manifest = _Manifest(FORMAT_VERSION, _digest(partial, dtypes), summary)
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
