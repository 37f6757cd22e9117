"""The two ways through a file: `prepare` stores its rows for training, and `inspect` shows them."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import Any, TypeVar

from shoal._base import sum_file
from shoal._data.options import DataOptions
from shoal._data.parsing import Shape, detect_shape, row_shapes
from shoal._data.readers import Record, read_records, require_file, unreadable
from shoal._data.row_encoder import Encoder, Example
from shoal._data.summary import DataSummary
from shoal._data.token_cache import StoredRows, TokenizedRows, cache_key, load_or_write, stored_entries, version_1_key
from shoal._data.tokenizer import fingerprint, uses_fallback
from shoal.errors import DataError

_PROGRESS_ROWS = 256
_Rows = TypeVar("_Rows", bound=StoredRows[Any])


@dataclass(frozen=True)
class RowView:
    """A sequence as the model sees it. Its `segments` are (text, trained) in order."""

    line: int
    input_ids: list[int]
    segments: list[tuple[str, bool]]


def prepare(
    path: Path,
    tokenizer: Any,
    options: DataOptions,
    cache_dir: Path,
    on_progress: Callable[[int], None] | None = None,
    resuming: bool = False,
) -> TokenizedRows:
    """Check and tokenize a file into `cache_dir`, or reuse what an equal call left there.

    Args:
        path: The data file.
        tokenizer: The model's tokenizer.
        options: Which columns to read, and the limit on a row's tokens.
        cache_dir: A folder for this file alone. Its other entries stay until `evict_others`.
        on_progress: Called now and then with the number of rows read so far; never when the cache is reused.
        resuming: Also reuse what an earlier version of Shoal made of the same file, tokenizer and options.

    Raises:
        DataError: The file cannot be read, a row is broken, or no row has anything to train.
        RunDirectoryError: The cache cannot be written.
    """
    summary = DataSummary()
    rows = ((ids, targets, len(ids)) for _, (ids, targets) in _scan(path, tokenizer, options, summary, on_progress))
    return store_file(TokenizedRows, path, [fingerprint(tokenizer)], options, cache_dir, rows, summary, resuming)


def store_file(
    kind: type[_Rows],
    path: Path,
    inputs: Sequence[str],
    options: DataOptions,
    cache_dir: Path,
    rows: Iterable[Sequence[Any]],
    summary: object,
    resuming: bool,
    columns: Set[str] | None = None,
) -> _Rows:
    """Store the `rows` that a file gives, unless they are stored already. Reading them fills in `summary`.

    `columns` are those that the rows keep, if they do not keep all.
    """
    content = _content_hash(path)
    key = cache_key([content, *inputs, *([] if columns is None else [repr(sorted(columns))])], options)
    for name, entry in (stored_entries(kind, cache_dir) if resuming else {}).items():
        if name in (key, version_1_key([content, *inputs], options, entry.summary.max_length)):
            return entry

    def summarize() -> object:
        if _content_hash(path) != content:
            raise DataError(f"{path} changed while it was being read. Run again once it is complete.")
        return summary

    return load_or_write(kind, cache_dir, key, rows, summarize)


def inspect(path: Path, tokenizer: Any, options: DataOptions, limit: int) -> tuple[DataSummary, list[RowView]]:
    """Check a whole file as `prepare` does, store nothing, and show its first `limit` sequences."""
    summary = DataSummary()
    scan = enumerate(_scan(path, tokenizer, options, summary, None))
    return summary, [_view(line, example, tokenizer) for index, (line, example) in scan if index < limit]


def open_rows(path: Path, options: DataOptions, shapes: list[Shape]) -> tuple[Shape, str, Iterator[Record]]:
    """The first of `shapes` that fits a file, what its line numbers count, and its records."""
    records = read_records(
        path, {name for shape in shapes for one in shape.columns for name in (one, one.split(".")[0])}
    )
    if (first := next(records, None)) is None:
        raise DataError(f"{path} has no rows. Give a file with at least one.")
    return detect_shape(first.without(options.ignore_column), shapes), first.place.unit, chain([first], records)


def _scan(
    path: Path, tokenizer: Any, options: DataOptions, summary: DataSummary, on_progress: Callable[[int], None] | None
) -> Iterator[tuple[int, Example]]:
    """One pass over a file, which yields each sequence with its row's line."""
    shape, summary.line_unit, records = open_rows(path, options, row_shapes(options))
    summary.format, summary.columns, summary.max_length = shape.format, shape.columns, options.limit
    summary.fallback_template = shape.format != "text" and uses_fallback(tokenizer)
    count = 0
    for count, (place, examples) in enumerate(Encoder(tokenizer, shape, options, summary).encode(records), 1):
        yield from ((place.line, example) for example in examples)
        if on_progress and count % _PROGRESS_ROWS == 0:
            on_progress(count)
    if on_progress:
        on_progress(count)
    if not summary.rows:
        fix = "Raise --max-length" if summary.lost_target_tokens else f"Check {' and '.join(shape.columns)}"
        why = " ".join(warning for warning in summary.warnings() if warning.startswith("Dropped"))
        raise DataError(f"{path} has no row with anything to train. {why} {fix}.")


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
