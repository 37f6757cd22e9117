"""Writes a command's `--output` file, which may replace only an earlier one of its kind."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from shoal._base import OutputKind
from shoal.errors import ConfigError

_RESULTS = OutputKind(
    "a benchmark's results", rb'\[\s*\{\s*"scenario": "shoal\.queue|\{\s*"engine": "\w+",\s*"memory_saver": '
)


@contextlib.contextmanager
def explaining_failures(target: Path | str, advice: str = "Use a folder that can be written in.") -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot write {target}: {getattr(error, 'strerror', None) or error}. {advice}") from error


def check_output(path: Path) -> None:
    """Call it before a benchmark's work, so that a bad path fails at once."""
    with explaining_failures(path):
        _RESULTS.check(path)
        path.open("a").close()


def write_output(path: Path, text: str, kind: OutputKind = _RESULTS) -> None:
    with explaining_failures(path):
        kind.write(path, text.encode())
