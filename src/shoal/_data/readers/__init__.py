"""Stream the records of a file. Its content decides how it is read, since suffixes often mislead."""

from shoal._data.readers.cell_values import (
    RowError,
    as_dicts,
    as_json,
    as_number,
    as_text,
    as_truth,
    decode_cell,
    is_blank,
    well_formed,
)
from shoal._data.readers.file_types import read_records, require_file, unreadable
from shoal._data.readers.raw_row import Place, Record, column_key
