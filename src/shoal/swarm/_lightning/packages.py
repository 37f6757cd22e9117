"""The Lightning packages that `HivemindStrategy` serves, and an error that each of them takes for its own."""

import functools
from types import ModuleType

from shoal._base import install_line, lightning_packages, submodule
from shoal.errors import ConfigError

INSTALL = install_line("swarm")


def packages() -> tuple[ModuleType, ...]:
    return lightning_packages(f"HivemindStrategy needs Lightning. {INSTALL}")


def misconfigured(text: str) -> ConfigError:
    """A `MisconfigurationException` to either package, and a `ConfigError`."""
    return _error_class(packages())(text)


@functools.cache
def _error_class(of: tuple[ModuleType, ...]) -> type[ConfigError]:
    bases = (submodule(package, "utilities.exceptions").MisconfigurationException for package in of)
    members = {"__module__": ConfigError.__module__, "__reduce__": lambda self: (misconfigured, self.args)}
    return type("MisconfigurationException", (*bases, ConfigError), members)
