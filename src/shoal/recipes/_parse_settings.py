"""Reads and checks settings. They are the fields of a dataclass, filled from its defaults, a TOML file, then flags."""

import copyreg
import dataclasses
import difflib
import functools
import json
import math
import numbers
import os
import re
import tomllib
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import tomli_w

from shoal._base import check_format, expand
from shoal.errors import ConfigError
from shoal.rollouts import CodeSpec

_FORMAT = 1
_MAX_FILE_BYTES = 1 << 20
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_LIMITS = {"ge": "{} or more", "gt": "above {}", "le": "at most {}", "lt": "below {}", "pattern": "a match of {!r}"}
_LIMITS |= {"multiple_of": "a multiple of {}", "min_length": "{} or more long", "max_length": "at most {} long"}

# A config class from a script or a notebook travels to workers with its annotations, and msgspec cannot pickle these.
copyreg.pickle(msgspec.Meta, lambda meta: (functools.partial(msgspec.Meta, **dict(meta.__rich_repr__())), ()))


def about(description: str, placeholder: str | None = None, **limits: Any) -> msgspec.Meta:
    """A setting's help, the word that stands for its value in `--help`, and limits such as `ge=1`."""
    return msgspec.Meta(description=description, title=placeholder, **limits)


@dataclasses.dataclass(frozen=True)
class Setting:
    """A field of a config. If it `repeats`, it holds several values of `type`, and its flag may be given again."""

    name: str
    type: Any
    default: Any
    meta: msgspec.Meta
    choices: tuple[Any, ...]
    repeats: bool

    @property
    def flag(self) -> str:
        return flag(self.name)

    def check(self, value: Any, where: str) -> Any:
        """Returns the value in the form that the config holds. `where` names the setting in an error."""
        if self.repeats:
            given = value if isinstance(value, list | tuple) else [value]
            values = tuple(self._check_one(one, where) for one in given)
            if self.name == "data" and not values:
                raise ConfigError(f"{where} is empty. Give at least one source.")
            return values[0] if self.name == "data" and len(values) == 1 else values
        if self.name == "workers" and isinstance(value, list | tuple):
            value = ":".join(map(str, value))
        return self._check_one(value, where)

    def _check_one(self, value: Any, where: str) -> Any:
        if isinstance(value, CodeSpec) and value.kind == self.name:  # an object, which only Python can give
            return value
        if isinstance(value, numbers.Real) and not isinstance(value, bool):  # which may be one of NumPy's
            value = int(value) if isinstance(value, numbers.Integral) else float(value)
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if type(value) is float and self.name == "eval_data":  # a share
            value = repr(value)
        if type(value) is int and self.type in (float, str):
            value = self.type(str(value))  # float() of an int may overflow
        if type(value) is not self.type or (isinstance(value, float) and not math.isfinite(value)):
            raise ConfigError(f"{where} must be {_TYPE_NAMES[self.type]}, not {value!r}.")
        if self.choices and value not in self.choices:
            raise ConfigError(f"{where} must be one of {', '.join(map(str, self.choices))}, not {value!r}.")
        if value == "" and self.default != "":
            raise ConfigError(f"{where} is empty. Give it a value, or leave it out.")
        try:
            return msgspec.convert(value, Annotated[self.type, self.meta])
        except msgspec.ValidationError:
            limits = [
                text.format(limit) for key, text in _LIMITS.items() if (limit := getattr(self.meta, key)) is not None
            ]
            raise ConfigError(f"{where} must be {' and '.join(limits)}, not {value!r}.") from None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def settings_of(config: type) -> dict[str, Setting]:
    hints, settings = typing.get_type_hints(config, include_extras=True), {}
    for field in dataclasses.fields(config):
        kind, meta, repeats = hints[field.name], msgspec.Meta(), False
        while (origin := typing.get_origin(kind)) in (Annotated, typing.Union, types.UnionType, Sequence, tuple, list):
            kind, *rest = (one for one in typing.get_args(kind) if one is not types.NoneType)
            meta = next((one for one in rest if isinstance(one, msgspec.Meta)), meta)
            repeats |= origin in (Sequence, tuple, list)
        choices = typing.get_args(kind) if origin is Literal else ()
        if (kind := type(choices[0]) if choices else kind) not in _TYPE_NAMES:
            raise ConfigError(f"{config.__name__}.{field.name} must be a bool, int, float or str, or a tuple of them.")
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        settings[field.name] = Setting(field.name, kind, default, meta, choices, repeats)
    return settings


def nearest(word: str, valid: Iterable[str], aliases: Mapping[str, str]) -> str:
    """The valid name that is most like `word`. `aliases` maps other tools' names to ours."""
    names = {name: name for name in valid}
    names |= {theirs: ours for theirs, ours in aliases.items() if ours in names}
    return names[difflib.get_close_matches(word, names, n=1, cutoff=0)[0]]


def check_table(
    source: str,
    table: dict[str, Any],
    config: type,
    aliases: Mapping[str, str],
    read_table: Callable[[Setting, dict[str, Any], str], Any] | None = None,
) -> dict[str, Any]:
    """The checked settings of a TOML table.

    A setting that still has the value that `derived` gives it is left out, so that the run works it out again.
    `read_table` makes a value of a setting that is itself a table. Without it, such a setting is refused.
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
            guess = nearest(name, settings, aliases)
            raise ConfigError(f"{source}: there is no setting {key!r}. The nearest is {guess!r}.")
        if name in values:
            raise ConfigError(f"{source} sets {name} twice. Keep one.")
        check = read_table if read_table and isinstance(value, dict) else Setting.check
        values[name] = check(settings[name], value, f"{source}: {key}")
    return {name: value for name, value in values.items() if derived.get(name) != value}


def to_toml(values: Mapping[str, Any], derived: Mapping[str, Any]) -> bytes:
    """`derived` has the settings that were worked out from the others."""
    # The table is inline, so that a line added at the end of the file is still at the top level.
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


def parse_toml(path: Path, what: str) -> dict[str, Any]:
    try:
        with expand(path).open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) <= _MAX_FILE_BYTES:
            return tomllib.loads(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise ConfigError(f"Cannot read {what} {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{what} {path} is not valid text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f'{what} {path} is not valid TOML: {error}. Write lines such as: model = "name"') from None
    raise ConfigError(f"{what} {path} is over the limit of 1 MiB. Is it the data file?")
