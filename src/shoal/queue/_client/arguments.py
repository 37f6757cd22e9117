"""Checks on what callers pass, so that the controller never gets a request that it would have to drop."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from shoal.errors import ConfigError, DataError
from shoal.queue._protocol import Field, Tags

_MAX_NAME = 1024


def checked_name(what: str, value: object) -> str:
    if not isinstance(value, str) or len(value) > _MAX_NAME or value.encode(errors="replace").decode() != value:
        raise ConfigError(f"{what} must be a string of up to {_MAX_NAME} characters, not {value!r:.80}.")
    return value.encode().decode()  # a plain string, even from an enum


def checked_count(what: str, value: Any, most: int = 1 << 62) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 1 <= float(value) <= most or value % 1:
        raise ConfigError(f"{what} must be a whole number from 1 to {most:,}, not {value!r}.")
    return int(value)  # type: ignore[call-overload, no-any-return]


def checked_seconds(what: str, value: object, least: float = 0) -> float | None:
    if value is None or value == math.inf:
        return None
    if not isinstance(value, numbers.Real) or not float(value) >= least:
        raise ConfigError(f"{what} must be {least:g} seconds or more, or None, not {value!r}.")
    return float(value)


def path_of(key: Any) -> Field:
    parts = tuple(key) if isinstance(key, tuple | list) and key else (key,)
    return tuple(checked_name("A field's name", part) for part in parts)


def key_of(path: Field) -> str | Field:
    return path[0] if len(path) == 1 else path


def listed_keys(keys: Any) -> list[Any]:
    """One string stands for a list of it."""
    return list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]


def checked_tags(tags: Any) -> Tags:
    if not isinstance(tags, Mapping):
        raise DataError(f"tags takes a dict for all the rows, or a dict for each row, not {tags!r:.80}.")
    return {checked_name("A tag's name", name): _tag(name, value) for name, value in tags.items()}


def _tag(name: str, value: Any) -> Any:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if value is None or type(value) in (bool, float) or (type(value) is int and abs(value) < 2**63):
        return value
    if type(value) is str:
        return checked_name(f"The tag {name!r}", value)
    raise DataError(f"The tag {name!r} must be a string, a number or None, not {value!r:.80}. Put that in a field.")
