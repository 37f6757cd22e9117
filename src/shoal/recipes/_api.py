"""`sft`, `grpo` and `run_recipe`, and the one path by which both they and the command start a run."""

import contextlib
import dataclasses
import functools
import logging
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal._base import Screen
from shoal._runs import Result
from shoal.errors import ConfigError, DataError, ShoalError
from shoal.recipes._grpo import GRPO, GRPOSettings, PromptConfig
from shoal.recipes._keywords import (
    GRPOKeywords,
    PythonKeywords,
    RewardKeyword,
    SFTKeywords,
    checked_keywords,
    in_keywords,
    takes,
)
from shoal.recipes._rows_in_memory import FOLDER_PREFIX, SUFFIX, save_rows
from shoal.recipes._run import Recipe, TrainConfig, load_config
from shoal.recipes._settings import settings_of
from shoal.recipes._sft import SFT

RECIPES = {recipe.name: recipe for recipe in (SFT, GRPO)}
"""The recipes that the command and a sweep's file can name."""


@dataclasses.dataclass(frozen=True)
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


@takes(GRPOKeywords)
def grpo(**keywords: Any) -> Run:
    """Train a causal language model on rewards for what it writes, and export it. It resumes and raises as `sft` does.

    The keywords are the flags of `shoal grpo`, with underscores. Give `model`, `data`, `reward` and `out`, here or in
    `config`. A reward may be any function, such as `lambda completions: [len(text) for text in completions]`.
    """
    if TYPE_CHECKING:
        _ = PythonKeywords(**keywords), RewardKeyword(**keywords), GRPOSettings(**keywords)
        _ = PromptConfig(**keywords), TrainConfig(**keywords)
    return run_recipe(GRPO, **keywords)


def run_recipe(recipe: Recipe, /, **keywords: Any) -> Run:
    """Run a recipe of your own. It takes the keywords of `sft`, and the settings that the recipe's config adds."""
    if not isinstance(recipe, Recipe):
        raise ConfigError(f"run_recipe takes a shoal.recipes.Recipe, not {recipe!r}.")
    settings = settings_of(recipe.config)
    reword = functools.partial(in_keywords, settings)
    try:
        given = checked_keywords(recipe.name, settings, keywords)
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
        result, model = launch(recipe, checked, Display(screen), callbacks=callbacks)
    return Run(**{field.name: getattr(result, field.name) for field in dataclasses.fields(Result)}, model=model)
