"""A recipe's settings are one flat dataclass, filled from defaults, then a TOML file, then flags."""

import codecs
import dataclasses
import difflib
import json
import math
import re
import tomllib
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import tomli_w

from shoal._base import check_format, expand
from shoal.errors import ConfigError

_FORMAT = 1
_MAX_FILE_BYTES = 1 << 20
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}

_Config = TypeVar("_Config")


@dataclasses.dataclass(frozen=True)
class About:
    """What is known of a setting besides its type and default. It goes in `Annotated[type, About(...)]`."""

    help: str
    metavar: str = "N"
    choices: tuple[str, ...] = ()
    least: float | None = None
    above: float | None = None
    below: float | None = None


@dataclasses.dataclass(frozen=True)
class Setting:
    name: str
    type: Any
    default: Any
    about: About
    repeats: bool = False
    """Whether it is a tuple of `type`, from a flag that is given several times."""

    @property
    def flag(self) -> str:
        return flag(self.name)

    def check(self, value: Any, where: str) -> Any:
        if self.repeats:
            values = value if isinstance(value, list | tuple) else [value]
            return tuple(dataclasses.replace(self, repeats=False).check(one, where) for one in values)
        about = self.about
        if self.name == "workers" and isinstance(value, list):
            value = ":".join(map(str, value))
        if type(value) is int and self.type in (float, str):
            value = self.type(str(value))  # float() of an int may overflow
        problem = None
        if type(value) is not self.type or (isinstance(value, float) and not math.isfinite(value)):
            problem = _TYPE_NAMES[self.type]
        elif about.choices and value not in about.choices:
            problem = f"one of {', '.join(about.choices)}"
        elif about.least is not None and value < about.least:
            problem = f"{about.least:g} or more"
        elif about.above is not None and value <= about.above:
            problem = f"above {about.above:g}"
        elif about.below is not None and value >= about.below:
            problem = f"below {about.below:g}"
        elif value == "":
            problem = "given, or left out"
        if problem:
            raise ConfigError(f"{where} must be {problem}, not {value!r}.")
        return value


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def settings_of(config: type) -> dict[str, Setting]:
    settings = {}
    for field in dataclasses.fields(config):
        kind, about = typing.get_args(field.type)
        repeats = typing.get_origin(kind) is tuple
        kind = typing.get_args(kind)[0] if repeats or isinstance(kind, types.UnionType) else kind
        settings[field.name] = Setting(field.name, kind, field.default, about, repeats)
    return settings


def nearest(word: str, valid: Iterable[str]) -> str:
    return difflib.get_close_matches(word, list(valid), n=1, cutoff=0)[0]


def read_toml(path: Path, config: type, aliases: Mapping[str, str]) -> dict[str, Any]:
    """The checked settings in a file. `aliases` are other tools' names for them, to suggest the right one."""
    return check_table(str(path), parse_toml(path, "--config"), config, aliases)


def check_table(
    source: str,
    table: dict[str, Any],
    config: type,
    aliases: Mapping[str, str],
    read_table: Callable[[Setting, dict[str, Any], str], Any] | None = None,
) -> dict[str, Any]:
    """A setting that still has its value in `derived` is left out, so that it follows what it was derived from.

    `read_table` makes a value of a setting that is a table. Without it, that is refused.
    """
    settings, values = settings_of(config), {}
    if isinstance(version := table.pop("format_version", _FORMAT), int):
        check_format(source, version, _FORMAT, ConfigError)
    if not isinstance(derived := table.pop("derived", {}), dict):
        raise ConfigError(f"{source}: derived must be a table, as a run writes it. Remove that line.")
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if isinstance(value, dict) and read_table is None:
            raise ConfigError(f"{source}: [{key}] is a table. Put every setting at the top level, named as its flag.")
        if name not in settings:
            guess = nearest(name, [*settings, *(theirs for theirs, ours in aliases.items() if ours in settings)])
            raise ConfigError(f"{source}: there is no setting {key!r}. The nearest is {aliases.get(guess, guess)!r}.")
        if name in values:
            raise ConfigError(f"{source} sets {name} twice. Keep one.")
        check = read_table if read_table and isinstance(value, dict) else Setting.check
        values[name] = check(settings[name], value, f"{source}: {key}")
    return {name: value for name, value in values.items() if derived.get(name) != value}


def build(config: type[_Config], from_file: Mapping[str, Any], from_flags: Mapping[str, Any]) -> _Config:
    settings = settings_of(config)
    values = {**from_file, **{name: settings[name].check(value, flag(name)) for name, value in from_flags.items()}}
    if missing := [s.flag for s in settings.values() if s.default is dataclasses.MISSING and s.name not in values]:
        raise ConfigError(f"{' and '.join(missing)} must be given, as a flag or in the --config file.")
    return config(**values)


def to_toml(values: Mapping[str, Any], derived: Mapping[str, Any]) -> bytes:
    """`derived` has those of the settings that were worked out from the others."""
    # Inline, so that a line added at the end of the file is still at the top level.
    table = ", ".join(f"{name} = {json.dumps(value)}" for name, value in derived.items())
    note = "# Defaults that --config works out anew, unless you change them above or remove them here."
    return f"{tomli_w.dumps({'format_version': _FORMAT, **values})}\n{note}\nderived = {{ {table} }}\n".encode()


def parse_workers(text: str, where: str) -> tuple[int, int]:
    """The minimum and maximum of `N` or `MIN:MAX`."""
    match = re.fullmatch(r"\s*(\d{1,6})\s*(?::\s*(\d{1,6})\s*)?", text)
    minimum, maximum = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 1 <= minimum <= maximum:
        raise ConfigError(f"{where} must be N or MIN:MAX, with 1 <= MIN <= MAX, not {text!r}.")
    return minimum, maximum


def decode_text(data: bytes) -> str:
    """A small file, as any editor may have saved it."""
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return re.sub("\r\n?", "\n", data.decode("utf-16" if utf16 else "utf-8-sig"))


def parse_toml(path: Path, what: str) -> dict[str, Any]:
    try:
        with expand(path).open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {what} {path}: {error.strerror}.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise ConfigError(f"{what} {path} is over the limit of 1 MiB. Is it the data file?")
    try:
        return tomllib.loads(decode_text(data))
    except UnicodeDecodeError:
        raise ConfigError(f"{what} {path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f'{what} {path} is not valid TOML: {error}. Write lines such as: model = "name"') from None
