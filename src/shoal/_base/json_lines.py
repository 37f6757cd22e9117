"""The JSON Lines files in which a run records its metrics and events."""

import contextlib
import math
import time
from pathlib import Path
from typing import Any

import msgspec

from shoal._base.atomic_writes import write_atomically
from shoal._base.stored_json import decode_json

_PAUSE_S = 1.0  # between attempts on a full disk


class JsonLines:
    """A file of JSON objects, mirrored in memory. What a full disk refuses is written once it has room."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.rows: list[dict[str, Any]] = []
        data = path.read_bytes() if path.exists() else b""
        for line in data.splitlines():
            with contextlib.suppress(ValueError):  # A crash has cut the line short.
                self.rows.append(decode_json(line, dict[str, Any]))
        # How many of the rows the file has, and in how many bytes. None if it must be written anew.
        is_intact = data.count(b"\n") == len(self.rows) and data[-1:] in b"\n"
        self._written: tuple[int, int] | None = (len(self.rows), len(data)) if is_intact else None
        self._failed_at = -math.inf

    def append(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        if time.monotonic() - self._failed_at >= _PAUSE_S:
            self.flush()

    def replace(self, rows: list[dict[str, Any]]) -> None:
        self.rows, self._written = rows, None
        self.flush()

    def flush(self) -> str | None:
        """Write what the file lacks. If that fails, returns a warning for the end of a run."""
        count, size = self._written or (0, 0)
        data = msgspec.json.Encoder().encode_lines(self.rows[count:])
        try:
            if self._written is None:
                write_atomically(self._path, data)
            elif data:
                with self._path.open("ab") as file:
                    if self._failed_at > -math.inf and file.tell() > size:  # what the failed write has left
                        file.truncate(size)
                    file.write(data)
        except OSError as error:
            self._failed_at = time.monotonic()
            lack = "is out of date" if self._written is None else f"lacks up to {len(self.rows) - count} last rows"
            return f"{self._path} {lack}, since it cannot be written: {error.strerror}."
        self._written, self._failed_at = (len(self.rows), size + len(data)), -math.inf
        return None
