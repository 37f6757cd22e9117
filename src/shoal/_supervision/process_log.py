"""Reads a supervised process's log, to echo it and to quote its end in an error."""

import dataclasses
import signal
import sys
from pathlib import Path

from shoal.cluster import Exited

_ECHO_BYTES = 1 << 16  # at each call


class Log:
    def __init__(self, path: Path, name: str, *, echo: bool) -> None:
        self.path, self._name, self._echoes = path, name, echo
        self._echoed = 0

    def echo(self) -> None:
        """Copy its new lines to standard error."""
        self._copy(whole_lines=True)

    def ended(self, exited: Exited) -> Exited:
        """Echo the rest. Returns the event, with the end of the log if that may say why the process exited."""
        while self._copy(whole_lines=False):
            pass
        if exited.cause == "exit" and exited.code != -signal.SIGKILL:
            return dataclasses.replace(exited, detail=self._tail())
        return exited

    def _copy(self, *, whole_lines: bool) -> bool:
        if not self._echoes:
            return False
        try:
            with self.path.open("rb") as file:
                file.seek(self._echoed)
                data = file.read(_ECHO_BYTES)
            if whole_lines and len(data) < _ECHO_BYTES:
                data = data[: data.rfind(b"\n") + 1]
            self._echoed += len(data)
            sys.stderr.writelines(f"[{self._name}] {line}\n" for line in data.decode(errors="replace").splitlines())
        except (OSError, ValueError):  # no log yet, or nowhere to copy it to
            return False
        return bool(data)

    def _tail(self) -> str:
        try:
            with self.path.open("rb") as file:
                file.seek(max(self.path.stat().st_size - 2000, 0))
                tail = file.read().decode(errors="replace").strip()
        except OSError:
            return ""
        return f". {self.path} ends with:\n{tail}" if tail else ""


def next_number(logs: Path, role: str) -> int:
    """The first number that no earlier process of that role has had."""
    earlier = (path.stem.removeprefix(f"{role}-") for path in logs.glob(f"{role}-*.log"))
    return max((int(number) + 1 for number in earlier if number.isdecimal()), default=0)
