"""Writes a run's `config.toml`, which holds only settings that the run has used."""

import tomllib
from typing import Any

from shoal._base import write_atomically
from shoal._runs import Callback, Checkpoint, RunDirectory
from shoal.errors import RunDirectoryError
from shoal.recipes._parse_settings import flag, to_toml
from shoal.recipes._run.config import TrainConfig
from shoal.recipes._run.job import Job

_EVALUATION_SETTINGS = ("eval_data", "eval_temperature")


class RecordedConfig(Callback):
    """A new run's file is written at once. After that, settings replace those in it only when a step has used them."""

    def __init__(self, job: Job, directory: RunDirectory, given: TrainConfig) -> None:
        self._start, self._directory = job.start, directory
        self._used = job.config.recorded()
        # These were worked out from the other settings. The device is not one of them: the machine decides it.
        left_open = [name for name, value in vars(given).items() if value in (None, "auto") and name != "device"]
        self._derived = {name: self._used[name] for name in left_open if self._used.get(name) not in (None, "auto")}
        self._is_current = not (job.start and directory.config.exists())
        if self._is_current:
            try:
                write_atomically(directory.config, to_toml(self._used, self._derived))
            except OSError as error:
                raise RunDirectoryError(f"Cannot write in {directory.path}: {error.strerror}.") from error

    def on_report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        if self._is_current:
            return
        try:
            before = tomllib.loads(self._directory.config.read_text(encoding="utf-8"))
            before.pop("format_version", None)
            derived = before.pop("derived", {})
        except (OSError, ValueError):  # An edit has broken the file.
            before, derived = self._used, self._derived
        if metrics["step"] > self._start:
            self._is_current, settings, derived = True, self._used, self._derived
        else:  # it has only evaluated the step that it resumed from
            settings = before | {name: self._used[name] for name in _EVALUATION_SETTINGS if name in self._used}
        if changes := _changes(before, settings):  # so the events keep the values that earlier steps used
            self._directory.tell("settings_changed", f"After step {self._start}, {'; '.join(changes)}.", False)
        try:
            write_atomically(self._directory.config, to_toml(settings, derived))
        except OSError as error:
            text = f"config.toml still has the earlier settings, since it cannot be written: {error.strerror}."
            self._directory.tell("storage_failed", text, True)


def _changes(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    pairs = {name: (before.get(name), after.get(name)) for name in before | after}
    shown = {name: ["not given" if one in (None, []) else one for one in pair] for name, pair in pairs.items()}
    return [f"{flag(name)} is {now}, and was {was}" for name, (was, now) in shown.items() if was != now]
