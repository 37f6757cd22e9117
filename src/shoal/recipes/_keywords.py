"""The keywords of `sft` and `grpo`: their types for editors, their help, and how errors come to name them."""

import dataclasses
import inspect
import json
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ParamSpec, TypeVar, cast, get_args, get_type_hints

from shoal._runs import Callback
from shoal.errors import ConfigError
from shoal.recipes._grpo import GRPOConfig
from shoal.recipes._rows_in_memory import FOLDER_PREFIX, SUFFIX
from shoal.recipes._run import ALIASES, TrainConfig
from shoal.recipes._settings import Setting, about, nearest
from shoal.rollouts import parse_rewards

_Path = str | os.PathLike[str]
_Rows = _Path | Iterable[Any] | None
_Reward = str | Callable[..., Any] | tuple[str | Callable[..., Any], float]
_Keywords = ParamSpec("_Keywords")
_Result = TypeVar("_Result")


@dataclass(frozen=True, kw_only=True)
class PythonKeywords:
    """The keywords that take more than their flags do, and those that have no flag."""

    model: Annotated[_Path | None, about("a Hugging Face causal LM, by name or folder")] = None
    data: Annotated[_Rows, about("a data file, a list of dicts, a pandas DataFrame or a datasets.Dataset")] = None
    out: Annotated[_Path | None, about("the run directory, or its URL; the same call resumes the run")] = None
    eval_data: Annotated[_Rows, about("held-out rows, in any form that data takes")] = None
    workers: Annotated[int | tuple[int, int] | str | None, about("a number, or (minimum, maximum)")] = None
    config: Annotated[_Path | None, about("a TOML file of settings, which keywords override")] = None
    callbacks: Annotated[Sequence[Callback], about("instances of shoal.train.Callback, called in this process")] = ()
    progress: Annotated[bool, about("print the run's progress")] = True


@dataclass(frozen=True, kw_only=True)
class RewardKeyword:
    reward: Annotated[
        _Reward | Sequence[_Reward], about("a reward's name, a function, (either, weight), or a list of these to sum")
    ] = ()


@dataclass(frozen=True, kw_only=True)
class SFTKeywords(PythonKeywords, TrainConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class GRPOKeywords(RewardKeyword, PythonKeywords, GRPOConfig):
    pass


def takes(keywords: Callable[_Keywords, Any]) -> Callable[[Callable[..., _Result]], Callable[_Keywords, _Result]]:
    """Give a function of `**keywords` the signature of a dataclass, and add each field's help to its docstring."""

    def decorate(function: Any) -> Any:
        hints, parameters, lines = get_type_hints(keywords, include_extras=True), [], []
        for field in dataclasses.fields(cast(Any, keywords)):
            kind, meta = get_args(hints[field.name])
            parameters.append(
                inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=kind)
            )
            lines.append(f"    {field.name}: {meta.description.replace('may be repeated', 'one, or a list')}")
        function.__signature__ = inspect.signature(function).replace(parameters=parameters)
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Args:", in_keywords({}, "\n".join(lines))])
        return function

    return decorate


def checked_keywords(recipe: str, settings: Mapping[str, Setting], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Check and convert what only Python can give. The settings are checked afterwards, as the command's are."""
    for name in keywords.keys() - (known := {*settings, *PythonKeywords.__dataclass_fields__}):
        raise ConfigError(f"{recipe} has no keyword {name!r}. The nearest is {nearest(name, known, ALIASES)!r}.")
    # None stands for a keyword that is not given, unless the setting has another default.
    with_default = {name for name, one in settings.items() if one.default not in (None, (), dataclasses.MISSING)}
    given = {name: value for name, value in keywords.items() if value is not None or name in with_default}
    for name in ("model", "out", "config"):
        if not isinstance(value := given.get(name, ""), str | os.PathLike):
            raise ConfigError(f"--{name} must be text or a path, not {type(value).__name__}.")
    if not isinstance(given.get("progress", True), bool):
        raise ConfigError(f"--progress must be true or false, not {given['progress']!r}.")
    callbacks = given.get("callbacks", ())
    if not isinstance(callbacks, Sequence) or not all(isinstance(one, Callback) for one in callbacks):
        raise ConfigError(f"--callbacks must be a list of instances of shoal.train.Callback, not {callbacks!r}.")
    if isinstance(variables := given.get("template_variable"), Mapping):
        given["template_variable"] = [f"{name}={json.dumps(value, default=str)}" for name, value in variables.items()]
    if (rewards := given.get("reward")) is not None:
        is_one = not isinstance(rewards, list | tuple) or (len(rewards) == 2 and isinstance(rewards[1], numbers.Real))
        given["reward"] = [spec.setting for spec in parse_rewards([rewards] if is_one else rewards)]
    return given


def in_keywords(settings: Mapping[str, Setting], text: str) -> str:
    """Rewrite a message for a Python caller: `--lora 16` becomes `lora=16`, and a file of rows `data`."""

    def keyword(match: re.Match[str]) -> str:
        negated, name, value = match[1], match[2].replace("-", "_"), match[3] or ""
        if name not in GRPOKeywords.__dataclass_fields__ and name not in settings:
            return match[0]
        if negated or value.strip().isdigit():
            return f"`{name}={False if negated else value.strip()}`{value if negated else ''}"
        if name in settings and value.strip() in settings[name].choices:
            return f"`{name}={value.strip()!r}`"
        return f"`{name}`{value}"

    text = re.sub(rf"(?:/\S*{FOLDER_PREFIX}\w+/)?\b((?:eval_)?data)\{SUFFIX}\b", r"\1", text)
    flags = r"(?<![\w-])--(no-)?([a-z]+(?:-[a-z]+)*)( (?!-)[\w-]++(?![:/.,]\w))?"
    # A line that gives a whole command, as a swarm's invitation does, stays one.
    lines = (line if line.lstrip().startswith("shoal ") else re.sub(flags, keyword, line) for line in text.split("\n"))
    return "\n".join(lines).replace("same command", "same call")
