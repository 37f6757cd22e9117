"""Checks of a setting's value. Each raises a `ConfigError` that names the setting, and accepts NumPy's numbers."""

import math
import numbers

from shoal.errors import ConfigError


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ConfigError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def check_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) <= math.inf:
        raise ConfigError(f"{name} must be a number above 0, not {value!r}.")


def check_range(name: str, value: object, below: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < below:
        limit = "or more" if below == math.inf else f"to under {below:g}"
        raise ConfigError(f"{name} must be a number, 0 {limit}, not {value!r}.")


def check_choice(name: str, value: object, *choices: str) -> None:
    if value not in choices:
        raise ConfigError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_kind(name: str, value: object, kind: type) -> None:
    """Checks the type of an optional setting, so None is accepted."""
    if value is not None and not isinstance(value, kind):
        raise ConfigError(f"{name} must be a {kind.__name__}, not {value!r}.")
