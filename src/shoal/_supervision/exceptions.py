"""An exception in a form that a process can send to its supervisor."""

import os
import sys
import traceback
from pathlib import Path

import msgspec

_TEXT_LIMIT = 20_000


class Raised(msgspec.Struct):
    type: str
    message: str
    traceback: str
    out_of_memory: bool = False
    missing_path: str | None = None

    def __str__(self) -> str:
        return f"{self.type}: {self.message}"


def describe_error(error: BaseException) -> Raised:
    message = clipped(str(error))
    of_torch = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)  # a trial may do without torch
    out_of_memory = isinstance(error, (MemoryError, of_torch)) or any(
        words in message for words in ("can't allocate memory", "Cannot allocate memory", "CUDA error: out of memory")
    )
    trace = clipped("".join(traceback.format_exception(error)))
    return Raised(type(error).__name__, message, trace, out_of_memory, _first_missing(error))


def _first_missing(error: BaseException) -> str | None:
    """For a path that was not found, the first of its folders that does not exist here, or else the path itself."""
    if not (isinstance(error, FileNotFoundError) and isinstance(error.filename, str | Path)):
        return None
    path = Path(error.filename)
    return next((clipped(str(part)) for part in (*reversed(path.parents), path) if not os.path.lexists(part)), None)


def clipped(text: str) -> str:
    """The text in a form that a message can carry: valid Unicode, and not too long."""
    text = text.encode(errors="backslashreplace").decode()
    half = _TEXT_LIMIT // 2
    return text if len(text) <= _TEXT_LIMIT else f"{text[:half]}\n[...]\n{text[-half:]}"
