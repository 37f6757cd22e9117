"""Reads JSON objects, whether they are one to a line, spread over lines, or in an array."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from shoal._data.readers.raw_row import MAX_ROW_SIZE, TOO_DEEP, TOO_LARGE, Place, RawRow, require_decoded

_CHUNK_SIZE = 1 << 16
# Files joined with `cat` have byte-order marks between their rows.
_SEPARATORS = re.compile(r"[\s,\ufeff]*")


class _WrittenFloat(float):
    """A float that prints as the file wrote it, so that the answer 1.50 is not trained as 1.5."""

    def __init__(self, literal: str) -> None:
        self._literal = literal

    def __str__(self) -> str:
        return self._literal


_DECODER = json.JSONDecoder(parse_float=_WrittenFloat)


class JsonRows:
    """Parses a text stream a part at a time. It keeps the line number, which streaming JSON parsers do not report."""

    def __init__(self, path: Path, text: TextIO) -> None:
        self._path, self._text = path, text
        self._window, self._position, self._line = "", 0, 1

    def __iter__(self) -> Iterator[RawRow]:
        in_array = False
        while character := self._peek():
            place = self._place()
            if character == "{":
                row, size = self._read_object()
                yield RawRow.from_pairs(place, row.items(), size)
            elif character == ("]" if in_array else "["):
                in_array = not in_array
                self._advance(1)
            else:
                excerpt = self._window[self._position : self._position + 40].partition("\n")[0]
                raise place.error(
                    f'a row must be a JSON object such as {{"prompt": ...}}, but this is {excerpt!r}. Fix or remove it.'
                )
        if in_array:
            raise self._place().error("the JSON array has no closing ']'. The file may be cut short.")

    def _place(self) -> Place:
        if self._path.suffix == ".rows":  # The Python API has written a list of rows here, one to a line.
            return Place(self._path, self._line - 1, "index")
        return Place(self._path, self._line)

    def _advance(self, count: int) -> None:
        self._line += self._window.count("\n", self._position, self._position + count)
        self._position += count

    def _peek(self) -> str:
        """Skip to the next character that is no separator and return it, or "" at the end of the file."""
        while True:
            separators = _SEPARATORS.match(self._window, self._position)
            assert separators is not None
            self._advance(len(separators[0]))
            if self._position < len(self._window) or not self._extend():
                return self._window[self._position : self._position + 1]

    def _read_object(self) -> tuple[dict[str, Any], int]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._position)
                break
            except json.JSONDecodeError as error:
                self._extend_or_raise(error)
            except RecursionError:
                raise self._place().error(TOO_DEEP) from None
            except ValueError as error:
                raise self._place().error(f"the row cannot be parsed ({error}). Fix or remove it.") from None
        if (size := end - self._position) > MAX_ROW_SIZE:
            raise self._place().error(TOO_LARGE)
        require_decoded(self._window[self._position : end], self._place())
        self._advance(size)
        return dict(value), size

    def _extend_or_raise(self, error: json.JSONDecodeError) -> None:
        # The window may end inside a string, or inside a short token such as `false` or an escape.
        if error.msg.startswith("Unterminated") or len(self._window) - error.pos < 16:
            if len(self._window) - self._position > MAX_ROW_SIZE:
                raise self._place().error(TOO_LARGE) from None
            if self._extend():
                return
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        near = self._window[max(self._position, error.pos - 25) : error.pos + 15]
        raise self._place().error(f"the row is not valid JSON ({cause}, near {near!r}). Fix or remove it.") from None

    def _extend(self) -> bool:
        """Read on. The unread part doubles, so that a long row is parsed only a few times."""
        unread = self._window[self._position :]
        more = self._text.read(max(_CHUNK_SIZE, len(unread)))
        if more:
            self._window, self._position = unread + more, 0
        return bool(more)
