"""In an episode's process: calls the user's environment and tools, and checks what they return."""

import asyncio
import contextlib
import inspect
import math
import numbers
import reprlib
import typing
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from shoal.errors import ConfigError
from shoal.rollouts._environments.messages import Failed, Interface, ToolResult, error_text
from shoal.rollouts._environments.seeding import EpisodeSeeder
from shoal.rollouts._user_code import ENV, CodeSpec, describe_error, load_code, pickle_state, raised_at, unwrap

_NOT_TOOLS = ("reset", "get_reward")


class EpisodeHost:
    """Made in the server. Each fork serves one episode: `reset`, any `call_tool` and `step`, and then `finish`."""

    def __init__(self, specs: Sequence[CodeSpec]) -> None:
        self._spec = next((spec for spec in specs if spec.kind == ENV), None)
        self._make_environment: Any = self._spec and load_code(self._spec)
        self._functions = [(spec.name, load_code(spec)) for spec in specs if spec.kind != ENV]
        self._runner = asyncio.Runner()  # One event loop serves every call, since a user's client is bound to its loop.
        self._generators = EpisodeSeeder()
        self._environment: Any = None
        self._rewards: list[float] = []

    def describe(self) -> Interface:
        kind = self._make_environment
        if kind is not None and not isinstance(kind, type):  # a function that makes an instance, as TRL allows
            kind = type(self._new_environment())
        has_step, tools = _has_step(kind), [*self._functions, *_tool_methods(kind)]
        if self._spec is not None and not (has_step or tools or any(hasattr(kind, one) for one in _NOT_TOOLS)):
            raise ConfigError(
                f"The environment {self._spec.name} has no public method. Give it `step(text)`, or methods for the "
                "model to call as tools."
            )
        names = [name for name, _ in tools]
        for name in {name for name in names if names.count(name) > 1}:
            raise ConfigError(f"The tool {name} is given twice, and the model could not tell them apart. Rename one.")
        return Interface([_schema(*tool) for tool in tools], has_step, has_step or hasattr(kind, "get_reward"))

    def reset(self, row: dict[str, Any], seed: list[int]) -> str:
        """Returns what is to be added to the prompt."""
        self._generators.seed(seed)
        if self._make_environment is None:
            return ""
        self._environment = self._new_environment()
        if not hasattr(self._environment, "reset"):
            return ""
        parameters = inspect.signature(self._environment.reset).parameters
        if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
            given = {name: value for name, value in row.items() if name in parameters}
        else:
            given = row
        for name, one in parameters.items():
            if one.default is one.empty and one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL) and name not in row:
                raise self._bad_method(
                    "reset", f"needs {name!r}, and the data has only these columns: {', '.join(row)}"
                )
        observation = self._call_method("reset", **given)
        if isinstance(observation, str | None) or _are_blocks(observation):
            return _as_text(observation or "", "reset")
        raise self._bad_method("reset", f"returned {reprlib.repr(observation)}. Return a text or None")

    def step(self, text: str) -> tuple[str, bool]:
        """Returns the reply, and whether the episode is over."""
        match result := self._call_method("step", text):
            case (str() | None as reply, reward, is_done) if _is_reward(reward) and is_done in (True, False):
                self._add_reward("step", reward)
                return _as_text(reply or "", "step"), bool(is_done)
        fix = "Return the reply as a text, a reward, and whether the episode is over"
        fix += ". If it is a tool in TRL's form, give it the return type `str`" * isinstance(result, str)
        raise self._bad_method("step", f"returned {reprlib.repr(result)}. {fix}")

    def call_tool(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        """The model is told of its own mistakes. Any other error ends the episode."""
        tools = dict(self._functions)
        tools |= {name: getattr(self._environment, name) for name, _ in _tool_methods(type(self._environment))}
        if (tool := tools.get(name)) is None:
            return ToolResult(error_text(f"There is no tool {name!r}. The tools are: {', '.join(tools)}."), True)
        try:
            inspect.signature(tool).bind(**arguments)
        except TypeError as error:
            return ToolResult(error_text(f"The call of {name} is not valid: {error}."), True)
        try:
            return ToolResult(_as_text(self._run(tool, **arguments), name))
        except Failed:
            raise
        except BaseException as error:
            # Types are checked only now, since TRL checks none, and a tool may accept more than its hints say.
            if problem := _wrong_type(tool, arguments):
                return ToolResult(error_text(f"The call of {name} is not valid: {problem}."), True)
            cause = _raised(name, tool, error)
            if isinstance(error, ValueError):
                return ToolResult(error_text(str(error)), True, cause)
            raise Failed(cause) from error

    def finish(self, copy: bool) -> tuple[float | None, bytes]:
        """Returns the environment's reward, and if asked a `copy` of its state."""
        if hasattr(self._environment, "get_reward"):
            if not _is_reward(reward := self._call_method("get_reward")):
                raise self._bad_method("get_reward", f"returned {reprlib.repr(reward)}. Return a number")
            self._add_reward("get_reward", reward)
        state = pickle_state(self._environment) if copy and self._environment is not None else b""
        self.close()
        return math.fsum(self._rewards) if self._rewards else None, state

    def close(self) -> None:
        """In TRL's form a public `close` is a tool like any other, so there the name is `_close`."""
        name = "close" if _has_step(type(self._environment)) else "_close"
        if hasattr(self._environment, name):
            with contextlib.suppress(Failed):  # The episode is over, and the error is in the log.
                self._call_method(name)
        self._environment = None

    def _new_environment(self) -> Any:
        assert self._spec is not None
        try:
            return self._run(self._make_environment)
        except BaseException as error:
            raise Failed(f"{self._spec.name}() raised {describe_error(error)}") from error

    def _call_method(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        assert self._spec is not None
        method = getattr(self._environment, name)
        try:
            return self._run(method, *arguments, **keywords)
        except BaseException as error:
            raise Failed(_raised(f"{self._spec.name}.{name}", method, error)) from error

    def _run(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        result = function(*arguments, **keywords)
        # `run` takes only coroutines.
        return self._runner.run(asyncio.wait_for(result, None)) if inspect.isawaitable(result) else result

    def _add_reward(self, method: str, reward: Any) -> None:
        assert self._spec is not None
        if reward is not None:
            if not abs(reward) < 1e100:  # Beyond this, the squares of rewards would overflow.
                raise Failed(f"{self._spec.name}.{method} returned the reward {reprlib.repr(reward)}")
            self._rewards.append(float(reward))

    def _bad_method(self, method: str, problem: str) -> ConfigError:
        assert self._spec is not None
        return ConfigError(f"The environment {self._spec.name} is not usable: its `{method}` {problem}.")


def _has_step(kind: type | None) -> bool:
    """A `step` that says that it returns a text is a tool, in TRL's form."""
    step = getattr(kind, "step", None)
    return step is not None and getattr(step, "__annotations__", {}).get("return") not in (str, "str")


def _tool_methods(kind: type | None) -> list[tuple[str, Any]]:
    if kind is None or _has_step(kind):
        return []
    methods = inspect.getmembers(kind, inspect.isfunction)
    return [(name, method) for name, method in methods if not name.startswith("_") and name not in _NOT_TOOLS]


def _schema(name: str, tool: Any) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        schema: dict[str, Any] = get_json_schema(tool)
    except Exception as error:  # Its own two errors share no base, and evaluating a type hint can raise anything.
        where = f" ({code.co_filename}, line {code.co_firstlineno})" if (code := unwrap(tool)[0]) else ""
        raise ConfigError(
            f"The tool {name}{where} cannot be described to the model: {str(error).rstrip('.!')}. A tool is a "
            "function with type hints, and a docstring whose `Args:` describe each argument. Start the name of an "
            "environment's method with _ if it is no tool."
        ) from error
    schema["function"]["name"] = name  # A file may have bound the function to another name than its own.
    return schema


def _wrong_type(tool: Any, arguments: dict[str, Any]) -> str | None:
    hints = typing.get_type_hints(tool)
    for name in sorted(arguments.keys() & hints.keys()):
        try:
            msgspec.convert(arguments[name], hints[name])
        except msgspec.ValidationError as error:
            return f"{name}: {error}"
        except TypeError:  # msgspec cannot check this hint.
            pass
    return None


def _raised(name: str, function: Any, error: BaseException) -> str:
    code = unwrap(inspect.unwrap(function))[0]
    return f"{name} raised {describe_error(error)}" + (f" ({raised_at(error, code.co_filename)})" if code else "")


def _is_reward(value: Any) -> bool:
    """NumPy's and torch's scalars count."""
    return value is None or isinstance(value, numbers.Real) or getattr(value, "ndim", None) == 0


def _are_blocks(value: Any) -> bool:
    """TRL takes a list of blocks, each of which is a text or an image."""
    return isinstance(value, list) and bool(value) and all(isinstance(one, dict) and "type" in one for one in value)


def _as_text(value: Any, name: str) -> str:
    if _are_blocks(value):
        if any(one["type"] == "image" for one in value):
            raise Failed(f"{name} returned an image, and Shoal trains on text alone")
        if all(one["type"] == "text" and "text" in one for one in value):
            value = "".join(str(one["text"]) for one in value)
    return str(value).encode(errors="backslashreplace").decode()
