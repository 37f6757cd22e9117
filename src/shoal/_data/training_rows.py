"""Checks and tokenizes a file of training rows. `prepare` stores them for a run, and `inspect` shows them."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import Any, TypeVar

from shoal._base import sum_file
from shoal._data.options import DataOptions
from shoal._data.parsing import RowSchema, detect_schema, row_schemas
from shoal._data.readers import RawRow, explain_read_errors, read_raw_rows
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


def open_rows(path: Path, options: DataOptions, schemas: list[RowSchema]) -> tuple[RowSchema, str, Iterator[RawRow]]:
    """Returns the first of `schemas` that fits a file, the unit of its line numbers, and its rows."""
    raw_rows = read_raw_rows(
        path, {name for schema in schemas for one in schema.columns for name in (one, one.split(".")[0])}
    )
    if (first := next(raw_rows, None)) is None:
        raise DataError(f"{path} has no rows. Give a file with at least one.")
    return detect_schema(first.without(options.ignore_column), schemas), first.place.unit, chain([first], raw_rows)


def _scan(
    path: Path, tokenizer: Any, options: DataOptions, summary: DataSummary, on_progress: Callable[[int], None] | None
) -> Iterator[tuple[int, Example]]:
    """One pass over a file, which yields each sequence with its row's line."""
    schema, summary.line_unit, raw_rows = open_rows(path, options, row_schemas(options))
    summary.format, summary.columns, summary.max_length = schema.format, schema.columns, options.limit
    summary.fallback_template = schema.format != "text" and uses_fallback(tokenizer)
    count = 0
    for count, (place, examples) in enumerate(Encoder(tokenizer, schema, options, summary).encode(raw_rows), 1):
        yield from ((place.line, example) for example in examples)
        if on_progress and count % _PROGRESS_ROWS == 0:
            on_progress(count)
    if on_progress:
        on_progress(count)
    if not summary.rows:
        fix = "Raise --max-length" if summary.lost_target_tokens else f"Check {' and '.join(schema.columns)}"
        why = " ".join(warning for warning in summary.warnings() if warning.startswith("Dropped"))
        raise DataError(f"{path} has no row with anything to train. {why} {fix}.")


def _content_hash(path: Path) -> str:
    with explain_read_errors(path):
        return sum_file(path).xxh3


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
