"""Refuses a peer's argument or class that Shoal lacks, by name, and says what works instead."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from shoal.errors import ConfigError

_Callable = TypeVar("_Callable", bound=Callable[..., Any])


def refuses(**advice: str | tuple[object, str]) -> Callable[[_Callable], _Callable]:
    """Decorates a function or a class, with advice for each keyword that the peer's has and this one lacks.

    A pair begins with the one value that is accepted, because it asks for what Shoal does anyway. So is None.
    """

    def decorate(target: Any) -> Any:
        is_class = bool(inspect.isclass(target))
        function = target.__init__ if is_class else target

        @functools.wraps(function)
        def checked(*arguments: Any, **keywords: Any) -> Any:
            for name in sorted(advice.keys() & keywords.keys()):
                same, text = (None, entry) if isinstance(entry := advice[name], str) else entry
                if (value := keywords.pop(name)) is not None and not (type(value) is type(same) and value == same):
                    raise ConfigError(f"Shoal's {target.__name__} does not support {name}={value!r:.80}. {text}")
            return function(*arguments, **keywords)

        if not is_class:
            return checked
        target.__init__ = checked
        return target

    return decorate


def refusing_names(
    module: str, advice: Mapping[str, str], load: Callable[[str], Any] | None = None
) -> Callable[[str], Any]:
    """Returns a module's `__getattr__`. A key of `advice` lists names, with spaces between. `load` gets all others.

    It raises a `ConfigError` for those names, since `from module import name` would hide an `AttributeError`'s text.
    """
    by_name = {name: text for names, text in advice.items() for name in names.split()}

    def get(name: str) -> Any:
        if name in by_name:
            raise ConfigError(f"{module} does not support {name}. {by_name[name]}")
        if load is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return load(name)

    return get


def stand_in_for(module: str, submodules: str) -> None:
    """Has a module answer imports from these submodules of the peer's, so that only the first name needs changing."""
    sys.modules.update({f"{module}.{name}": sys.modules[module] for name in submodules.split()})
