"""Reads Parquet and Arrow files, a few rows at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from shoal._data.readers.raw_row import MAX_ROW_SIZE, TOO_LARGE, Place, RawRow
from shoal.errors import DataError

PARQUET, _ARROW_FILE, _ARROW_STREAM = MAGIC = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
_BATCH_ROWS = 64


def read_arrow(path: Path, stream: BinaryIO, head: bytes) -> Iterator[RawRow]:
    """`head` is the start of the file, which begins with one of `MAGIC`."""
    import pyarrow

    rows_read = 0
    try:
        for batch in _batches(stream, head):
            if (size := batch.nbytes) > MAX_ROW_SIZE:
                for index in range(len(batch)):
                    if batch.slice(index, 1).nbytes > MAX_ROW_SIZE:
                        raise Place(path, rows_read + index + 1, "row").error(TOO_LARGE)
            for row in batch.to_pylist():
                rows_read += 1
                pairs = ((name, _without_absent_fields(value)) for name, value in row.items())
                yield RawRow.from_pairs(Place(path, rows_read, "row"), pairs, size // len(batch))
    except (pyarrow.ArrowException, OSError, OverflowError, UnicodeError) as error:
        raise DataError(
            f"{path} is a damaged or incomplete {'Parquet' if head.startswith(PARQUET) else 'Arrow'} file, unreadable "
            f"from row {rows_read + 1} ({str(error).strip()}). Copy or write it again."
        ) from error


def _batches(stream: BinaryIO, head: bytes) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    if head.startswith(PARQUET):
        # Without these two settings a whole row group is read at once, and a file can be one row group.
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        yield from file.iter_batches(_BATCH_ROWS, use_threads=False)
        return
    if head.startswith(_ARROW_FILE):
        file = pyarrow.ipc.open_file(stream)
        stored = map(file.get_batch, range(file.num_record_batches))
    else:
        stored = pyarrow.ipc.open_stream(stream)
    for batch in stored:
        batch.validate(full=True)  # Arrow trusts the offsets in a file, and a damaged one would crash it.
        yield from (batch.slice(start, _BATCH_ROWS) for start in range(0, len(batch), _BATCH_ROWS))


def _without_absent_fields(value: Any) -> Any:
    """Arrow gives each struct every field that any row has, and fills the absent ones with null."""
    if isinstance(value, dict):
        return {key: _without_absent_fields(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_absent_fields(item) for item in value]
    return value
