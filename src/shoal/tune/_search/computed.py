"""Values of a config that do not follow from its draws: those of `sample_from`, and those that a scheduler sets."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from shoal.errors import ConfigError
from shoal.tune._search.space import Computed, Space

Changes = list[tuple[tuple[Any, ...], Any]]
"""New values, each after the keys that lead to it through the config's dicts."""


def with_computed(config: dict[str, Any], seed: int, number: int) -> dict[str, Any]:
    """The config with the results of its `sample_from` functions. Each is called once those that it reads have been."""
    done = config
    while waiting := list(_computed_in(done, ())):
        before = len(waiting)
        for path, function in list(waiting):
            with contextlib.suppress(_NotYet):
                result = function(_Reader(done)) if _takes_argument(function) else function()
                inner = Space({(name := "/".join(map(str, path))): without_numpy(result)})
                if inner.grid_size > 1:
                    raise ConfigError(f"The sample_from of {name} returned a grid_search. Return a value or a choice.")
                done = _with_value(done, path, inner.config(inner.draw(seed, number))[name])
                waiting.remove((path, function))
        if len(waiting) == before:
            names = ", ".join("/".join(map(str, path)) for path, _ in waiting)
            raise ConfigError(f"The sample_from functions of {names} read each other's values, so none can be first.")
    return done


def changes_between(old: Any, new: Any, path: tuple[Any, ...] = ()) -> Changes:
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() <= new.keys():
        added = [((*path, key), value) for key, value in new.items() if key not in old]
        return [change for key in old for change in changes_between(old[key], new[key], (*path, key))] + added
    return [] if _is_same(old, new) else [(path, new)]


def with_changes(config: dict[str, Any], changes: Changes) -> dict[str, Any]:
    for path, value in changes:
        config = _with_value(config, path, value)
    return config


def by_name(changes: Changes) -> dict[str, Any]:
    """Under names such as "optimizer/lr". A change of the whole config gives one for each of its keys."""
    named: dict[str, Any] = {}
    for path, value in changes:
        named |= {"/".join(map(str, path)): value} if path else {str(key): one for key, one in value.items()}
    return named


def without_numpy(value: Any) -> Any:
    """NumPy's scalars become Python's, which are stored as they are and not as pickles."""
    if type(value) in (dict, _Reader):
        return {key: without_numpy(item) for key, item in value.items()}
    if type(value) is list:
        return [*map(without_numpy, value)]
    return value.item() if type(value).__module__ == "numpy" and getattr(value, "shape", None) == () else value


def copy_containers(value: Any) -> Any:
    if type(value) is dict:
        return {key: copy_containers(item) for key, item in value.items()}
    return [*map(copy_containers, value)] if type(value) is list else value


class _NotYet(BaseException):
    """A function has read a value that is not computed yet. It is no `Exception`, so the function cannot catch it."""


class _Reader(dict[Any, Any]):
    """A config as `sample_from` sees it. `config["lr"]`, `config.lr` and Ray's older `spec.config.lr` all work."""

    def __getitem__(self, key: Any) -> Any:
        value = self if key == "config" and key not in self else super().__getitem__(key)
        if isinstance(value, dict):
            return _Reader(value)
        if any(_computed_in(value, ())):
            raise _NotYet
        return value

    def __getattr__(self, key: str) -> Any:
        if key not in self and key != "config":
            raise AttributeError(f"The config has no {key!r}.")
        return self[key]

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def _takes_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return False
    return True


def _computed_in(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, Computed):
        yield path, value.function
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _computed_in(item, (*path, key))


def _with_value(tree: Any, path: tuple[Any, ...], value: Any) -> Any:
    if not path:
        return value
    key, rest = path[0], path[1:]
    if isinstance(tree, dict):
        return tree | {key: _with_value(tree.get(key), rest, value)}
    items = [_with_value(item, rest, value) if index == key else item for index, item in enumerate(tree)]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def _is_same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is type(new) is dict:
        return old.keys() == new.keys() and all(_is_same(old[key], new[key]) for key in old)
    if type(old) is type(new) and isinstance(old, list | tuple):
        return len(old) == len(new) and all(map(_is_same, old, new))
    return type(old) is type(new) and isinstance(old, int | float | str) and old == new
