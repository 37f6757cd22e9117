"""Reads CSV and TSV, with any of the usual delimiters."""

import csv
import operator
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

from shoal._data.readers.raw_row import MAX_ROW_SIZE, TOO_LARGE, Place, RawRow, column_key, require_decoded

_DELIMITERS = ",\t;|"
_EXCEL_DELIMITER_LINE = re.compile(r'"?sep=.?"?[,;\t]*', re.IGNORECASE)
_MARKDOWN_FENCE = re.compile(r"\s*(`{3,}|~{3,}) ?\w*[,;|\s]*")
_MAX_TITLE_LINES = 20
_QUOTING_ADVICE = "Put a cell that holds a separator, a quote or a line break in quotes, and double its quotes."


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    recognised: bool

    @property
    def width(self) -> int:
        return sum(bool(name.strip()) for name in self.names)


def find_header(sample: str, expected: set[str]) -> Header:
    """Returns the first line that has an expected name and only narrower lines above it, or else the first line."""
    candidates = []
    for number, line in enumerate(sample.split("\n")[:_MAX_TITLE_LINES], 1):
        is_markup = _EXCEL_DELIMITER_LINE.fullmatch(line) or _MARKDOWN_FENCE.fullmatch(line)
        if line.strip(_DELIMITERS + ' "') and not is_markup:
            splits = (_split_header(number, line, delimiter, expected) for delimiter in _DELIMITERS)
            candidates.append(max(splits, key=lambda header: (header.recognised, len(header.names))))
    for index, header in enumerate(candidates):
        if header.recognised and all(title.width < header.width for title in candidates[:index]):
            return header
    return candidates[0] if candidates else Header(1, ",", [], recognised=False)


def _split_header(number: int, line: str, delimiter: str, expected: set[str]) -> Header:
    names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return Header(number, delimiter, names, any(column_key(name) in expected for name in names))


def read_delimited(path: Path, text: TextIO, header: Header) -> Iterator[RawRow]:
    # The csv module has only this process-wide limit, and its default is smaller than a long document.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    place, room = Place(path, header.line), MAX_ROW_SIZE

    def lines() -> Iterator[str]:
        """Stops a row at the size limit, before all of it is in memory."""
        nonlocal room
        while line := text.readline(room + 1):
            if (room := room - len(line)) < 0:
                raise place.error(TOO_LARGE)
            require_decoded(line, place)
            yield line

    *titles, header_text = islice(lines(), header.line)
    is_fenced, has_ended = any(map(_MARKDOWN_FENCE.fullmatch, titles)), False
    # A space after a separator is padding if the header has it too. Otherwise it belongs to the cell.
    padded = header.delimiter + " " in header_text
    rows = csv.reader(lines(), delimiter=header.delimiter, skipinitialspace=padded, strict=True)
    width = max((index for index, name in enumerate(header.names, 1) if name.strip()), default=0)
    keys = [*map(column_key, header.names)]
    while True:
        place, room = Place(path, header.line + rows.line_num + 1), MAX_ROW_SIZE
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            raise place.error(f"the row's quotes do not match ({error}). {_QUOTING_ADVICE}") from None
        # Files joined with `cat` repeat their header.
        is_header = len(cells) == len(keys) > 1 and all(map(operator.eq, map(column_key, cells), keys))
        if is_header or not any(cell.strip() for cell in cells):
            continue
        if has_ended:
            raise place.error("text follows the Markdown fence that ends the table. Remove that text, or the fences.")
        if is_fenced and _MARKDOWN_FENCE.fullmatch(",".join(cells)):
            has_ended = True
            continue
        if any(cell.strip() for cell in cells[width:]):
            raise place.error(
                f"the row has {len(cells)} cells, but the header on line {header.line} names {width}. {_QUOTING_ADVICE}"
            )
        pairs = zip(header.names, cells, strict=False)
        yield RawRow.from_pairs(place, ((name, cell) for name, cell in pairs if name.strip()), MAX_ROW_SIZE - room)
