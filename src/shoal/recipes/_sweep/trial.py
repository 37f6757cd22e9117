"""Runs a sweep's file. Each trial is a recipe's driver, on this machine, whose run is in the trial's folder."""

import contextlib
import dataclasses
import functools
import logging
import os
from pathlib import Path
from typing import Any

from shoal import tune
from shoal._base import absolute
from shoal._lm import preload_modules
from shoal._runs import Callback, Checkpoint, Result, RunDirectory
from shoal.errors import ConfigError
from shoal.recipes._grpo import GRPODriver
from shoal.recipes._run import AnyJob, Driver, TrainConfig, cluster_for, data_warnings
from shoal.recipes._settings import build
from shoal.recipes._sft import SFTDriver
from shoal.recipes._sweep.file import CONFIGS, SweepFile
from shoal.recipes._sweep.inputs import Inputs, RecipeTuner
from shoal.train import PRELOAD
from shoal.tune import Space, SweepDirectory, Trainable

_DRIVERS: dict[str, type[Driver[Any, Any]]] = {"sft": SFTDriver, "grpo": GRPODriver}
_CHECKED_TRIALS = 100

_log = logging.getLogger("shoal")


def run_sweep(sweep: SweepFile, watcher: Callback, *, retry_failed: bool) -> tune.ResultGrid:
    folder = SweepDirectory(sweep.shared["out"]).path
    config = _first_valid(sweep)
    trial = functools.partial(_run_trial, sweep.recipe, sweep.shared, absolute("."), inputs := Inputs())
    preload = (__name__, *PRELOAD, *preload_modules(), "transformers.models.auto.tokenization_auto")
    with cluster_for(config) as cluster:
        tuner = RecipeTuner(
            Trainable(trial, {}, preload, trains=True),
            param_space=sweep.space,
            tune_config=sweep.tuning,
            run_config=tune.RunConfig(folder.name, folder.parent, [watcher, _DataWarnings(folder)], echo_logs=False),
            cluster=cluster,
        )
        tuner._resume_errored, tuner.inputs = retry_failed, inputs
        return tuner.fit()


def run_of(trial_folder: str) -> Path:
    return Path(trial_folder, "run")


def _first_valid(sweep: SweepFile) -> TrainConfig:
    """Settings that contradict each other in some trials fail those. If they do in all, nothing is started."""
    space, errors = Space(sweep.space), []
    for number in range(_CHECKED_TRIALS):
        try:
            config = build(
                CONFIGS[sweep.recipe], {}, space.config(space.draw(sweep.tuning.seed, number)) | sweep.shared
            )
            _DRIVERS[sweep.recipe]().locate(config)
        except ConfigError as error:
            errors.append(error)
        else:
            return config
    raise errors[0]


def _run_trial(recipe: str, shared: dict[str, Any], cwd: str, inputs: Inputs, settings: dict[str, Any]) -> None:
    os.chdir(cwd)  # on Ray, a process starts elsewhere
    out = run_of(tune.get_context().get_trial_dir())
    config, driver = build(CONFIGS[recipe], {}, settings | shared), _DRIVERS[recipe]()
    inputs.check(settings)
    model, driver.revision = inputs.base(config.model)
    driver.run(dataclasses.replace(config, model=model, out=str(out)), _Forwarding(out))


class _DataWarnings(Callback):
    """Repeats what the trials say of their data, once, since otherwise only their logs have it."""

    def __init__(self, sweep: Path) -> None:
        self._sweep = sweep
        self._trials: set[str] = set()
        self._said: set[str] = set()

    def on_report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        if (trial := metrics["trial_id"]) in self._trials:
            return
        self._trials.add(trial)
        for warning in data_warnings(RunDirectory(run_of(str(self._sweep / "trials" / trial)))):
            if warning not in self._said:
                self._said.add(warning)
                _log.warning("%s", warning)


class _Forwarding:
    """A run's watcher, which tells the sweep."""

    def __init__(self, run: Path) -> None:
        self._run = run

    def reading(self, path: Path, rows: int) -> None:
        pass

    def training(self, job: AnyJob) -> contextlib.AbstractContextManager[Callback]:
        return contextlib.nullcontext(tune.TuneReportCallback())

    def invite(self, text: str) -> None:
        pass

    def published(self, model: str) -> None:
        pass

    def already_finished(self, model: str) -> None:
        """The sweep was killed before it heard of that."""
        for row in Result.from_path(self._run)._history:
            tune.report(row)
