"""Names a function or a class of the user's: by its file, as a flag does, or as an object from Python."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from shoal._base import absolute
from shoal.errors import ConfigError
from shoal.rollouts._user_code.pickled import PickledCode, name_of, pickle_code

ENV, TOOL = "env", "tool"
OBJECT = "python:"
"""Starts the text that stands for an object."""
_EXAMPLES = {ENV: ("a class", "games.py:Guess"), TOOL: ("a function", "tools.py:multiply")}
_MAX_FILE_BYTES = 16 << 20


@dataclass(frozen=True, kw_only=True)
class CodeSpec:
    """A reward, an environment or a tool."""

    kind: str  # The setting that gave it.
    name: str  # What metrics and messages call it.
    function: str  # The name of a built-in reward, of a function or class in `file`, or of the object in `pickled`.
    file: str | None = None
    pickled: PickledCode | None = None

    def __str__(self) -> str:
        return (OBJECT if self.pickled else f"{self.file}:" if self.file else "") + self.function

    @property
    def noun(self) -> str:
        return "environment" if self.kind == ENV else self.kind

    @property
    def setting(self) -> str | Self:
        """What a config holds for it: its text, unless it is an object, which no text can stand for."""
        return self if self.pickled else str(self)

    @property
    def portable(self) -> str:
        """Its text without its file, which may move. `read_code` covers what is in the file."""
        return str(replace(self, file=None))

    @property
    def is_built_in(self) -> bool:
        return self.file is None and self.pickled is None

    def located(self) -> Self:
        """A copy with its file's absolute path. The file is checked by compiling it, and is not run."""
        if self.file is None:
            return self
        given = f"--{self.kind} {self.file}"
        try:
            with Path(path := absolute(self.file)).open("rb") as file:
                source = file.read(_MAX_FILE_BYTES + 1)
            if len(source) > _MAX_FILE_BYTES:
                raise ConfigError(f"{given} is over the limit of 16 MiB. Keep its data in another file.")
            compile(source, path, "exec", dont_inherit=True)
        except OSError as error:
            raise ConfigError(f"Cannot read {given}: {error.strerror}.") from None
        except ConfigError:
            raise
        except (SyntaxError, ValueError) as error:
            line, why = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
            raise ConfigError(f"{path}, line {line}: the {self.noun} is not Python in UTF-8: {why}.") from None
        return replace(self, file=path)


def parse_code(kind: str, entry: Any) -> CodeSpec:
    """An entry of `env` or `tool` is a text, as for its flag, or the object itself."""
    what, example = _EXAMPLES[kind]
    if isinstance(entry, CodeSpec):
        return entry
    if isinstance(entry, str):
        refuse_object_text(kind, entry)
        file, _, name = entry.rpartition(":")
        if not file.endswith(".py") or not name.isidentifier():
            raise ConfigError(f"--{kind} {entry} must name {what} and its file, as in {example}.")
        return CodeSpec(kind=kind, name=name, function=name, file=file)
    if not callable(entry):
        fix = " Give the class, since each episode gets an instance of its own." if kind == ENV else ""
        raise ConfigError(f"--{kind} takes {what}, or a text such as {example}, not {entry!r}.{fix}")
    return CodeSpec(kind=kind, name=name_of(entry), function=name_of(entry), pickled=pickle_code(kind, entry))


def refuse_object_text(kind: str, text: str) -> None:
    if text.startswith(OBJECT):
        raise ConfigError(
            f"--{kind} {text} stands for an object that was given from Python, and the run does not store it. "
            f"To resume the run, repeat that call. Or save it in a file, and give every --{kind} again, as in "
            f"`--{kind} FILE.py:NAME --may-change {kind}`."
        )


def folders_of(specs: Iterable[CodeSpec]) -> set[Path]:
    return {Path(spec.file).parent for spec in specs if spec.file}
