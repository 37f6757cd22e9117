"""A package's exports that load at their first use, so that importing the package does not import torch."""

import ast
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any


def lazy_exports(package: str) -> Callable[[str], Any]:
    """Returns the package's `__getattr__`, which finds the names that its `__init__` imports under `TYPE_CHECKING`."""

    @functools.cache
    def homes() -> dict[str, str]:
        nodes = ast.walk(ast.parse(inspect.getsource(sys.modules[package])))
        imports = (node for node in nodes if isinstance(node, ast.ImportFrom))
        return {alias.name: node.module or "" for node in imports for alias in node.names}

    def load(name: str) -> Any:
        if name.startswith("__") or name not in homes():
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(homes()[name]), name)

    return load
