"""One pass over data files. Their rows are read in order here, and are encoded in batches on all the cores."""

import contextlib
import multiprocessing
import os
import warnings
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import xxhash

from shoal._base import follow_parent
from shoal._data.parsing import NoRowsError, RowSchema
from shoal._data.readers import RawRow
from shoal._data.summary import FileCount, Summary
from shoal.cluster import usable_cpus
from shoal.errors import DataError

# Large enough to repay the trip to another process, and small enough to take little memory.
_BATCH_SIZE, _BATCH_ROWS = 1 << 18, 1024
_BATCHES_BEFORE_FORKING = 4
_MOST_PROCESSES = 16  # One process reads the files, and cannot feed more.

Paths = Path | Sequence[Path]
Arrays = dict[str, Any]
"""For each file of a cache entry, the values that some rows add to it."""


class Encoder(Protocol):
    def open(self, path: Path) -> tuple[RowSchema, str, Iterator[RawRow]]:
        """As `open_rows`."""

    def encode(self, schema: RowSchema, rows: list[RawRow]) -> tuple[Arrays, Any]:
        """Returns the values to store, and a summary of these rows alone. It may be called in another process."""


class _Batch(NamedTuple):
    file: int
    schema: RowSchema
    rows: list[RawRow]


_Encoded = tuple[int, int, str, Arrays, Any]
"""A batch's file, its number of raw rows and their line unit, and what the encoder returned."""


def as_list(paths: Paths) -> list[Path]:
    return [paths] if isinstance(paths, Path) else list(paths)


def content_key(content: str) -> int:
    """Rows with the same key are equal, and so are never on both sides of a held-out share."""
    return xxhash.xxh3_64_intdigest(content.encode(errors="surrogatepass"))


def scan(paths: Paths, encoder: Encoder, summary: Summary, on_progress: Callable[[int], None]) -> Iterator[Arrays]:
    """Yields the batches in order, and counts them in `summary`. Of several errors, the earliest is raised."""
    paths, count = as_list(paths), 0
    repeated = Counter(path.name for path in paths)
    names = [path.name if repeated[path.name] == 1 else "/".join(path.parts[-2:]) for path in paths]
    summary.files = [FileCount(name, "line", 0) for name in names]
    with contextlib.closing(_encoded(_batches(paths, encoder), encoder)) as batches:
        for file, read, part_unit, arrays, part in batches:
            part.line_unit = part_unit
            summary.add(part, names[file] if len(paths) > 1 else None)
            summary.files[file] = FileCount(names[file], part_unit, summary.files[file].rows + part.rows)
            yield arrays
            on_progress(count := count + read)
    shown = f"{paths[0]} has" if len(paths) == 1 else f"{paths[0]} and the other data files have"
    if not summary.rows:
        raise DataError(f"{shown} {summary.nothing_kept() if count else 'no rows.'}")


def _batches(paths: list[Path], encoder: Encoder) -> Iterator[_Batch]:
    for file, path in enumerate(paths):
        try:
            schema, _, raw_rows = encoder.open(path)
        except NoRowsError:
            if len(paths) == 1:
                raise
            continue
        rows: list[RawRow] = []
        size, problem = 0, None
        try:
            for raw in raw_rows:
                rows.append(raw)
                if (size := size + raw.size) >= _BATCH_SIZE or len(rows) >= _BATCH_ROWS:
                    yield _Batch(file, schema, rows)
                    rows, size = [], 0
        except DataError as error:  # An earlier row may have an error too.
            problem = error
        if rows:
            yield _Batch(file, schema, rows)
        if problem is not None:
            raise problem


def _encoded(batches: Iterator[_Batch], encoder: Encoder) -> Generator[_Encoded, None, None]:
    processes = min(int(usable_cpus()), _MOST_PROCESSES)
    can_fork = processes > 1 and not multiprocessing.current_process().daemon
    for batch in islice(batches, _BATCHES_BEFORE_FORKING if can_fork else None):
        yield _encode(encoder, batch)
    # A fork shares the tokenizer and the imports, which a new process would take seconds and half a gigabyte to load.
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start_child, (encoder, os.getpid()))
    pending, problem = deque[Future[_Encoded]](), None
    try:
        while True:
            try:
                if (upcoming := next(batches, None)) is None:
                    break
            except DataError as error:
                problem = error
                break
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of a fork beside threads
                pending.append(pool.submit(_encode_in_child, upcoming))
            if len(pending) > 2 * processes:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise DataError("A process that was tokenizing the data was killed. Check that memory is not short.") from None
    finally:
        pool.shutdown(cancel_futures=True)
    if problem is not None:
        raise problem


def _encode(encoder: Encoder, batch: _Batch) -> _Encoded:
    return batch.file, len(batch.rows), batch.rows[0].place.unit, *encoder.encode(batch.schema, batch.rows)


_childs_encoder: list[Encoder] = []


def _start_child(encoder: Encoder, parent: int) -> None:
    follow_parent(parent)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The tokenizer's threads did not survive the fork.
    _childs_encoder[:] = [encoder]


def _encode_in_child(batch: _Batch) -> _Encoded:
    return _encode(_childs_encoder[0], batch)
