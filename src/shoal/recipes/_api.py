"""The recipes as functions: their keywords, and the one path by which both they and the command start a run."""

import contextlib
import functools
import inspect
import json
import logging
import numbers
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ParamSpec, TypeVar, cast, get_args, get_type_hints

from shoal._base import Screen
from shoal._runs import Callback, Result
from shoal.errors import ConfigError, DataError, ShoalError
from shoal.recipes._distill import DISTILL, DistillConfig, DistillSettings
from shoal.recipes._grpo import GRPO, GRPOConfig, GRPOSettings
from shoal.recipes._parse_settings import Setting, about, nearest, settings_of
from shoal.recipes._rollouts import PromptConfig, SamplingSettings
from shoal.recipes._rows_in_memory import FOLDER_PREFIX, SUFFIX, save_rows
from shoal.recipes._run import ALIASES, Recipe, TrainConfig, load_config
from shoal.recipes._sft import SFT
from shoal.rollouts import ENV, TOOL, parse_code, parse_rewards

RECIPES = {recipe.name: recipe for recipe in (SFT, GRPO, DISTILL)}
"""The recipes that the command and a sweep's file can name."""

_Path = str | os.PathLike[str]
_Rows = _Path | Iterable[Any] | None
_Code = str | Callable[..., Any]
_Reward = _Code | tuple[_Code, float]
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
class EpisodeKeywords:
    env: Annotated[_Code | None, about("an environment's class, a function that makes one, or FILE.py:CLASS")] = None
    tool: Annotated[_Code | Sequence[_Code], about("a function that the model may call, or a list of them")] = ()


@dataclass(frozen=True, kw_only=True)
class TeacherKeyword:
    teacher: Annotated[_Path | None, about("the model to learn from, by name or folder")] = None


@dataclass(frozen=True, kw_only=True)
class SFTKeywords(PythonKeywords, TrainConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class GRPOKeywords(RewardKeyword, EpisodeKeywords, PythonKeywords, GRPOConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class DistillKeywords(TeacherKeyword, EpisodeKeywords, PythonKeywords, DistillConfig):
    pass


def _in_keywords(settings: Mapping[str, Setting], text: str) -> str:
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


def _takes(keywords: Callable[_Keywords, Any]) -> Callable[[Callable[..., _Result]], Callable[_Keywords, _Result]]:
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
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Args:", _in_keywords({}, "\n".join(lines))])
        return function

    return decorate


@dataclass(frozen=True)
class Run(Result):
    """What a recipe returns. It is a `shoal.train.Result`, with `path`, `metrics` and `metrics_dataframe`.

    Attributes:
        model: The folder or URL of the exported model. It is None only if a signal stopped the run early, and your
            own handler for that signal did not raise.
    """

    model: str | None


@_takes(SFTKeywords)
def sft(**keywords: Any) -> Run:
    """Fine-tune a causal language model, and export it. The same call resumes the run, or returns it if it is done.

    The keywords are the flags of `shoal sft`, with underscores. Give `model`, `data` and `out`, here or in `config`.
    Ctrl-C saves the run, and then raises `KeyboardInterrupt`. Any thread may call this.

    Raises:
        ConfigError: A keyword is unknown or invalid, or `out` holds another run.
        DataError: A row cannot be trained on.
        TrainingFailedError: The workers failed more often than `max_failures` allows.
    """
    if TYPE_CHECKING:  # Jedi, which Jupyter uses, lists the keywords of the calls that they are passed to.
        _ = PythonKeywords(**keywords), TrainConfig(**keywords)
    return run_recipe(SFT, **keywords)


@_takes(GRPOKeywords)
def grpo(**keywords: Any) -> Run:
    """Train a causal language model on rewards for what it writes, and export it. It resumes and raises as `sft` does.

    The keywords are the flags of `shoal grpo`, with underscores. Give `model`, `data`, `reward` and `out`, here or in
    `config`. A reward may be any function, such as `lambda completions: [len(text) for text in completions]`.
    """
    if TYPE_CHECKING:
        _ = PythonKeywords(**keywords), RewardKeyword(**keywords), GRPOSettings(**keywords)
        _ = EpisodeKeywords(**keywords), SamplingSettings(**keywords), PromptConfig(**keywords), TrainConfig(**keywords)
    return run_recipe(GRPO, **keywords)


@_takes(DistillKeywords)
def distill(**keywords: Any) -> Run:
    """Teach a causal language model to write as a teacher would, and export it. It resumes and raises as `sft` does.

    The keywords are the flags of `shoal distill`, with underscores. Give `model`, `teacher`, `data` and `out`, here or
    in `config`. The data are prompts: the model writes its own completions, and the teacher scores each token of them.
    """
    if TYPE_CHECKING:
        _ = PythonKeywords(**keywords), TeacherKeyword(**keywords), DistillSettings(**keywords)
        _ = EpisodeKeywords(**keywords), SamplingSettings(**keywords), PromptConfig(**keywords), TrainConfig(**keywords)
    return run_recipe(DISTILL, **keywords)


def run_recipe(recipe: Recipe, /, **keywords: Any) -> Run:
    """Run a recipe of your own. It takes the keywords of `sft`, and the settings that the recipe's config adds."""
    if not isinstance(recipe, Recipe):
        raise ConfigError(f"run_recipe takes a shoal.recipes.Recipe, not {recipe!r}.")
    settings = settings_of(recipe.config)
    reword = functools.partial(_in_keywords, settings)
    try:
        given = _checked_keywords(recipe, settings, keywords)
        screen = Screen(reword, quiet=not given.pop("progress", True))
        # A program that has set up logging gets the warnings there.
        with contextlib.nullcontext() if logging.getLogger("shoal").hasHandlers() else screen:
            return run_on_screen(recipe, screen, **given)
    except ShoalError as error:
        error.args = (reword(str(error)),)
        raise
    except KeyboardInterrupt:  # Otherwise the fork server stays, so that the next call starts its workers at once.
        from shoal.cluster import close_idle_fork_servers

        close_idle_fork_servers()
        raise


def run_on_screen(recipe: Recipe, screen: Screen, /, config: Any = None, callbacks: Any = (), **given: Any) -> Run:
    """Check the settings, save any rows that are in memory, and run the recipe."""
    from shoal.recipes._progress import Display
    from shoal.recipes._run import launch

    inputs = {name: given[name] for name in ("data", "eval_data") if name in given}
    rows = {name: value for name, value in inputs.items() if not isinstance(value, str | os.PathLike)}
    with tempfile.TemporaryDirectory(prefix=FOLDER_PREFIX) if rows else contextlib.nullcontext("") as folder:
        files = {name: Path(folder, name + SUFFIX) for name in rows}
        checked = load_config(recipe.config, config, given | files)
        for name, file in files.items():
            try:
                save_rows(name, rows[name], file, checked.ignore_column)
            except OSError as error:
                raise DataError(f"Cannot copy {name} to {folder}: {error}. Make room, or set TMPDIR.") from error
        result, model = launch(recipe, checked, Display(screen), callbacks)
    return Run(**{field.name: getattr(result, field.name) for field in fields(Result)}, model=model)


def _checked_keywords(recipe: Recipe, settings: Mapping[str, Setting], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Check and convert what only Python can give. The settings are checked afterwards, as the command's are."""
    for name in keywords.keys() - (known := {*settings, *PythonKeywords.__dataclass_fields__}):
        raise ConfigError(f"{recipe.name} has no keyword {name!r}. The nearest is {nearest(name, known, ALIASES)!r}.")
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
    if issubclass(recipe.config, SamplingSettings):
        if ENV in given:
            given[ENV] = parse_code(ENV, given[ENV]).setting
        if (tools := given.get(TOOL)) is not None:
            tools = tools if isinstance(tools, list | tuple) else [tools]
            given[TOOL] = [parse_code(TOOL, one).setting for one in tools]
    return given
