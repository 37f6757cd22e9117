"""A search space as JSON. What JSON cannot hold is pickled, and unpickled only to run the sweep again."""

import base64
import importlib
import io
import math
import pickle
import re
from typing import Any

from shoal._supervision import pickled
from shoal.tune._search.space import Distribution, Options, Range, Space

_SHOWN = 200


class _Unpickler(pickle.Unpickler):
    """Finds a name of Shoal's among its packages' exports. The module that a pickle names may have moved since."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("shoal."):
            for package in (module.split(".")[1], "train", "engine"):
                if found := getattr(importlib.import_module(f"shoal.{package}"), name, None):
                    return found
        return super().find_class(module, name)


def encode(value: Any) -> Any:
    kind = type(value)
    if kind is not dict and isinstance(value, dict) and Space(value).dimensions:
        kind = dict  # as it is in each trial's config
    if value is None or kind is bool or (kind is float and math.isfinite(value)):
        return value
    if (kind is int and abs(value) < 1 << 63) or (kind is str and not re.search("[\ud800-\udfff]", value)):
        return value
    if kind is list:
        return [encode(item) for item in value]
    if kind is tuple:
        return {"tuple": encode(list(value))}
    if kind is dict and all(type(key) is str for key in value):
        return {"dict": {key: encode(item) for key, item in value.items()}}
    if kind is dict:
        return {"pairs": encode([list(pair) for pair in value.items()])}
    if kind is Options:
        return {value.kind: encode(list(value.values))}
    if kind is Range:
        return {value.kind: [value.lower, value.upper]}
    if kind is Distribution:
        return {"distribution": [value.kind, *value.arguments]}
    return {"pickle": [shown(value), base64.b64encode(pickled("trial", value)).decode()]}


def decode(data: Any, *, unpickle: bool) -> Any:
    """Without `unpickle`, an object is the text that describes it."""
    if isinstance(data, list):
        return [decode(item, unpickle=unpickle) for item in data]
    if not isinstance(data, dict):
        return data
    ((tag, body),) = data.items()
    match tag:
        case "dict":
            return {key: decode(item, unpickle=unpickle) for key, item in body.items()}
        case "pairs":
            return dict(decode(body, unpickle=unpickle))
        case "tuple":
            return tuple(decode(body, unpickle=unpickle))
        case "grid_search" | "choice":
            return Options(tag, tuple(decode(body, unpickle=unpickle)))
        case "uniform" | "loguniform" | "randint":
            return Range(tag, *body)
        case "distribution":
            return Distribution(body[0], tuple(body[1:]))
        case "pickle":
            return _Unpickler(io.BytesIO(base64.b64decode(body[1]))).load() if unpickle else body[0]
    raise ValueError(f"{tag!r} is no kind of value")


def shown(value: Any) -> str:
    """A short text for the value, which is the same in every process."""
    text = re.sub(" at 0x[0-9a-f]+", "", repr(sorted(value, key=repr) if isinstance(value, set | frozenset) else value))
    return (text if len(text) <= _SHOWN else f"{text[:_SHOWN]}...").encode(errors="backslashreplace").decode()


def plain(value: Any) -> Any:
    """The value if a table's cell can hold it, and otherwise a text for it."""
    return value if isinstance(value, bool | int | float | str | None) else shown(value)
