"""The name under which a file's tokens are stored: a hash of all that the user gave."""

import dataclasses
from collections.abc import Sequence

import xxhash

from shoal._data.options import DataOptions

_VERSION_1_OPTIONS = ("format", "prompt_column", "completion_column", "messages_column", "text_column")


def cache_key(inputs: Sequence[str], options: DataOptions) -> str:
    """Options at their defaults are left out, so that a new option does not rename the entries that runs have."""
    return xxhash.xxh3_128_hexdigest(repr((*inputs, sorted(_given(options).items()))).encode())


def version_1_key(inputs: Sequence[str], options: DataOptions, max_length: int) -> str | None:
    """The key that the same command had in version 1, which always had a `max_length`, or None if it had no key."""
    if _given(options).keys() - {*_VERSION_1_OPTIONS, "max_length", "context"}:
        return None
    shown = "".join(f"{name}={getattr(options, name)!r}, " for name in _VERSION_1_OPTIONS)
    parts = ", ".join(map(repr, inputs))
    text = f"(1, {parts}, DataOptions({shown}max_length={options.max_length or max_length}))"
    return xxhash.xxh3_128_hexdigest(text.encode())


def _given(options: DataOptions) -> dict[str, object]:
    values = ((field, getattr(options, field.name)) for field in dataclasses.fields(options))
    return {field.name: value for field, value in values if value != field.default}
