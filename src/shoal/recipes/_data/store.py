"""Tokenized rows on disk: flat arrays in a folder that appears whole or not at all."""

import errno
import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from shoal.errors import RunDirectoryError
from shoal.recipes._data.encode import Example
from shoal.recipes._data.summary import DataSummary

# Raise it when the layout changes, or when the same file and options would give other tokens or targets.
FORMAT_VERSION = 1

_DTYPES = {"tokens.bin": "<u4", "targets.bin": "?", "lengths.bin": "<u4"}
_MANIFEST = "manifest.json"
_PARTIAL = "rows-partial"
_ENTRY = re.compile(r"rows-[0-9a-f]{32}")


@dataclass(frozen=True)
class _Manifest:
    version: int
    digest: str
    summary: DataSummary


class TokenizedRows:
    """The kept rows of a file, in order. It pickles as a path, and maps its files on first use.

    Attributes:
        folder: Where its files are.
        summary: What became of the file's rows.
        digest: A hash of the tokens and targets alone, whatever file they came from.
    """

    def __init__(self, folder: Path, summary: DataSummary, digest: str) -> None:
        self.folder = folder.absolute()
        self.summary = summary
        self.digest = digest

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenizedRows, (self.folder, self.summary, self.digest)

    def __len__(self) -> int:
        return self.summary.rows

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        end = int(self._ends[index])
        row = slice(end - int(self.lengths[index]), end)
        return Example(self._tokens[row].astype(np.int64), self._targets[row].copy())

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def at(self, folder: Path) -> "TokenizedRows":
        """The same rows, read from a copy of their folder."""
        return TokenizedRows(folder, self.summary, self.digest)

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

    @cached_property
    def _targets(self) -> NDArray[np.bool_]:
        return self._map("targets.bin")

    def _map(self, name: str) -> NDArray[Any]:
        try:
            return np.asarray(np.memmap(self.folder / name, _DTYPES[name], mode="r"))
        except OSError as error:
            raise RunDirectoryError(
                f"The tokenized rows in {self.folder} cannot be read: {error.strerror}. "
                "If they were removed, run the command again to rebuild them."
            ) from error


def load_or_write(
    cache_dir: Path, key: str, examples: Iterable[Example], summarize: Callable[[], DataSummary]
) -> TokenizedRows:
    """The entry for `key`. `examples` is consumed only if it is not there yet."""
    folder = cache_dir / f"rows-{key}"
    try:
        with _locked(cache_dir):
            shutil.rmtree(cache_dir / _PARTIAL, ignore_errors=True)
            manifest = _verified_manifest(folder) or _write(folder, examples, summarize)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = "the disk is full. Free 5 bytes for each token" if full else f"{error.strerror}. Fix that"
        raise RunDirectoryError(
            f"The tokenized rows cannot be written to {cache_dir}: {cause}, or give --out another place."
        ) from error
    return TokenizedRows(folder, manifest.summary, manifest.digest)


def hash_file(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


@contextmanager
def _locked(cache_dir: Path) -> Iterator[None]:
    cache_dir.mkdir(parents=True, exist_ok=True)
    with (cache_dir / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _digest(folder: Path) -> str:
    return xxhash.xxh3_128_hexdigest("".join(hash_file(folder / name) for name in _DTYPES).encode())


def _verified_manifest(folder: Path) -> _Manifest | None:
    try:
        manifest = msgspec.json.decode((folder / _MANIFEST).read_bytes(), type=_Manifest)
        return manifest if (manifest.version, manifest.digest) == (FORMAT_VERSION, _digest(folder)) else None
    except (FileNotFoundError, msgspec.DecodeError, UnicodeError):
        return None


def _write(folder: Path, examples: Iterable[Example], summarize: Callable[[], DataSummary]) -> _Manifest:
    partial = folder.with_name(_PARTIAL)
    partial.mkdir()
    try:
        with ExitStack() as stack:
            files = {name: stack.enter_context((partial / name).open("wb")) for name in _DTYPES}
            for input_ids, targets in examples:
                for name, values in zip(_DTYPES, (input_ids, targets, len(input_ids)), strict=True):
                    files[name].write(np.asarray(values, _DTYPES[name]).tobytes())
            # A network file system may report a full disk no sooner than this.
            for file in files.values():
                file.flush()
                os.fsync(file.fileno())
        manifest = _Manifest(FORMAT_VERSION, _digest(partial), summarize())
        (partial / _MANIFEST).write_bytes(msgspec.json.encode(manifest))
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return manifest
