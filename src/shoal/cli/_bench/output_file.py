"""Writes a benchmark's `--output` file, which may replace only an earlier one."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from shoal._base import OutputKind
from shoal.errors import ConfigError

_RESULTS = OutputKind(
    "a benchmark's results", rb'\[\s*\{\s*"scenario": "shoal\.queue|\{\s*"engine": "\w+",\s*"memory_saver": '
)


def check_output(path: Path) -> None:
    """Call it before the work, so that a bad path fails at once."""
    with _explained(path):
        _RESULTS.check(path)
        path.open("a").close()


def write_output(path: Path, text: str, kind: OutputKind = _RESULTS) -> None:
    with _explained(path):
        kind.write(path, text.encode())


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Use a folder that can be written in.") from error
