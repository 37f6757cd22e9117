"""Printing for people: safe text, a screen that shows Shoal's warnings, and a `print` that never ends a run."""

import contextlib
import io
import logging
import re
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from rich.console import Console

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_log = logging.getLogger("shoal")


def visible(text: str) -> str:
    """Text with its control codes spelled out, so that a data file cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def with_stack(text: str, stack: str) -> str:
    """A message, followed by where its process was, if that is known."""
    return f"{text}\nStack (most recent call last):\n{stack.rstrip()}" if stack else text


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


class Screen(logging.Handler):
    """Prints to standard output. Within its `with` block, it prints the "shoal" logger's warnings to standard error.

    Args:
        reword: Edits each line before it is printed.
        quiet: Print only the warnings.
    """

    def __init__(self, reword: Callable[[str], str] = str, quiet: bool = False) -> None:
        from rich.console import Console

        super().__init__(logging.WARNING)
        self.console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet)
        self._errors = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
        self._reword, self._open_line = reword, 0

    def __enter__(self) -> Self:
        _log.addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        _log.removeHandler(self)

    def say(self, text: str) -> None:
        self._print(self.console, text)

    def say_status(self, text: str) -> None:
        """In a notebook, which keeps all that a cell prints, each such line overwrites the last."""
        if self.console.is_jupyter and not self.console.quiet:
            print(f"\r{visible(text):<{self._open_line}}", end="", file=self.console.file, flush=True)
            self._open_line = len(text)
        else:
            self.say(text)

    def warn_above_live_display(self) -> None:
        if self._errors.is_terminal:
            self._errors = self.console

    def emit(self, record: logging.LogRecord) -> None:
        self._print(self._errors, f"warning: {record.getMessage()}", "yellow")

    def _print(self, console: "Console", text: str, style: str | None = None) -> None:
        with contextlib.suppress(OSError, UnicodeError):  # A closed or limited stream is no reason to stop training.
            if self._open_line:
                self._open_line = 0
                print(file=self.console.file, flush=True)
            if console.is_terminal:
                console.print(visible(self._reword(text)), style=style)
            elif not console.quiet:
                print(visible(self._reword(text)), file=console.file, flush=True)


class _LossyFile(io.FileIO):
    pipe_closed = False

    def write(self, data: Any, /) -> int:
        view = rest = memoryview(data).cast("B")
        try:
            while rest and (written := super().write(rest)):
                rest = rest[written:]
        except OSError as error:
            self.pipe_closed |= isinstance(error, BrokenPipeError)
        return len(view)


def never_fail_to_print() -> None:
    """From now on, what a full disk or a closed pipe refuses is dropped, and `print` does not raise."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__"):  # else somebody captures it
            with contextlib.suppress(OSError):
                stream.flush()
            file = _LossyFile(stream.fileno(), "w", closefd=False)
            file.name = stream.name
            lossy = io.TextIOWrapper(file, stream.encoding, "backslashreplace", write_through=True)
            setattr(sys, name, lossy)
            setattr(sys, f"__{name}__", lossy)


def reader_has_gone() -> bool:
    """Whether standard output has dropped text because its pipe was closed."""
    file = getattr(sys.stdout, "buffer", None)
    return isinstance(file, _LossyFile) and file.pipe_closed


def listed(names: Iterable[str]) -> str:
    """Lists files within a folder, for a message. A subfolder is named in place of all that is in it."""
    return join_first(10, sorted({name.partition("/")[0] + "/" * ("/" in name) for name in names}))


def join_first(count: int, texts: list[str]) -> str:
    """Joins up to `count` texts with commas, and adds "..." if there are more."""
    return ", ".join(texts if len(texts) <= count else [*texts[:count], "..."])
