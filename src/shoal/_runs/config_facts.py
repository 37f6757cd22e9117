"""Turns a user's config into facts that are the same in every process, and that give away no secret.

Dicts and the public attributes of objects become keys such as "optimizer/lr". Every value is stored as a hash of its
content. A pickle would not do, since its bytes depend on the hash seed and on where tensors lie in memory.
"""

import bisect
import contextlib
import copyreg
import dataclasses
import dis
import enum
import functools
import json
import logging
import os
import re
import sys
import sysconfig
import threading
import types
from collections.abc import Iterable, Iterator, Mapping, MutableSequence, Set, ValuesView
from pathlib import Path, PurePath
from typing import Any

import xxhash

from shoal._runs.same_run import Fact, Facts

_SCALARS = (type(None), bool, int, float, complex, str)
_CONSTANTS = (list, tuple, dict, set, frozenset, re.Pattern)  # if their names are in capitals
_MAX_KEYS, _MAX_ITEMS, _MAX_KEY_DEPTH = 256, 16, 6  # beyond these, a dict, a list or a nested value is one fact
_MAX_DEPTH = 100
_MAX_SHOWN = 120
_QUIET_S = 5.0
_SLOW = (
    "Waiting to read all the data in the config, by which a resume knows that it is the same. To save that time, "
    "load the data inside the function."
)
_CODE = "\0"  # starts the hash of whatever has bytecode in it
_QUEUE = "shoal-queue://"
_ABOVE_TRIAL = re.compile(r"^/.*(?=/trials/[0-9a-f]{8}_\d{5})")  # A sweep may move, and a trial's id is unique.

_Split = tuple[list[Any], dict[str, Any]]
"""What a value is made of: its content that has no name, and its parts by name."""

_INCIDENTAL = re.compile(r"_\w*(hash|cache)|(transformers|peft)_version")
"""Attributes that depend on the process, or on the version of a library."""
_PRIVATE_NAME = re.compile(r"token(?!s|iz)|key|secret|pass|pwd?\b|auth|credential|cookie", re.IGNORECASE)
_CREDENTIAL_NAME = re.compile(r"(passw(or)?d|authorization|(api|access|secret|private)[-_]?key(_id)?)$", re.IGNORECASE)
_TOKEN_NAME = re.compile(r"(token|secret)$", re.IGNORECASE)
_RANDOM_WORD = re.compile(r"[a-zA-Z0-9]{20}|(?=[a-zA-Z]{0,11}\d)(?=\d{0,11}[a-zA-Z])[a-zA-Z0-9]{12}")
_SPECIAL_TOKEN = re.compile(r"\s*[<\[].*[>\]]\s*")  # a tokenizer's
_HAS_LOGIN = re.compile(r"[@=?]|\bbearer\b", re.IGNORECASE)  # as in URLs, connection strings, flags and headers


def facts_of_config(config: Any, *, whole: tuple[type, ...] = ()) -> Facts:
    """The facts by key. What is not under any key, such as the config's class, has the empty key.

    Args:
        whole: Values of these types are not split into keys, and are shown by their `repr`.
    """
    facts: Facts = {}
    (notice := threading.Timer(_QUIET_S, logging.getLogger("shoal").warning, [_SLOW])).start()
    try:
        for key, fact in _Reader(whole).facts(config, (), {}, in_object=False):
            while key in facts:  # as in {"a/b": 1, "a": {"b": 2}}
                key += "'"
            facts[key] = fact
    finally:
        notice.cancel()
        notice.join()
    return facts


def is_installed(path: str) -> bool:
    """Whether a file or folder is part of Python, of a library or of Shoal, as against the user's own code."""
    where = Path(path).resolve()
    homes = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])
    return not {"site-packages", "dist-packages"}.isdisjoint(where.parts) or any(map(where.is_relative_to, homes))


class _Reader:
    def __init__(self, whole: tuple[type, ...]) -> None:
        self._whole = whole
        self._hashes: dict[int, tuple[Any, str]] = {}  # with the value, so that its id is not given to another

    def facts(
        self, value: Any, path: tuple[str, ...], opened: dict[int, Any], *, in_object: bool
    ) -> Iterator[tuple[str, Fact]]:
        """`opened` are not split again: what this value is in, and what has been met in the same object.

        Two keys that share an object get the same facts as two copies, which is what a restored sweep gives them.
        """
        name = "/".join(path)
        if _is_credential(name, value):
            return
        stays_whole = path and (self._is_plain(value) or len(path) >= _MAX_KEY_DEPTH or id(value) in opened)
        content, parts = ([], {}) if stays_whole else self._split(value)
        if path and (len(parts) > _MAX_KEYS or not (parts or content)):
            yield name, self._fact(name, value, self._hash(value, 0))
            return
        opened = opened if in_object else dict(opened)
        opened[id(value)] = value
        if content:
            yield name, self._fact(name, value, self._joined(content, {}, 0))
        for key in sorted(parts):
            yield from self.facts(parts[key], (*path, key), opened, in_object=in_object or bool(content))

    def _fact(self, name: str, value: Any, text: str) -> Fact:
        digest = xxhash.xxh3_128_hexdigest(text.encode(errors="backslashreplace"))
        python = f"{sys.version_info.major}.{sys.version_info.minor}" if text.startswith(_CODE) else ""
        return Fact(digest, self._shown(name, value) or f"<{type(value).__name__} {digest[:8]}>", python)

    def _shown(self, name: str, value: Any) -> str | None:
        if isinstance(value, type | types.FunctionType):
            return f"the {'class' if isinstance(value, type) else 'function'} {value.__name__}"
        if not self._is_plain(value):
            return None
        if isinstance(value, Set):
            value = sorted(value, key=repr)
        try:
            text = repr(os.fspath(value) if isinstance(value, os.PathLike) else value)[: 2 * _MAX_SHOWN]
        except Exception:  # It may run the user's own code.
            return None
        text = re.sub(" at 0x[0-9a-f]+", "", text)
        if re.search("['\"<]", text) and (
            _PRIVATE_NAME.search(name if isinstance(value, str | os.PathLike) else f"{name} {text}")
            or _RANDOM_WORD.search(text)
            or _HAS_LOGIN.search(text)
        ):
            return None
        text = text if len(text) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]}..."
        return text.encode(errors="backslashreplace").decode()

    def _is_plain(self, value: Any) -> bool:
        """Whether its `repr` tells a person what it is."""
        if type(value) in (list, tuple, set, frozenset):
            return len(value) <= _MAX_ITEMS and all(isinstance(item, _SCALARS) for item in value)
        kind = (type(value).__module__, type(value).__name__)
        return kind == ("torch", "dtype") or isinstance(value, (*_SCALARS, os.PathLike, enum.Enum, *self._whole))

    def _hash(self, value: Any, depth: int) -> str:
        """Text that is the same for the same content. For a scalar it is the value itself."""
        if type(value) is str:
            if value.startswith(_QUEUE):  # its port and its secret are new at every start
                return _QUEUE
            return repr(_ABOVE_TRIAL.sub("", value) if "/trials/" in value else value)
        if type(value) in _SCALARS:
            is_whole = type(value) is int or (type(value) is float and value.is_integer())
            return hex(int(value)) if is_whole else repr(value)  # `repr` refuses a very long int
        if type(value) in (bytes, bytearray, memoryview):
            return xxhash.xxh3_128_hexdigest(value)
        if isinstance(value, types.CodeType):
            return _CODE + self._joined(_instructions(value), {}, depth + 1).removeprefix(_CODE)
        if isinstance(value, PurePath):
            return self._hash(str(value), depth)
        if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.generic) and type(value.item()) in _SCALARS:
            return self._hash(value.item(), depth)
        if id(value) not in self._hashes:
            self._hashes[id(value)] = value, type(value).__name__  # what a reference back to it gives
            if depth < _MAX_DEPTH:
                self._hashes[id(value)] = value, self._joined(*self._split(value), depth + 1)
        return self._hashes[id(value)][1]

    def _joined(self, content: Iterable[Any], parts: Mapping[str, Any], depth: int) -> str:
        texts = [self._hash(item, depth) for item in content]
        for key in sorted(parts):
            if not _is_credential(key, parts[key]):
                texts += repr(key), self._hash(parts[key], depth)
        mark = _CODE if any(text.startswith(_CODE) for text in texts) else ""
        return mark + xxhash.xxh3_128_hexdigest(",".join(texts).encode())

    def _split(self, value: Any) -> _Split:
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return [], value._asdict()
        if isinstance(value, list | tuple):
            if 0 < len(value) <= _MAX_ITEMS:
                return [], {str(index): item for index, item in enumerate(value)}
            return ["list", *value], {}
        for read in (self._collection_content, _code_content, _library_content, _object_content):
            with contextlib.suppress(Exception):  # Reading an object runs its own code, which may raise anything.
                if (found := read(value)) is not None:
                    return found
        return [type(value).__name__], {}

    def _collection_content(self, value: Any) -> _Split | None:
        if isinstance(value, Mapping):
            return [], {self._key(key): item for key, item in value.items()}
        if isinstance(value, Set):
            return ["set", *sorted(self._hash(item, 0) for item in value)], {}
        return self._split(list(value)) if isinstance(value, ValuesView | MutableSequence) else None

    def _key(self, key: Any) -> str:
        if isinstance(key, str):
            return str.encode(key, errors="backslashreplace").decode() or "''"
        return f"[{key!r}]" if type(key) in _SCALARS else f"[{self._hash(key, 0).removeprefix(_CODE)}]"


@functools.lru_cache(maxsize=1024)  # A table's rows all have the same keys.
def _may_name_credential(name: str) -> bool:
    return bool(_CREDENTIAL_NAME.search(name) or _TOKEN_NAME.search(name))


def _is_credential(name: str, value: Any) -> bool:
    """A new password does not make another run. Nor does one that was not given before."""
    if not _may_name_credential(name) or type(value) not in (str, bytes, int, type(None)):
        return False
    if value in (None, "") or _CREDENTIAL_NAME.search(name):
        return True
    return bool(_RANDOM_WORD.search(text := str(value)) and not _SPECIAL_TOKEN.fullmatch(text))


def _code_content(value: Any) -> _Split | None:
    """A library's functions and classes count by name, so that it can be upgraded. The user's count by their code."""
    if isinstance(value, types.ModuleType):
        return [value.__name__], {}
    if isinstance(value, enum.Enum):
        return [type(value).__name__, value.name or value.value], {}
    if isinstance(value, type):
        return [_name_of(value), _methods(value)], _class_settings(value)
    if not isinstance(value, types.FunctionType):
        return None
    content: list[Any] = [_name_of(value)]
    if _is_users(value):
        used = {name: value.__globals__.get(name) for name in _globals_in(value.__code__) if not name.startswith("__")}
        used = {name: one for name, one in used.items() if _is_constant(name, one) or _is_users(one)}
        content += value.__code__, value.__defaults__, value.__kwdefaults__, used
    elif "<" not in value.__qualname__:  # otherwise it was made by a call, and its closure has the arguments
        return content, {}
    return [*content, *(cell.cell_contents for cell in value.__closure__ or ())], {}


def _name_of(value: type | types.FunctionType) -> str:
    """Two libraries may each have an `AdamW`. The user's own code may move between modules."""
    return value.__name__ if _is_users(value) else f"{value.__module__.partition('.')[0]}.{value.__name__}"


def _is_constant(name: str, value: Any) -> bool:
    return type(value) in _SCALARS[1:] or (name.isupper() and type(value) in _CONSTANTS)


def _is_users(value: Any) -> bool:
    return isinstance(value, type | types.FunctionType) and _is_users_module(value.__module__)


@functools.cache
def _is_users_module(name: str | None) -> bool:
    if name != "__main__" and (module := sys.modules.get(name or "")) is not None:
        return (file := getattr(module, "__file__", None)) is not None and not is_installed(file)
    return True


def _class_attributes(kind: type) -> dict[str, Any]:
    return {name: one for base in reversed(kind.__mro__) if _is_users(base) for name, one in vars(base).items()}


def _methods(kind: type) -> dict[str, Any]:
    found = {name: getattr(one, "__func__", one) for name, one in _class_attributes(kind).items()}
    return {name: one for name, one in found.items() if isinstance(one, types.FunctionType) and _is_users(one)}


def _class_settings(kind: type) -> dict[str, Any]:
    """Some people write a config as a class whose attributes are the settings."""
    attributes = _class_attributes(kind).items()
    return {name: one for name, one in attributes if not name.startswith("_") and not hasattr(one, "__get__")}


def _globals_in(code: types.CodeType) -> set[str]:
    names = {one.argval for one in dis.get_instructions(code) if one.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return names.union(*(_globals_in(one) for one in code.co_consts if isinstance(one, types.CodeType)))


def _instructions(code: types.CodeType) -> Iterator[Any]:
    """Without what comments, docstrings and line breaks change."""
    kept = [one for one in dis.get_instructions(code) if one.opname not in ("NOP", "EXTENDED_ARG")]
    offsets = [one.offset for one in kept]
    for one in kept:
        yield one.opname
        if one.opcode in dis.hasjrel:
            yield bisect.bisect_left(offsets, one.argval)
        else:  # in Python 3.11, `dis` does not look up the names of keyword arguments
            yield code.co_consts[one.arg or 0] if one.opcode in dis.hasconst else one.argval


def _library_content(value: Any) -> _Split | None:
    """Tensors, arrays, tables and tokenizers count by their values, however they are laid out or cached."""

    def is_a(module: str, *names: str) -> bool:
        return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], one) for one in names))

    if is_a("torch", "Tensor") and value.layout == (torch := sys.modules["torch"]).strided and not value.is_nested:
        flat = value.detach().cpu().resolve_conj().flatten().contiguous()
        data = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
        return [str(value.dtype), list(value.shape), xxhash.xxh3_128_hexdigest(data)], {}
    if is_a("numpy", "ndarray"):
        data = value.tolist() if value.dtype.hasobject else value.tobytes()
        return [str(value.dtype), value.shape, data], {}
    if is_a("pandas", "DataFrame"):
        return [list(value.columns), *(column for _, column in value.items())], {}
    if is_a("pandas", "Series"):
        return [value.index.to_numpy(), value.to_numpy()], {}
    if is_a("datasets", "Dataset"):  # its own fingerprint may be random, and depends on the times of its files
        batches = (repr(batch.to_pydict()).encode() for batch in value.with_format("arrow").iter(1024))
        return [*map(xxhash.xxh3_128_hexdigest, batches)], {}
    if is_a("transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
        # It remembers how it last padded and truncated, what it has warned of, and where its files were.
        backend = json.loads(value.backend_tokenizer.to_str()) if hasattr(value, "backend_tokenizer") else {}
        rules = backend | {"padding": None, "truncation": None} if backend else value.get_vocab()
        names = ("chat_template", "special_tokens_map", "padding_side", "truncation_side", "model_max_length")
        return [json.dumps(rules, sort_keys=True).encode()], {name: getattr(value, name) for name in names}
    if is_a("ray", "ObjectRef") or is_a("ray.actor", "ActorHandle"):  # Its id is new at every start.
        return [type(value).__name__], {}
    return None


def _object_content(value: Any) -> _Split:
    """What pickle would send of it."""
    kind = type(value)
    reduced: Any = copyreg.dispatch_table[kind](value) if kind in copyreg.dispatch_table else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced, getattr(value, "__wrapped__", None)], {}
    arguments, state, items, pairs = (reduced[index] if index < len(reduced) else None for index in range(1, 5))
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        state = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(state, tuple) and len(state) == 2 and isinstance(state[0], dict | None) and type(state[1]) is dict:
        state = (state[0] or {}) | state[1]  # its `__slots__`
    elif isinstance(state, dict) and "__dict__" in state:  # as pydantic has it
        state = state["__dict__"] | (state.get("__pydantic_extra__") or {})
    parts = _class_settings(kind)
    if isinstance(state, dict) and all(isinstance(name, str) for name in state):
        caches = {name for name in state if isinstance(getattr(kind, name, None), functools.cached_property)}
        parts |= {name: one for name, one in state.items() if name not in caches and not _INCIDENTAL.fullmatch(name)}
        state = {name: parts.pop(name) for name in list(parts) if name.startswith("_")}
    code = _methods(kind) if callable(value) else None
    arguments = [one for one in arguments or () if one is not kind]
    return [kind.__name__, code, arguments, {} if state is None else state, *(items or ()), *(pairs or ())], parts
