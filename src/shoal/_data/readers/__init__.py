"""Streams the rows of a JSON, CSV, Parquet or Arrow file."""

from shoal._data.readers.file_types import explain_read_errors, read_raw_rows
from shoal._data.readers.raw_row import Place, RawRow, column_key
