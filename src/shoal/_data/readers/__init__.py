"""Stream the records of a file. Its content decides how it is read, since suffixes often mislead."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal._data.readers.formats import read_records, require_file, unreadable
else:
    __getattr__ = lazy_exports(__name__)
