"""Runs a sweep's file. Each trial is a recipe's driver, on this machine, whose run is in the trial's folder."""

import functools
import logging
import os
from pathlib import Path
from typing import Any

from shoal import tune
from shoal._base import Screen, absolute
from shoal._lm import preload_modules
from shoal._runs import Callback, Checkpoint, RunDirectory
from shoal.errors import ConfigError
from shoal.recipes._progress import Display
from shoal.recipes._run import Recipe, TrainConfig, cluster_for, data_warnings, launch, load_config
from shoal.recipes._sweep.file import SweepFile
from shoal.recipes._sweep.inputs import Inputs
from shoal.train import PRELOAD
from shoal.tune import Space, SweepDirectory, SweepSpec, TrialFunction, fit_sweep

_CHECKED_TRIALS = 100

_log = logging.getLogger("shoal")


def run_sweep(sweep: SweepFile, watcher: Callback, *, retry_failed: bool) -> tune.ResultGrid:
    directory, config = SweepDirectory(sweep.shared["out"]), _first_valid(sweep)
    trial = functools.partial(_run_trial, sweep.recipe, sweep.shared, absolute("."), inputs := Inputs())
    preload = (__name__, *PRELOAD, *preload_modules(), "transformers.models.auto.tokenization_auto")
    callbacks = [watcher, _DataWarnings(directory)]
    run_config = tune.RunConfig(directory.path.name, directory.path.parent, callbacks, echo_logs=False)
    with cluster_for(config) as cluster:
        parts = TrialFunction(trial, {}, preload, trains=True), Space(sweep.space), sweep.tuning, run_config, cluster
        return fit_sweep(SweepSpec(*parts, resume_errored=retry_failed, edit_resume_check=inputs.edit_resume_check))


def run_of(trial_folder: str | Path) -> Path:
    return Path(trial_folder, "run")


def _first_valid(sweep: SweepFile) -> TrainConfig:
    """The first trial's config that is valid. Invalid ones fail only their own trials, unless all are invalid."""
    space, errors = Space(sweep.space), []
    for number in range(_CHECKED_TRIALS):
        try:
            settings = space.config(space.draw(sweep.tuning.seed, number)) | sweep.shared
            config = load_config(sweep.recipe.config, None, settings)
            sweep.recipe.setup.locate(config)
            return config
        except ConfigError as error:
            errors.append(error)
    raise errors[0]


def _run_trial(recipe: Recipe, shared: dict[str, Any], cwd: str, inputs: Inputs, settings: dict[str, Any]) -> None:
    os.chdir(cwd)  # on Ray, a process starts elsewhere
    inputs.check(settings)
    model, revision = inputs.base(settings["model"])
    pinned = {name: one for name, one in inputs.revisions.items() if name != model} | (
        {model: revision} if revision else {}
    )
    out = run_of(tune.get_context().get_trial_dir())
    config = load_config(recipe.config, None, settings | shared | {"model": model, "out": out})
    display = Display(Screen(quiet=True))
    result, _ = launch(recipe, config, display, [tune.TuneReportCallback()], pinned)
    if not display.has_started:  # The sweep was killed before it learnt that this trial had finished.
        for row in result.history:
            tune.report(row)


class _DataWarnings(Callback):
    """Logs each of the trials' warnings about their data once, since otherwise only their own logs have them."""

    def __init__(self, sweep: SweepDirectory) -> None:
        self._sweep = sweep
        self._trials: set[str] = set()
        self._said: set[str] = set()

    def on_report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        if (trial := metrics["trial_id"]) in self._trials:
            return
        self._trials.add(trial)
        for warning in data_warnings(RunDirectory(run_of(self._sweep.folder_of(trial)))):
            if warning not in self._said:
                self._said.add(warning)
                _log.warning("%s", warning)
