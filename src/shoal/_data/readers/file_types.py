"""Picks the reader for a file by its content, since suffixes often mislead."""

import gzip
import io
import json
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from shoal._data.readers.arrow_rows import MAGIC, read_arrow
from shoal._data.readers.csv_rows import find_header, read_delimited
from shoal._data.readers.json_rows import JsonRows
from shoal._data.readers.raw_row import RawRow, column_key
from shoal.errors import DataError

_SAMPLE_SIZE = 1 << 16
_SUPPORTED = "JSON Lines, a JSON array, CSV, TSV, Parquet or Arrow, plain or with gzip"
_UNSUPPORTED = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"version https://git-lfs": "a Git LFS pointer, whose data `git lfs pull` fetches",
}


def read_raw_rows(path: Path, expected_columns: Collection[str] = ()) -> Iterator[RawRow]:
    """Yields every row of a file, or raises `DataError`. `expected_columns` only help to find a table's header."""
    with explain_read_errors(path), path.open("rb") as file:
        stream = cast(BinaryIO, gzip.GzipFile(fileobj=file)) if file.peek().startswith(b"\x1f\x8b") else file
        yield from _read(path, stream, {column_key(name) for name in expected_columns})


@contextmanager
def explain_read_errors(path: Path) -> Iterator[None]:
    """Checks that the path is a regular file, and turns any failure to read it into a `DataError`."""
    try:
        if not path.exists():
            raise DataError(f"{path} does not exist. Give the path of a file of {_SUPPORTED}.")
        if path.is_dir():
            raise DataError(f"{path} is a folder. Name one data file in it.")
        if not path.is_file():
            raise DataError(f"{path} is a pipe or a device, and cannot be read twice. Save its rows to a file.")
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"{path} is a damaged or incomplete gzip file ({error}). Copy it again.") from error
    except UnicodeError as error:
        raise DataError(f"{path} is not valid text ({error}). Save it as UTF-8.") from error
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror or error}.") from error


def _read(path: Path, stream: BinaryIO, expected: set[str]) -> Iterator[RawRow]:
    head = stream.read(_SAMPLE_SIZE)
    stream.seek(0)
    if head.startswith(MAGIC):
        yield from read_arrow(path, stream, head)
        return
    for magic, kind in _UNSUPPORTED.items():
        if head.startswith(magic):
            raise DataError(f"{path} is {kind}. Shoal reads {_SUPPORTED}.")

    # Bytes that cannot be decoded become lone surrogates, which a reader refuses when it knows their line.
    with io.TextIOWrapper(stream, json.detect_encoding(head), errors="surrogateescape") as text:
        sample = text.read(_SAMPLE_SIZE)
        text.seek(0)
        if sample.lstrip("\ufeff \t\n")[:1] in ("{", "[", ""):
            yield from JsonRows(path, text)
            return
        if "\0" in sample.partition("\n")[0]:
            raise DataError(f"{path} is not a text file. Shoal reads {_SUPPORTED}.")
        header = find_header(sample, expected)
        is_named_json = any(suffix.lower() in (".json", ".jsonl", ".ndjson") for suffix in path.suffixes)
        is_json = is_named_json and not header.recognised
        yield from JsonRows(path, text) if is_json else read_delimited(path, text, header)
