"""Code that is given as an object: pickles it, and hashes its code and captured values for a resume to compare."""

import dis
import functools
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

import xxhash

from shoal._runs import facts_of_config
from shoal._supervision import Pickler, pickled
from shoal.errors import ConfigError
from shoal.rewards import TRLReward

SEE_EVERY_VARIABLE = frozenset({"locals", "vars", "eval", "exec"})
_CACHED = type(functools.cache(len))


@dataclass(frozen=True)
class PickledCode:
    """Two are equal if their code and captured values are, although the bytes of their pickles may differ."""

    data: bytes = field(repr=False, compare=False)
    digest: str
    python: str  # The version of Python whose bytecode went into `digest`, if any did.
    modules: tuple[str, ...]  # Those that the pickle only names, so that a worker imports them.
    columns: frozenset[str] | None  # The names of the arguments that it can read, or None if it may read any.


def pickle_code(kind: str, code: Any) -> PickledCode:
    functions: dict[str, list[Any]] = {}  # those whose code is in the pickle, each with the globals that it uses
    modules: set[str] = set()

    class Recorder(Pickler):
        def reducer_override(self, value: object) -> Any:
            if isinstance(value, _CACHED) and value.__module__ == "__main__":  # Its own pickle would only name it.
                return _cached, (value.__wrapped__, value.cache_parameters())
            reduced = super().reducer_override(value)
            if isinstance(value, ModuleType):
                modules.add(value.__name__)
            elif isinstance(value, FunctionType | type) and reduced is NotImplemented:
                modules.add(value.__module__)
            elif isinstance(value, FunctionType):
                instructions = list(_instructions(value.__code__))
                modules.update(one.argval for one in instructions if one.opname == "IMPORT_NAME")
                names = {one.argval for one in instructions if one.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
                used = {name: value.__globals__.get(name) for name in names if not name.startswith("__")}
                functions.setdefault(value.__name__, []).append([value, used])
            return reduced

    data = pickled(f"{kind} {name_of(code)}", (code, None), Recorder)
    facts = facts_of_config({kind: code, "functions": functions})
    digest = xxhash.xxh3_128_hexdigest(repr([(key, fact.value) for key, fact in facts.items()]).encode())
    python = max(fact.python for fact in facts.values())
    return PickledCode(data, digest, python, tuple(sorted(modules)), _columns(code) if kind == "reward" else None)


def name_of(code: Any) -> str:
    """The name of its function, or else of its class. `<lambda>` becomes `lambda`."""
    while isinstance(code, functools.partial) and not hasattr(code, "__name__"):
        code = code.func
    return re.sub(r"\W", "", str(getattr(code, "__name__", ""))) or type(code).__name__


def unwrap(reward: Any) -> tuple[CodeType | None, set[str]]:
    """The code that a call of it runs, if that is written in Python, and the keywords that `partial` has bound."""
    bound: set[str] = set()
    while isinstance(reward, functools.partial | TRLReward):
        bound.update(getattr(reward, "keywords", ()))
        reward = reward.func if isinstance(reward, functools.partial) else reward.__wrapped__
    return getattr(reward, "__code__", None) or getattr(type(reward).__call__, "__code__", None), bound


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _columns(reward: Any) -> frozenset[str] | None:
    try:
        parameters = inspect.signature(reward).parameters
    except ValueError as error:
        raise ConfigError(f"Cannot tell which arguments the reward {name_of(reward)} takes: {error}.") from None
    if rest := next((name for name, one in parameters.items() if one.kind is one.VAR_KEYWORD), None):
        # A decorator's own code may have other parameters than the signature that it shows.
        if (code := unwrap(reward)[0]) is None or rest not in code.co_varnames:
            return None
        operands = (one.argval if isinstance(one.argval, tuple) else [one.argval] for one in _instructions(code))
        if not SEE_EVERY_VARIABLE.union([rest]).isdisjoint(name for names in operands for name in names):
            return None
    return frozenset(parameters.keys() - {rest})


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)
