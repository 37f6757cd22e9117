"""The JSON Lines files in which a run records its metrics and events."""

import contextlib
from pathlib import Path
from typing import Any

import msgspec

from shoal._base.files import write_atomically
from shoal._base.formats import decode_json


class JsonLines:
    """A file of JSON objects, mirrored in memory. What a full disk refuses is written once it has room."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.rows: list[dict[str, Any]] = []
        data = path.read_bytes() if path.exists() else b""
        for line in data.splitlines():
            with contextlib.suppress(ValueError):  # torn by a crash
                self.rows.append(decode_json(line, dict[str, Any]))
        self._in_step = data.count(b"\n") == len(self.rows) and data[-1:] in b"\n"

    def append(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        if not self._in_step:
            self.flush()
            return
        try:
            with self._path.open("ab") as file:
                file.write(msgspec.json.encode(row) + b"\n")
        except OSError:
            self._in_step = False

    def replace(self, rows: list[dict[str, Any]]) -> None:
        self.rows, self._in_step = rows, False
        self.flush()

    def flush(self) -> None:
        if not self._in_step:
            with contextlib.suppress(OSError):
                write_atomically(self._path, msgspec.json.Encoder().encode_lines(self.rows))
                self._in_step = True
