"""The recipes as functions, and the one path by which both they and the command start a run."""

import contextlib
import functools
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from shoal._base import Screen
from shoal._runs import Result
from shoal.errors import ConfigError, DataError, ShoalError
from shoal.recipes._distill import DISTILL, DistillSettings
from shoal.recipes._dpo import DPO, DPOSettings, PairConfig
from shoal.recipes._grpo import GRPO, GRPOSettings
from shoal.recipes._keywords import (
    DistillKeywords,
    DPOKeywords,
    EpisodeKeywords,
    EvalKeywords,
    GRPOKeywords,
    InputKeywords,
    PathLike,
    PythonKeywords,
    RewardKeyword,
    SFTKeywords,
    StepKeyword,
    TeacherKeyword,
    checked_keywords,
    in_keywords,
    takes,
)
from shoal.recipes._parse_settings import nearest, settings_of
from shoal.recipes._results import EvalConfig, EvalSettings, ExportConfig
from shoal.recipes._rollouts import PromptConfig, SamplingSettings
from shoal.recipes._rows_in_memory import FOLDER_PREFIX, save_rows, separate_rows
from shoal.recipes._run import ALIASES, ComputeSettings, DataConfig, Recipe, TrainConfig, load_config
from shoal.recipes._sft import SFT

RECIPES = {recipe.name: recipe for recipe in (SFT, DPO, GRPO, DISTILL)}
"""The recipes that the command and a sweep's file can name."""


@dataclass(frozen=True)
class Run(Result):
    """What a recipe returns. It is a `shoal.train.Result`, with `path`, `metrics` and `metrics_dataframe`.

    Attributes:
        model: The folder or URL of the exported model. It is None only if a signal stopped the run early, and your
            own handler for that signal did not raise.
    """

    model: str | None


@takes(SFTKeywords)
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


@takes(DPOKeywords)
def dpo(**keywords: Any) -> Run:
    """Teach a causal language model which answers to prefer, and export it. It resumes and raises as `sft` does.

    The keywords are the flags of `shoal dpo`, with underscores. Give `model`, `data` and `out`, here or in `config`.
    Each row has a prompt, a `chosen` answer and a `rejected` one.
    """
    if TYPE_CHECKING:
        _ = PythonKeywords(**keywords), DPOSettings(**keywords)
        _ = PairConfig(**keywords), TrainConfig(**keywords)
    return run_recipe(DPO, **keywords)


@takes(GRPOKeywords)
def grpo(**keywords: Any) -> Run:
    """Train a causal language model on rewards for what it writes, and export it. It resumes and raises as `sft` does.

    The keywords are the flags of `shoal grpo`, with underscores. Give `model`, `data`, `reward` and `out`, here or in
    `config`. A reward may be any function, such as `lambda completions: [len(text) for text in completions]`.
    """
    if TYPE_CHECKING:
        _ = PythonKeywords(**keywords), RewardKeyword(**keywords), GRPOSettings(**keywords)
        _ = EpisodeKeywords(**keywords), SamplingSettings(**keywords), PromptConfig(**keywords), TrainConfig(**keywords)
    return run_recipe(GRPO, **keywords)


@takes(DistillKeywords)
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
    with _python_call(recipe.name, recipe.config, PythonKeywords, keywords) as (screen, given):
        return run_on_screen(recipe, screen, **given)


@takes(EvalKeywords)
def evaluate(**keywords: Any) -> dict[str, Any]:
    """Measure a model on some data: its `"loss"`, or with a reward its `"reward"`. It returns a dict of such figures.

    The keywords are the flags of `shoal eval`, with underscores. `model` may also be a run's directory or an adapter.
    """
    if TYPE_CHECKING:
        _ = InputKeywords(**keywords), RewardKeyword(**keywords), EpisodeKeywords(**keywords), StepKeyword(**keywords)
        _ = EvalSettings(**keywords), ComputeSettings(**keywords), PromptConfig(**keywords), DataConfig(**keywords)
    with _python_call("evaluate", EvalConfig, InputKeywords, keywords) as (screen, given):
        return evaluate_on_screen(screen, **given)


def export(
    run: "PathLike | Run",
    *,
    to: PathLike,
    step: int | Literal["best", "last"] = "last",
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    adapter: bool = False,
    model: PathLike | None = None,
) -> str:
    """Write one of a run's kept steps as a Hugging Face model, and return its folder. The run may still be going.

    Args:
        run: The run's directory or URL, or what a recipe returned.
        to: The folder to write. An earlier export there is replaced.
        step: "best" is the one with the best evaluation, which a run keeps with `keep_best=True`.
        dtype: What to store the weights in. By default the trained ones are in float32, as in the run's own export.
        adapter: Write LoRA's adapter alone, and not the merged model.
        model: The model that the run began with, if it has moved.

    Raises:
        ConfigError: That step is not kept.
    """
    from shoal.recipes._results import export_step

    if not isinstance(location := run.path if isinstance(run, Result) else run, str | os.PathLike):
        raise ConfigError(f"export takes a run's directory, or what a recipe returned, not {type(run).__name__}.")
    keywords = {"to": to, "step": step, "dtype": dtype, "adapter": adapter, "model": model}
    with _python_call("export", ExportConfig, ExportConfig, keywords) as (_, given):
        return str(export_step(os.fspath(location), load_config(ExportConfig, None, given))[0])


def run_on_screen(recipe: Recipe, screen: Screen, /, config: Any = None, callbacks: Any = (), **given: Any) -> Run:
    """The one path by which the command and the functions run a recipe."""
    from shoal.recipes._progress import Display
    from shoal.recipes._run import launch

    with _loaded(recipe.config, config, given) as checked:
        result, model = launch(recipe, checked, Display(screen), callbacks)
    return Run(**{field.name: getattr(result, field.name) for field in fields(Result)}, model=model)


def evaluate_on_screen(screen: Screen, /, config: Any = None, **given: Any) -> dict[str, Any]:
    from shoal.recipes._progress import Display
    from shoal.recipes._results import evaluate_model

    with _loaded(EvalConfig, config, given) as checked:
        return evaluate_model(checked, Display(screen))


@contextlib.contextmanager
def _loaded(kind: Any, file: Any, given: Mapping[str, Any]) -> Iterator[Any]:
    """Check the settings, and save any rows that are in memory for as long as the block lasts."""
    has_rows = bool(separate_rows(given, Path())[1])
    with tempfile.TemporaryDirectory(prefix=FOLDER_PREFIX) if has_rows else contextlib.nullcontext("") as folder:
        sources, rows = separate_rows(given, Path(folder))
        checked = load_config(kind, file, {**given, **sources})
        for path, some in rows.items():
            try:
                save_rows(path.name, some, path, checked.ignore_column)
            except OSError as error:
                raise DataError(f"Cannot copy {path.name} to {folder}: {error}. Make room, or set TMPDIR.") from error
        yield checked


@contextlib.contextmanager
def _python_call(
    function: str, config: type, own: Any, keywords: Mapping[str, Any]
) -> Iterator[tuple[Screen, dict[str, Any]]]:
    """Gives a screen and the checked keywords. Messages in the block name keywords, and not flags."""
    settings = settings_of(config)
    reword = functools.partial(in_keywords, settings)
    try:
        for name in keywords.keys() - (known := {*settings, *own.__dataclass_fields__}):
            raise ConfigError(f"{function} has no keyword {name!r}. The nearest is {nearest(name, known, ALIASES)!r}.")
        given = checked_keywords(config, settings, keywords)
        screen = Screen(reword, quiet=not given.pop("progress", True))
        # A program that has set up logging gets the warnings there.
        with contextlib.nullcontext() if logging.getLogger("shoal").hasHandlers() else screen:
            yield screen, given
    except ShoalError as error:
        error.args = (reword(str(error)),)
        raise
    except KeyboardInterrupt:  # Otherwise the fork server stays, so that the next call starts its workers at once.
        from shoal.cluster import close_idle_fork_servers

        close_idle_fork_servers()
        raise
