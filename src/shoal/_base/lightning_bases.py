"""Lightning is published twice, under two names, and neither accepts the other's classes."""

import contextlib
import functools
import importlib
import sys
from types import ModuleType

from shoal.errors import ConfigError

_NAMES = ("lightning.pytorch", "pytorch_lightning")


def lightning_packages(if_missing: str) -> tuple[ModuleType, ...]:
    """The Lightning packages that this process has imported, or else the first that it can import."""
    if imported := tuple(package for name in _NAMES if (package := sys.modules.get(name))):
        return imported
    for name in _NAMES:
        with contextlib.suppress(ImportError):
            return (importlib.import_module(name),)
    raise ConfigError(if_missing)


def submodule(package: ModuleType, name: str) -> ModuleType:
    return importlib.import_module(f"{package.__name__}.{name}")


def with_lightning_base(ours: type, base: str, of: tuple[ModuleType, ...]) -> type:
    """A subclass of `ours`, and of each package's class at the path `base`, such as "strategies.Strategy"."""
    return _subclass(vars(ours).get("_written_as", ours), base, of)


@functools.cache
def _subclass(ours: type, base: str, of: tuple[ModuleType, ...]) -> type:
    module, _, name = base.rpartition(".")
    bases = (getattr(submodule(package, module), name) for package in of)
    return type(ours.__name__, (ours, *bases), {"__module__": ours.__module__, "_written_as": ours})
