"""Checks of a setting's value, whose errors name the setting."""

import math
import numbers

from shoal.errors import ConfigError


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ConfigError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def check_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) <= math.inf:
        raise ConfigError(f"{name} must be a number above 0, not {value!r}.")
