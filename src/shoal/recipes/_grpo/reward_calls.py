"""Loads a reward, calls it, and checks what it returns."""

import asyncio
import importlib.util
import inspect
import math
import numbers
import reprlib
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from pathlib import Path
from types import ModuleType
from typing import Any

from shoal.errors import ConfigError
from shoal.recipes._data.prompts import PromptRow
from shoal.recipes._data.record import column_key
from shoal.recipes._grpo import verifiers
from shoal.recipes._grpo.reward_specs import RewardSpec

Verdict = float | str | None
"""A sample's reward, or why the function failed on it, or None if the function has no opinion."""
Reward = Callable[[list[str], PromptRow], list[Verdict]]


class CallFailed(Exception):
    """No sample of the call has a verdict. The text says why."""


def load_rewards(specs: Sequence[RewardSpec], columns: Sequence[str]) -> list[Reward]:
    """`columns` are the data's, the prompt's first."""
    modules = {file: _import(Path(file)) for file in dict.fromkeys(spec.file for spec in specs) if file}
    runner = asyncio.Runner()  # one loop for good, since clients that users keep are bound to theirs
    return [
        _built_in(spec) if spec.file is None else _UsersReward(modules[spec.file], spec.function, columns, runner)
        for spec in specs
    ]


def _built_in(spec: RewardSpec) -> Reward:
    check = getattr(verifiers, spec.function)
    return lambda completions, row: [check(text, spec.pattern or row.answer) for text in completions]


def _import(file: Path) -> ModuleType:
    """As a script would be: what lies beside it can be imported."""
    sys.path.insert(0, str(file.parent))
    known = sys.modules.get(name := file.stem)
    if known is not None and getattr(known, "__file__", None) == str(file):
        return known
    spec = importlib.util.spec_from_file_location(name if known is None else f"{name}_{len(sys.modules)}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{_where(error, str(file))}: the reward does not import: {_described(error)}") from error
    return module


class _UsersReward:
    def __init__(self, module: ModuleType, name: str, columns: Sequence[str], runner: asyncio.Runner) -> None:
        self._file, self._name, self._runner = str(module.__file__), name, runner
        self._function: Any = getattr(module, name, None)
        if not callable(self._function):
            own = [key for key, one in vars(module).items() if getattr(one, "__module__", None) == module.__name__]
            raise ConfigError(f"{self._file} has no function {name}. It defines: {', '.join(own) or 'none'}.")
        code = getattr(inspect.unwrap(self._function), "__code__", None)
        self._place = self._file if code is None else f"{code.co_filename}, line {code.co_firstlineno}"
        self._arguments = self._bind(columns)

    def __call__(self, completions: list[str], row: PromptRow) -> list[Verdict]:
        values = {"answer": row.answer, **row.columns, "prompts": row.prompt}
        arguments = {
            name: list(completions) if key == "completions" else [deepcopy(values.get(key)) for _ in completions]
            for name, key in self._arguments.items()
        }
        try:
            result = self._function(**arguments)
            if inspect.isawaitable(result):
                result = self._runner.run(_awaited(result))
            if len(completions) == 1 and getattr(result, "ndim", None) == 0:  # as after `squeeze`
                result = [result]
            result = list(result) if isinstance(result, Iterator) else _plain(result)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            raise CallFailed(f"raised {_described(error)} ({_where(error, self._file)})") from error
        if not isinstance(result, list | tuple) or len(result) != len(completions):
            found = f"{len(result)} values" if isinstance(result, list | tuple) else reprlib.repr(result)
            raise self._wrong(f"returned {found} for {len(completions)} completions")
        return [self._verdict(_plain(value)) for value in result]

    def _verdict(self, value: Any) -> Verdict:
        if value is None:
            return None
        if not isinstance(value, numbers.Number) or isinstance(value, complex):
            raise self._wrong(f"returned {reprlib.repr(value)} for a completion")
        try:
            found = float(value)  # type: ignore[arg-type]
        except OverflowError:
            found = math.inf
        # Beyond this, the squares of rewards would overflow.
        return found if abs(found) < 1e100 else f"returned {found} ({self._place})"

    def _bind(self, columns: Sequence[str]) -> dict[str, str]:
        """The column for each argument. Without `**`, the function gets only those that it names."""
        parameters = inspect.signature(self._function).parameters.values()
        offered, arguments = ["completions", "prompts", *columns[1:]], {}
        for one in parameters:
            if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
                continue
            if (key := column_key(one.name)) in (*offered, columns[0], "answer") and one.kind != one.POSITIONAL_ONLY:
                arguments[one.name] = key
            elif one.default is one.empty:
                raise ConfigError(
                    f"{self._place}: {self._name} needs {one.name!r}, and can be given only these, by name: "
                    f"{', '.join([*offered, columns[0]])}."
                )
        if any(one.kind is one.VAR_KEYWORD for one in parameters):
            arguments |= {key: key for key in offered if key not in arguments.values()}
        return arguments

    def _wrong(self, problem: str) -> ConfigError:
        return ConfigError(f"{self._place}: {self._name} {problem}. Return a list with a number or None for each.")


async def _awaited(result: Any) -> Any:
    return await result


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _described(error: BaseException) -> str:
    traceback.print_exception(error)  # whole, in the log
    return f"{type(error).__name__}: {error}"[:300].encode(errors="backslashreplace").decode()


def _where(error: BaseException, file: str) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{file}, line {lines[-1]}" if lines else file
