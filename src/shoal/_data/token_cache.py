"""The cache of tokenized rows. An entry is a folder of flat arrays, which appears whole or not at all."""

import dataclasses
import errno
import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from shoal._base import decode_json, sum_file
from shoal._data.options import DataOptions
from shoal._data.row_encoder import Example
from shoal._data.summary import DataSummary, Summary
from shoal.errors import RunDirectoryError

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


@dataclass(frozen=True)
class _Manifest:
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
        return int(self._tokens.max())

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

    @cached_property
    def _tokens(self) -> NDArray[np.uint32]:
        return self._map("tokens.bin")

    def _span(self, index: int) -> slice:
        end = int(self._ends[index := range(len(self))[index]])
        return slice(end - int(self.lengths[index]), end)

    def _map(self, name: str) -> NDArray[Any]:
        try:
            return np.asarray(np.memmap(self.folder / name, self.files[name], mode="r"))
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
        stop_ids = np.intersect1d(old["stop_ids"], rows._tokens[rows._ends - 1]).tolist()
        findings = {"dropped": (old["dropped"], old["dropped_lines"]), "truncated": (old["truncated"], [])}
        return {**old, "stop_ids": stop_ids, "findings": findings}

    def __getitem__(self, index: int) -> Example:
        row = self._span(index)
        return Example(self._tokens[row].astype(np.int64), self._targets[row].copy())

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def target_ids(self) -> set[int]:
        """Returns the ids of the tokens that are trained anywhere in the rows."""
        found: set[int] = set()
        for start in range(0, len(self._tokens), _TOKENS_AT_ONCE):
            part = slice(start, start + _TOKENS_AT_ONCE)
            found.update(np.flatnonzero(np.bincount(self._tokens[part][self._targets[part]])).tolist())
        return found

    @cached_property
    def _targets(self) -> NDArray[np.bool_]:
        return self._map("targets.bin")


class RunningDigest:
    """The digest that an entry of these files would have, for rows that are not stored as they are."""

    def __init__(self, dtypes: dict[str, str]) -> None:
        self._dtypes, self._sums = dtypes, {name: xxhash.xxh3_128() for name in dtypes}

    def add(self, row: Sequence[Any]) -> None:
        for name, values in zip(self._dtypes, row, strict=True):
            self._sums[name].update(np.asarray(values, self._dtypes[name]).tobytes())

    def result(self) -> str:
        return _combined({name: one.hexdigest() for name, one in self._sums.items()})


def stored_entries(kind: type[_Rows], cache_dir: Path) -> dict[str, _Rows]:
    """Returns the undamaged entries of a cache by their keys, oldest first, whichever version wrote them."""
    folders = (folder for folder in cache_dir.glob("rows-*") if _ENTRY.fullmatch(folder.name))
    by_age = sorted(folders, key=lambda folder: folder.stat().st_mtime)
    found = {folder: manifest for folder in by_age if (manifest := _verified_manifest(kind, folder))}
    return {folder.name.removeprefix("rows-"): kind(folder, one.summary, one.digest) for folder, one in found.items()}


def load_or_write(
    kind: type[_Rows], cache_dir: Path, key: str, rows: Iterable[Sequence[Any]], summarize: Callable[[], Any]
) -> _Rows:
    """Returns the entry for `key`. If it is missing, it is written from `rows`, which have a value for each file."""
    folder = cache_dir / f"rows-{key}"
    try:
        cache_dir.mkdir(parents=True, exist_ok=True)
        with (cache_dir / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            shutil.rmtree(cache_dir / _PARTIAL, ignore_errors=True)
            manifest = _verified_manifest(kind, folder)
            if manifest is None or manifest.version != FORMAT_VERSION:
                manifest = _write(kind.files, folder, rows, summarize)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = "the disk is full. Free 5 bytes for each token" if full else f"{error.strerror}. Fix that"
        raise RunDirectoryError(
            f"The tokenized rows cannot be written to {cache_dir}: {cause}, or give --out another place."
        ) from error
    return kind(folder, manifest.summary, manifest.digest)


def _digest(folder: Path, names: Iterable[str]) -> str:
    return _combined({name: sum_file(folder / name).xxh3 for name in names if name != LINES})


def _combined(sums: dict[str, str]) -> str:
    return xxhash.xxh3_128_hexdigest("".join(one for name, one in sums.items() if name != LINES).encode())


def _verified_manifest(kind: type[StoredRows[Any]], folder: Path) -> _Manifest | None:
    try:
        found = decode_json((folder / _MANIFEST).read_bytes(), _Manifest)
        if not 1 <= found.version <= FORMAT_VERSION or found.digest != _digest(folder, kind.files):
            return None
        summary = kind.migrate_summary(found.summary, folder) if found.version == 1 else found.summary
        return _Manifest(found.version, found.digest, msgspec.convert(summary, kind.summary_type))
    except (FileNotFoundError, LookupError, TypeError, ValueError, msgspec.ValidationError):
        return None


def _write(
    dtypes: dict[str, str], folder: Path, rows: Iterable[Sequence[Any]], summarize: Callable[[], Any]
) -> _Manifest:
    partial = folder.with_name(_PARTIAL)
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
        manifest = _Manifest(FORMAT_VERSION, _digest(partial, dtypes), summarize())
        (partial / _MANIFEST).write_bytes(msgspec.json.encode(manifest))
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return manifest


def cache_key(inputs: Sequence[str], options: DataOptions) -> str:
    """Hashes all that the user gave. Defaults are left out, so that a new option does not change existing keys."""
    return xxhash.xxh3_128_hexdigest(repr((*inputs, sorted(_given(options).items()))).encode())


def version_1_key(inputs: Sequence[str], options: DataOptions, max_length: int) -> str | None:
    """The key that the same command had in version 1, which always had a `max_length`, or None if it had no key."""
    if _given(options).keys() - {*_VERSION_1_OPTIONS, "max_length", "context"}:
        return None
    shown = "".join(f"{name}={getattr(options, name)!r}, " for name in _VERSION_1_OPTIONS)
    parts = ", ".join(map(repr, inputs))
    text = f"(1, {parts}, DataOptions({shown}max_length={options.max_length or max_length}))"
    return xxhash.xxh3_128_hexdigest(text.encode())


def _given(options: DataOptions) -> dict[str, object]:
    values = ((field, getattr(options, field.name)) for field in dataclasses.fields(options))
    return {field.name: value for field, value in values if value != field.default}
