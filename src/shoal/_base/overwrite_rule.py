"""The rule for a file that the user names as an output: it may replace an earlier output of its kind, and no other."""

import re
from dataclasses import dataclass
from pathlib import Path

from shoal._base.atomic_writes import write_atomically
from shoal.errors import ConfigError


@dataclass(frozen=True)
class OutputKind:
    name: str
    """What errors call such a file, as in "a report"."""
    head: bytes
    """A regular expression for how every such file begins."""

    def check(self, path: Path) -> None:
        """Raises if writing there would lose another file. An empty file, as `mktemp` makes, may be replaced."""
        self.check_content(str(path), first_bytes(path))

    def check_content(self, location: str, content: bytes) -> None:
        if content and not re.match(self.head, content[:4096], re.DOTALL):
            raise ConfigError(
                f"{location} exists and is not {self.name} that Shoal wrote, so it is left as it is. "
                "Choose another path, or move the file."
            )

    def write(self, path: Path, content: bytes, mode: int = 0o666) -> None:
        self.check(path)
        if not path.exists():
            write_atomically(path.resolve(), content, mode)
        elif path.is_file():  # The new file must not be readable by more people than the old one.
            write_atomically(path.resolve(), content, mode & (path.stat().st_mode | 0o600))
        else:  # such as /dev/stdout, which a rename would replace
            path.write_bytes(content)


def first_bytes(path: Path) -> bytes:
    """Returns enough of a file to recognise it by, or nothing if the path is not a regular file."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(4096)
