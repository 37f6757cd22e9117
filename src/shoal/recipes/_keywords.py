"""The keywords of the recipes' functions: their types and help, their checks, and messages that name them."""

import inspect
import json
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Annotated, Any, ParamSpec, TypeVar, cast, get_args, get_type_hints

from shoal._runs import Callback
from shoal.errors import ConfigError
from shoal.recipes._distill import DistillConfig
from shoal.recipes._dpo import DPOConfig
from shoal.recipes._grpo import GRPOConfig
from shoal.recipes._parse_settings import Setting, about
from shoal.recipes._results import EvalConfig
from shoal.recipes._rollouts import PromptConfig
from shoal.recipes._rows_in_memory import FOLDER_PREFIX, SUFFIX
from shoal.recipes._run import TrainConfig
from shoal.rollouts import ENV, TOOL, parse_code, parse_rewards

PathLike = str | os.PathLike[str]
_Rows = PathLike | Iterable[Any] | None
_Code = str | Callable[..., Any]
_Reward = _Code | tuple[_Code, float]
_Keywords = ParamSpec("_Keywords")
_Result = TypeVar("_Result")


@dataclass(frozen=True, kw_only=True)
class InputKeywords:
    """The keywords that take more than their flags do, and those that have no flag."""

    model: Annotated[PathLike | None, about("a Hugging Face causal LM, by name or folder")] = None
    data: Annotated[
        _Rows, about("a source, a list of dicts, a DataFrame or a Dataset; or a list of sources or of (source, weight)")
    ] = None
    workers: Annotated[int | tuple[int, int] | str | None, about("a number, or (minimum, maximum)")] = None
    config: Annotated[PathLike | None, about("a TOML file of settings, which keywords override")] = None
    progress: Annotated[bool, about("print the progress")] = True


@dataclass(frozen=True, kw_only=True)
class PythonKeywords(InputKeywords):
    out: Annotated[PathLike | None, about("the run directory, or its URL; the same call resumes the run")] = None
    eval_data: Annotated[_Rows | float, about("held-out rows as one source of data, or a share such as 0.05")] = None
    callbacks: Annotated[Sequence[Callback], about("instances of shoal.train.Callback, called in this process")] = ()


@dataclass(frozen=True, kw_only=True)
class RewardKeyword:
    reward: Annotated[
        _Reward | Sequence[_Reward], about("a reward's name, a function, (either, weight), or a list of these to sum")
    ] = ()


@dataclass(frozen=True, kw_only=True)
class EpisodeKeywords:
    env: Annotated[_Code | None, about("an environment's class, a function that makes one, or FILE.py:CLASS")] = None
    tool: Annotated[_Code | Sequence[_Code], about("a function that the model may call, or a list of them")] = ()


@dataclass(frozen=True, kw_only=True)
class TeacherKeyword:
    teacher: Annotated[PathLike | None, about("the model to learn from, by name or folder")] = None


@dataclass(frozen=True, kw_only=True)
class SFTKeywords(PythonKeywords, TrainConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class DPOKeywords(PythonKeywords, DPOConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class StepKeyword:
    step: Annotated[int | str | None, about('if model is a run: "best", "last" or the number of a kept step')] = None


@dataclass(frozen=True, kw_only=True)
class EvalKeywords(StepKeyword, RewardKeyword, EpisodeKeywords, InputKeywords, EvalConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class GRPOKeywords(RewardKeyword, EpisodeKeywords, PythonKeywords, GRPOConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class DistillKeywords(TeacherKeyword, EpisodeKeywords, PythonKeywords, DistillConfig):
    pass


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

    def rows_keyword(match: re.Match[str]) -> str:
        return re.sub(r"_(\d+)", r"[\1]", match[1])

    text = re.sub(rf"(?:/\S*{FOLDER_PREFIX}\w+/)?\b((?:eval_)?data(?:_\d+)?)\{SUFFIX}\b", rows_keyword, text)
    flags = r"(?<![\w-])--(no-)?([a-z]+(?:-[a-z]+)*)( (?!-)[\w-]++(?![:/.,]\w))?"
    # A line that gives a whole command, as a swarm's invitation does, stays one.
    lines = (line if line.lstrip().startswith("shoal ") else re.sub(flags, keyword, line) for line in text.split("\n"))
    return "\n".join(lines).replace("same command", "same call")


def takes(keywords: Callable[_Keywords, Any]) -> Callable[[Callable[..., _Result]], Callable[_Keywords, _Result]]:
    """Give a function of `**keywords` the signature of a dataclass, and add each field's help to its docstring."""

    def decorate(function: Any) -> Any:
        hints, parameters, lines = get_type_hints(keywords, include_extras=True), [], []
        for field in fields(cast(Any, keywords)):
            kind, meta = get_args(hints[field.name])
            parameters.append(
                inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=kind)
            )
            lines.append(f"    {field.name}: {meta.description.replace('may be repeated', 'one, or a list')}")
        function.__signature__ = inspect.signature(function).replace(parameters=parameters)
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Args:", in_keywords({}, "\n".join(lines))])
        return function

    return decorate


def checked_keywords(config: type, settings: Mapping[str, Setting], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Check and convert what only Python can give. The settings are checked afterwards, as the command's are."""
    given = {name: value for name, value in keywords.items() if value is not None}
    # None counts as not given, unless the setting has another default: the caller may then mean "off" by it.
    for name, one in settings.items():
        if name in keywords and name not in given and one.default not in (None, (), MISSING):
            raise ConfigError(f"{one.flag} cannot be None. Give a value, or leave it out for {one.default!r}.")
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
    if issubclass(config, PromptConfig):
        if ENV in given:
            given[ENV] = parse_code(ENV, given[ENV]).setting
        if (tools := given.get(TOOL)) is not None:
            tools = tools if isinstance(tools, list | tuple) else [tools]
            given[TOOL] = [parse_code(TOOL, one).setting for one in tools]
    return given
