"""Sends a user's function to another process, and prepares that process to call it."""

import contextlib
import inspect
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle

from shoal.errors import ConfigError
from shoal.wire import MAX_MESSAGE_BYTES

# These are slow to import and safe to fork after, so the fork server imports whichever the driver has loaded.
_WARM_PACKAGES = ("transformers.", "peft.", "torchvision.", "shoal.engine._fsdp.")
_MEGATRON = ("shoal.engine._megatron.",)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle drops the name of a function's file, without which a traceback cannot show its lines."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def takes_config(name: str, function: Callable[..., object]) -> bool:
    """Whether the function takes the config, as against nothing. `name` is what the user gave it as."""
    if not callable(function) or inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise ConfigError(f"{name} must be an ordinary function, not {function!r}.")
    signature = inspect.signature(function)
    for count in (1, 0):
        with contextlib.suppress(TypeError):
            signature.bind(*[None] * count)
            return bool(count)
    raise ConfigError(f"{name} must take the config or nothing, but it takes {signature}.")


def pickled(what: str, value: object, pickler: Callable[[io.BytesIO], Any] = Pickler) -> bytes:
    """`what` names a function with its config, for errors."""
    try:
        pickler(buffer := io.BytesIO()).dump(value)
    except Exception as error:  # pickling runs the objects' own code, which may raise anything
        raise ConfigError(
            f"The {what} or its config cannot be sent to workers: {error}. "
            "Create locks, open files and connections inside the function."
        ) from error
    if buffer.tell() > MAX_MESSAGE_BYTES - (1 << 16):
        raise ConfigError(
            f"The {what} and its config take {buffer.tell():,} bytes, over the limit of "
            f"{MAX_MESSAGE_BYTES:,}. Load data and models inside the function."
        )
    return buffer.getvalue()


def unpickled(data: bytes) -> tuple[Callable[..., object], Any]:
    """A function, and what was pickled with it."""
    function, rest = pickle.loads(data)
    if getattr(function, "__module__", None) == "__main__":  # where pickle, and so a Pool, looks for its helpers
        vars(sys.modules["__main__"]).update(getattr(function, "__globals__", {}))
    return function, rest


def warm_modules() -> list[str]:
    """The slow modules that this process has loaded, and that a fork server may load too."""
    # Megatron imports TransformerEngine if it can, which starts CUDA.
    packages = _WARM_PACKAGES if "transformer_engine" in sys.modules else (*_WARM_PACKAGES, *_MEGATRON)
    return [name for name in list(sys.modules) if name == "torch" or f"{name}.".startswith(packages)]


def reseed() -> None:
    """Seed NumPy and torch anew, since forks of one server would otherwise all draw the same numbers."""
    if (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.seed()
    if (torch := sys.modules.get("torch")) is not None:
        torch.default_generator.seed()
