"""The rule for resuming: a run or a sweep goes on only if its "facts" are those that it was started with.

A fact is anything that decides the result, such as a setting or a hash of the data. The recipes, the trainers and the
tuner each work out their own facts. This module stores and compares them.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import msgspec

from shoal._base import decode_versioned, write_json
from shoal.errors import ConfigError, RunDirectoryError

_FORMAT = 1
_SHOWN_DIFFERENCES = 20
LIBRARY_KINDS = {"trainer": "the run of a trainer", "sweep": "a sweep"}


class Fact(msgspec.Struct, omit_defaults=True):
    value: Any
    """What is compared."""
    shown: str
    """How an error shows it."""
    python: str = ""
    """The Python whose bytecode went into the value, if any did. Another version's bytecode cannot be compared."""


Facts = dict[str, Fact]
_NOT_GIVEN = Fact(..., "not given")


class Identity(msgspec.Struct, kw_only=True):
    """`identity.json`."""

    format: int = _FORMAT
    facts: Facts = {}

    @property
    def kind(self) -> str:
        """A recipe's name, "trainer" or "sweep". It is stored as the fact "recipe", which the first runs lack."""
        return str(self.facts["recipe"].value) if "recipe" in self.facts else "sft"


_Stored = TypeVar("_Stored", bound=Identity)


def kind_fact(kind: str) -> Facts:
    return {"recipe": Fact(kind, kind)}


def read_identity(path: Path, location: str, schema: type[_Stored]) -> _Stored:
    """Reads `identity.json`. `location` is the directory's path or URL, for the error."""
    try:
        stored = decode_versioned(path, path.read_bytes(), schema, _FORMAT)
        if not stored.facts:
            raise ValueError("it is not Shoal's")
    except (OSError, ValueError):
        raise RunDirectoryError(
            f"{location} has no readable {path.name}, so Shoal cannot tell what run its files belong to. "
            "Restore that file, or choose a new folder."
        ) from None
    return stored


def write_identity(path: Path, identity: Identity) -> None:
    try:
        write_json(path, identity)
    except OSError as error:
        raise RunDirectoryError(f"Cannot write in {path.parent}: {error.strerror}.") from error


def check_same_kind(location: str, stored: Identity, kind: str, advice: str) -> None:
    if stored.kind != kind:
        what = LIBRARY_KINDS.get(stored.kind, f"a run of `shoal {stored.kind}`")
        raise ConfigError(f"{location} holds {what}. {advice}")


def differences(stored: Mapping[str, Fact], now: Mapping[str, Fact], label: Callable[[str], str]) -> dict[str, str]:
    """A sentence for each fact that differs, or that only one side has, by the fact's name."""
    found = {}
    for name in {**stored, **now}:
        before, after = stored.get(name, _NOT_GIVEN), now.get(name, _NOT_GIVEN)
        is_comparable = before.python == after.python or not (before.python and after.python)
        if is_comparable and before.value != after.value:
            change = "has changed" if before.shown == after.shown else f"was {before.shown}, and is now {after.shown}"
            found[name] = f"{label(name)} {change}"
    return found


def is_within(name: str, keys: Collection[str]) -> bool:
    """Whether a fact is one of these keys, or is nested in one."""
    return any(name == key or name.startswith(f"{key}/") for key in keys)


def checked_keys(may_change: Iterable[str]) -> tuple[str, ...]:
    keys = tuple(may_change) if isinstance(may_change, Iterable) and not isinstance(may_change, str) else (may_change,)
    if not all(isinstance(key, str) for key in keys):
        raise ConfigError(f'may_change must be a list of keys, such as ["epochs", "optimizer/lr"], not {may_change!r}.')
    return tuple(map(str, keys))


def refuse_changes(location: str, what: str, changes: Collection[str], advice: Iterable[str]) -> NoReturn:
    """Raises the error that lists what has changed. `what` is "run" or "sweep", and `advice` has the user's options."""
    lines = [f"  {change}" for change in changes][:_SHOWN_DIFFERENCES]
    if len(changes) > len(lines):
        lines.append(f"  and {len(changes) - len(lines):,} more")
    heading = f"{location} holds another {what}:"
    raise ConfigError("\n".join([heading, *lines, "To resume it, restore these.", *advice]))
