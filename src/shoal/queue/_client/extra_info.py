"""A meta's `extra_info`: the user's own notes on a whole batch."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from shoal.errors import DataError


class HasExtraInfo:
    extra_info: dict[str, Any]

    def get_extra_info(self, key: str, default: Any = None) -> Any:
        """Return one value of `extra_info`, or `default`."""
        return self.extra_info.get(key, default)

    def get_all_extra_info(self) -> dict[str, Any]:
        """Return a copy of `extra_info`."""
        return copy.deepcopy(self.extra_info)

    def has_extra_info(self, key: str) -> bool:
        """Return whether `extra_info` has the key."""
        return key in self.extra_info

    def set_extra_info(self, key: str, value: Any) -> None:
        """Set one value of `extra_info`."""
        self.update_extra_info({key: value})

    def update_extra_info(self, info_dict: Mapping[str, Any]) -> None:
        """Set several values of `extra_info`."""
        self.extra_info |= info_dict

    def remove_extra_info(self, key: str) -> Any:
        """Remove a key from `extra_info`. Return its value, or None if it had none."""
        return self.extra_info.pop(key, None)

    def clear_extra_info(self) -> None:
        """Empty `extra_info`."""
        self.extra_info.clear()


def joined_extra_info(parts: Iterable[Mapping[str, Any] | None]) -> dict[str, Any]:
    joined: dict[str, Any] = {}
    for part in parts:
        for key, value in (part or {}).items():
            if not _is_same(first := joined.setdefault(key, value), value):
                raise DataError(f"The metas' extra_info has conflicting values for {key!r}: {first!r} and {value!r}.")
    return joined


def _is_same(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    return bool(first.equal(second) if hasattr(first, "equal") else first == second)
