"""Copies an environment from its episode's process to a reward that reads `environments`."""

import contextlib
import io
import pickle
from typing import Any

import cloudpickle

_MOST_ATTRIBUTE_BYTES = 1 << 20


class _SmallFile(io.BytesIO):
    def write(self, data: Any, /) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_ATTRIBUTE_BYTES:
            raise OverflowError
        return super().write(data)


def pickle_state(environment: Any) -> bytes:
    """Its class, and each attribute that can be pickled and is small. A connection or a whole dataset is left out."""
    state: Any = object.__getstate__(environment)  # With `__slots__`, it is a pair of dicts.
    attributes: dict[str, bytes | None] = {}
    for values in state if isinstance(state, tuple) else [state]:
        for name, value in (values or {}).items():
            attributes[name] = None
            with contextlib.suppress(Exception):  # Pickling runs the value's own code.
                cloudpickle.dump(value, file := _SmallFile())
                attributes[name] = file.getvalue()
    return bytes(cloudpickle.dumps((type(environment), attributes)))


def copy_from_state(state: bytes) -> Any:
    """Reading an attribute that was left out raises, and does not give a default of the class."""
    kind, attributes = pickle.loads(state)
    if hidden := {name: property() for name, value in attributes.items() if value is None and hasattr(kind, name)}:
        kind = type(kind.__name__, (kind,), hidden)
    copy = object.__new__(kind)
    for name, value in attributes.items():
        if value is not None:
            object.__setattr__(copy, name, pickle.loads(value))
    return copy
