"""The rule for a file that the user names as an output: it may replace an earlier output of its kind, and no other."""

import re
from dataclasses import dataclass
from pathlib import Path

from shoal._base.atomic_writes import write_atomically
from shoal.errors import ConfigError

_HEAD_BYTES = 4096


@dataclass(frozen=True)
class OutputKind:
    name: str
    """As in "it is not a report"."""
    head: bytes
    """A regular expression for how every such file begins."""

    def check(self, path: Path) -> None:
        """Call it before the work. An empty file, such as `mktemp` makes, holds nothing to lose."""
        if path.is_file():
            with path.open("rb") as file:
                self.check_content(str(path), file.read(_HEAD_BYTES))

    def check_content(self, location: str, content: bytes) -> None:
        if content and not re.match(self.head, content[:_HEAD_BYTES], re.DOTALL):
            raise ConfigError(
                f"{location} exists and is not {self.name} that Shoal wrote, so it is left as it is. "
                "Choose another path, or move the file."
            )

    def write(self, path: Path, content: bytes, mode: int = 0o666) -> None:
        self.check(path)
        if not path.exists():
            write_atomically(path.resolve(), content, mode)
        elif path.is_file():  # Whoever could not read it must not be let in by its replacement.
            write_atomically(path.resolve(), content, mode & (path.stat().st_mode | 0o600))
        else:  # such as /dev/stdout, which a rename would replace
            path.write_bytes(content)
