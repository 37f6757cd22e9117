"""The two ways through a file: `prepare` stores its rows for training, and `inspect` shows them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from shoal._base.files import sum_file
from shoal.errors import DataError
from shoal.recipes._data.encode import Encoder, Example
from shoal.recipes._data.options import DataOptions
from shoal.recipes._data.readers import read_records, require_file, unreadable
from shoal.recipes._data.rows import detect_shape, expected_columns
from shoal.recipes._data.store import FORMAT_VERSION, StoredRows, TokenizedRows, load_or_write
from shoal.recipes._data.summary import DataSummary, Tally
from shoal.recipes._data.tokenizer import fingerprint, uses_fallback

_PROGRESS_ROWS = 256
_Rows = TypeVar("_Rows", bound=StoredRows[Any])


@dataclass(frozen=True)
class RowView:
    """A row as the model sees it. Its `segments` are (text, trained) in order."""

    line: int
    input_ids: list[int]
    segments: list[tuple[str, bool]]


def prepare(
    path: Path,
    tokenizer: Any,
    options: DataOptions,
    cache_dir: Path,
    on_progress: Callable[[int], None] | None = None,
) -> TokenizedRows:
    """Check and tokenize a file into `cache_dir`, or reuse what an equal call left there.

    Args:
        path: The data file.
        tokenizer: The model's tokenizer.
        options: Which columns to read, and the limit on a row's tokens.
        cache_dir: A folder for this file alone. Its other entries stay until `evict_others`.
        on_progress: Called now and then with the number of rows read so far; never when the cache is reused.

    Raises:
        DataError: The file cannot be read, a row is broken, or no row has anything to train.
        RunDirectoryError: The cache cannot be written.
    """
    scan = _Scan(path, tokenizer, options, on_progress)
    rows = ((ids, targets, len(ids)) for _, (ids, targets) in scan)
    return store_file(TokenizedRows, path, (fingerprint(tokenizer), options), cache_dir, rows, lambda: scan.summary)


def store_file(
    kind: type[_Rows],
    path: Path,
    settings: tuple[object, ...],
    cache_dir: Path,
    rows: Iterable[Sequence[Any]],
    summary: Callable[[], object],
) -> _Rows:
    """Store the `rows` that a file gives under these `settings`, unless they are stored already."""
    content = _content_hash(path)
    key = xxhash.xxh3_128_hexdigest(repr((FORMAT_VERSION, content, *settings)).encode())

    def summarize() -> object:
        if _content_hash(path) != content:
            raise DataError(f"{path} changed while it was being read. Run again once it is complete.")
        return summary()

    return load_or_write(kind, cache_dir, key, rows, summarize)


def inspect(path: Path, tokenizer: Any, options: DataOptions, limit: int) -> tuple[DataSummary, list[RowView]]:
    """Check a whole file as `prepare` does, store nothing, and show its first `limit` kept rows."""
    scan = _Scan(path, tokenizer, options)
    views = [_view(line, example, tokenizer) for index, (line, example) in enumerate(scan) if index < limit]
    return scan.summary, views


@dataclass
class _Scan:
    """One pass over a file. It yields the line and example of each kept row, and then has a `summary`."""

    path: Path
    tokenizer: Any
    options: DataOptions
    on_progress: Callable[[int], None] | None = None

    def __iter__(self) -> Iterator[tuple[int, Example]]:
        records = read_records(self.path, expected_columns(self.options))
        first = next(records, None)
        if first is None:
            raise DataError(f"{self.path} has no rows. Give a file with at least one.")
        shape = detect_shape(first, self.options)
        encoder = Encoder(self.tokenizer, shape, self.options.max_length)
        tally = Tally()
        for count, row in enumerate(encoder.encode(chain([first], records)), 1):
            tally.add(row)
            if row.example is not None:
                yield row.place.line, row.example
            if self.on_progress and count % _PROGRESS_ROWS == 0:
                self.on_progress(count)
        if self.on_progress:
            self.on_progress(tally.rows + tally.dropped)

        self.summary = DataSummary(
            format=shape.format,
            columns=shape.columns,
            max_length=self.options.max_length,
            fallback_template=shape.format != "text" and uses_fallback(self.tokenizer),
            line_unit=first.place.unit,
            **asdict(tally),
        )
        if not tally.rows:
            fix = "Raise --max-length" if tally.dropped_by_length else f"Check {' and '.join(shape.columns)}"
            raise DataError(f"{self.path} has no row with anything to train: {self.summary.why_dropped()}. {fix}.")


def _content_hash(path: Path) -> str:
    require_file(path)
    try:
        return sum_file(path).xxh3
    except OSError as error:
        raise unreadable(path, error) from error


def _view(line: int, example: Example, tokenizer: Any) -> RowView:
    ids: list[int] = example.input_ids.tolist()
    segments, end, shown = [], 0, 0
    for trained, run in groupby(example.targets.tolist()):
        end += len(list(run))
        # Decoded alone, a segment would lose its leading space under a SentencePiece tokenizer.
        text = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        if end < len(ids):
            text = text.rstrip("\ufffd")  # The first bytes of a character that the next segment completes.
        segments.append((text[shown:], trained))
        shown = len(text)
    return RowView(line, ids, segments)
