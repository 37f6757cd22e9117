"""Tokenized rows, as a run reads them from an entry of the token cache."""

import dataclasses
import re
import shutil
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from shoal._data.readers import Place
from shoal._data.selection import Selection
from shoal._data.summary import DataSummary, Summary, rows_with_places
from shoal.errors import ConfigError, RunDirectoryError

LINES, KEYS = "lines.bin", "keys.bin"
ABOUT_ROWS = {LINES: "<u8", KEYS: "<u8"}
"""The files with each row's line and content key. An entry's digest leaves them out, and version 1 has neither."""
ENTRY = re.compile(r"rows-[0-9a-f]{32}")

_TOKENS_AT_ONCE = 1 << 18
_Summary = TypeVar("_Summary", bound=Summary)


class Example(NamedTuple):
    """One sequence. `targets[i]` says that token i is predicted from those before it, so `targets[0]` is False."""

    input_ids: NDArray[np.int64]
    targets: NDArray[np.bool_]


class StoredRows(Generic[_Summary]):
    """The kept rows of some files in order, or a selection of them. It pickles as a path, and maps its files on use.

    Attributes:
        folder: Where its files are.
        summary: What became of the files' rows. The counts of rows and tokens are those of the selection.
        digest: A hash of the rows alone, whatever files they came from.
    """

    files: ClassVar[dict[str, str]]
    """The dtype of each of its files, by name. These include tokens.bin and lengths.bin."""
    summary_type: ClassVar[type]
    sequences: ClassVar[int] = 1
    """How many sequences a row has."""

    def __init__(self, folder: Path, summary: _Summary, digest: str, selection: Selection | None = None) -> None:
        self.folder, self.summary, self.digest, self.selection = folder.absolute(), summary, digest, selection
        self._mapped: dict[str, NDArray[Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder, self.summary, self.digest, self.selection)

    def __len__(self) -> int:
        return self.summary.rows

    @classmethod
    def migrate_summary(cls, old: dict[str, Any], folder: Path) -> dict[str, Any]:
        """A summary of version 1, in today's form."""
        raise NotImplementedError

    def at(self, folder: Path) -> Self:
        """The same rows, read from a copy of their folder."""
        return type(self)(folder, self.summary, self.digest, self.selection)

    def select(self, selection: Selection) -> Self:
        """Call it on the rows of a whole entry."""
        if selection.share and self.keys is None:
            raise ConfigError("This run began on all of its rows, so none can be held out. Give a held-out file.")
        indices = selection.indices(self.keys)
        digest = xxhash.xxh3_128_hexdigest(self.digest.encode() + indices.astype("<i8").tobytes())
        summary = dataclasses.replace(self.summary, **self._counts(indices))
        return type(self)(self.folder, summary, digest, selection)

    def overlap_with(self, others: "StoredRows[Any]") -> str | None:
        """How many of these rows are among the others too, and where the first are. None if none is."""
        if self.keys is None or others.keys is None:
            return None
        shared = np.flatnonzero(np.isin(self.keys, others.keys))
        files, lines = self.summary.files, list[int | str]()
        for index in shared[:8].tolist():
            if place := self.place(index, [Path(file.name) for file in files]):
                lines.append(place.line if len(files) == 1 else f"{place.path} {place.unit} {place.line}")
        return rows_with_places(len(shared), self.summary.line_unit, lines) if len(shared) else None

    def place(self, index: int, paths: Sequence[Path]) -> Place | None:
        """Where a row is in the files that were read. Version 1 did not store that."""
        if not self.summary.files:
            return None
        stored = self.stored_index(index)
        file = int(np.searchsorted(np.cumsum([file.rows for file in self.summary.files]), stored, "right"))
        return Place(paths[file], int(self._map(LINES)[stored]), self.summary.files[file].line_unit)

    @property
    def stored_count(self) -> int:
        """How many rows the entry has, whichever are selected."""
        return len(self._map("lengths.bin")) // self.sequences

    def stored_index(self, index: int) -> int:
        """A row's place in the entry. A mix may have one stored row in several places."""
        index = range(len(self))[index]
        return index if self.selection is None else int(self._indices[index])

    def largest_id(self) -> int:
        return max(int(tokens.max()) for tokens in self._in_parts("tokens.bin"))

    def evict_others(self) -> None:
        """Remove the cache's entries for other content or options."""
        for entry in self.folder.parent.iterdir():
            if entry != self.folder and ENTRY.fullmatch(entry.name):
                shutil.rmtree(entry, ignore_errors=True)

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        """The number of tokens in each row."""
        lengths: NDArray[np.int64] = self._map("lengths.bin").reshape(-1, self.sequences).sum(1, dtype=np.int64)
        return lengths if self.selection is None else lengths[self._indices]

    @property
    def keys(self) -> NDArray[np.uint64] | None:
        """Each row's content key, if the entry has those."""
        if not self.summary.files:
            return None
        return self._map(KEYS) if self.selection is None else self._map(KEYS)[self._indices]

    def _counts(self, indices: NDArray[np.int64]) -> dict[str, Any]:
        """What a selection of these rows changes in the summary."""
        return {"rows": len(indices), "tokens": int(self.lengths[indices].sum())}

    @cached_property
    def _indices(self) -> NDArray[np.int64]:
        assert self.selection is not None
        return self.selection.indices(self._map(KEYS) if self.selection.share else None)

    @cached_property
    def _bounds(self) -> NDArray[np.int64]:
        """Where each stored sequence begins, and where the last ends."""
        return np.concatenate([[0], np.cumsum(self._map("lengths.bin"), dtype=np.int64)])

    def _span(self, index: int, sequence: int = 0) -> slice:
        first = self.stored_index(index) * self.sequences + sequence
        return slice(*self._bounds[first : first + 2].tolist())

    def _in_parts(self, name: str) -> Iterator[NDArray[Any]]:
        """Unlike a map of the file, this does not come to hold all of it in the process's memory."""
        with (self.folder / name).open("rb") as file:
            while len(part := np.fromfile(file, self.files[name], _TOKENS_AT_ONCE)):
                yield part

    def _map(self, name: str) -> NDArray[Any]:
        try:
            if name not in self._mapped:
                dtype = (self.files | ABOUT_ROWS)[name]
                self._mapped[name] = np.asarray(np.memmap(self.folder / name, dtype, mode="r"))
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
        stop_ids = np.intersect1d(old["stop_ids"], rows._map("tokens.bin")[rows._bounds[1:] - 1]).tolist()
        findings = {"dropped": (old["dropped"], old["dropped_lines"]), "truncated": (old["truncated"], [])}
        return {**old, "stop_ids": stop_ids, "findings": findings}

    def __getitem__(self, index: int) -> Any:
        return self._example(self._span(index))

    def target_ids(self) -> set[int]:
        """Returns the ids of the tokens that are trained anywhere in the stored rows."""
        found = set[int]()
        for tokens, targets in zip(self._in_parts("tokens.bin"), self._in_parts("targets.bin"), strict=True):
            found.update(np.flatnonzero(np.bincount(tokens[targets])).tolist())
        return found

    def _example(self, span: slice) -> Example:
        return Example(self._map("tokens.bin")[span].astype(np.int64), self._map("targets.bin")[span].copy())

    def _counts(self, indices: NDArray[np.int64]) -> dict[str, Any]:
        ends = self._bounds[self.sequences :: self.sequences]
        targets, start = np.zeros(len(ends), np.int64), 0
        for part in self._in_parts("targets.bin"):
            if len(rows := np.searchsorted(ends, np.flatnonzero(part) + start, "right")):
                targets[rows[0] : rows[-1] + 1] += np.bincount(rows - rows[0])
            start += len(part)
        return super()._counts(indices) | {"target_tokens": int(targets[indices].sum())}


class Pairs(TokenizedRows):
    """A row is a list of two examples: the prompt with its chosen answer, and with its rejected one."""

    sequences = 2

    def __getitem__(self, index: int) -> list[Example]:
        return [self._example(self._span(index, sequence)) for sequence in range(self.sequences)]
