"""Reads Parquet, a few rows at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from shoal._data.readers.raw_row import MAX_ROW_SIZE, TOO_LARGE, Place, RawRow
from shoal.errors import DataError

_BATCH_ROWS = 64


def read_parquet(path: Path, stream: BinaryIO) -> Iterator[RawRow]:
    import pyarrow
    import pyarrow.parquet

    rows_read = 0
    try:
        # Without these two settings a whole row group is read at once, and a file can be one row group.
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
            if batch.nbytes > MAX_ROW_SIZE:
                for index in range(len(batch)):
                    if batch.slice(index, 1).nbytes > MAX_ROW_SIZE:
                        raise Place(path, rows_read + index + 1, "row").error(TOO_LARGE)
            for row in batch.to_pylist():
                rows_read += 1
                pairs = ((name, _without_absent_fields(value)) for name, value in row.items())
                yield RawRow.from_pairs(Place(path, rows_read, "row"), pairs)
    except (pyarrow.ArrowException, OSError, OverflowError, UnicodeError) as error:
        raise DataError(
            f"{path} is a damaged or incomplete Parquet file, unreadable from row {rows_read + 1} "
            f"({str(error).strip()}). Copy or write it again."
        ) from error


def _without_absent_fields(value: Any) -> Any:
    """Parquet gives each struct every field that any row has, and fills the absent ones with null."""
    if isinstance(value, dict):
        return {key: _without_absent_fields(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_absent_fields(item) for item in value]
    return value
