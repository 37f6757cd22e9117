"""Decodes the JSON that Shoal has stored, and refuses a newer format or values that are nested too deep."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from shoal.errors import RunDirectoryError, ShoalError

MAX_DEPTH = 64
"""How deep a user's value may be nested. A deeper one could raise `RecursionError` at some later point."""
_MAX_STORED_DEPTH = 3 * MAX_DEPTH  # A stored file adds levels of its own.

_Stored = TypeVar("_Stored")


def is_too_deep(value: Any, limit: int = MAX_DEPTH) -> bool:
    level = [value]
    for _ in range(limit + 1):
        if not (containers := [one for one in level if isinstance(one, dict | list | tuple)]):
            return False
        level = [item for one in containers for item in (one.values() if isinstance(one, dict) else one)]
    return True


def check_format(where: Path | str, found: int, known: int, error: type[ShoalError] = RunDirectoryError) -> None:
    if found > known:
        raise error(f"{where} has format {found}, and this Shoal reads up to {known}. Upgrade Shoal.")


def decode_json(data: bytes | msgspec.Raw, kind: type[_Stored]) -> _Stored:
    """Decodes JSON as the given type. Any fault in the data raises `ValueError`."""
    try:
        text = bytes(data)
        brackets = text.count(b"[") + text.count(b"{")
        if brackets <= _MAX_STORED_DEPTH or not is_too_deep(msgspec.json.decode(text), _MAX_STORED_DEPTH):
            return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None
    except RecursionError:
        pass
    raise ValueError(f"it is nested over {_MAX_STORED_DEPTH} deep")


class _Versioned(msgspec.Struct):
    format: int


def decode_versioned(
    where: Path | str, data: bytes, kind: type[_Stored], known: int, error: type[ShoalError] = RunDirectoryError
) -> _Stored:
    """As `decode_json`, but a `format` above `known` raises `error`, so that a newer file is not taken for damage."""
    check_format(where, decode_json(data, _Versioned).format, known, error)
    return decode_json(data, kind)
