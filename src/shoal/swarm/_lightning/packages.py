"""Lightning is published twice, under two names, and neither accepts the other's classes."""

import contextlib
import functools
import importlib
import sys
from types import ModuleType

from shoal._base import install_line
from shoal.errors import ConfigError

INSTALL = install_line("swarm")
_NAMES = ("lightning.pytorch", "pytorch_lightning")


def packages() -> tuple[ModuleType, ...]:
    """The Lightning packages that this process has imported, or else the first that it can import."""
    if imported := tuple(package for name in _NAMES if (package := sys.modules.get(name))):
        return imported
    for name in _NAMES:
        with contextlib.suppress(ImportError):
            return (importlib.import_module(name),)
    raise ConfigError(f"HivemindStrategy needs Lightning. {INSTALL}")


def submodule(package: ModuleType, name: str) -> ModuleType:
    return importlib.import_module(f"{package.__name__}.{name}")


@functools.cache
def strategy_class(ours: type, of: tuple[ModuleType, ...]) -> type:
    bases = (submodule(package, "strategies").Strategy for package in of)
    return type(ours.__name__, (ours, *bases), {"__module__": ours.__module__, "_written_as": ours})


def misconfigured(text: str) -> ConfigError:
    """A `MisconfigurationException` to either package, and a `ConfigError`."""
    return _error_class(packages())(text)


@functools.cache
def _error_class(of: tuple[ModuleType, ...]) -> type[ConfigError]:
    bases = (submodule(package, "utilities.exceptions").MisconfigurationException for package in of)
    members = {"__module__": ConfigError.__module__, "__reduce__": lambda self: (misconfigured, self.args)}
    return type("MisconfigurationException", (*bases, ConfigError), members)
