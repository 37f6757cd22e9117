"""Reads a recipe's run, which may still be going: its settings, and which of its steps are kept."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shoal._base import JsonLines, expand, join_first, read_record
from shoal._data import Prompts, TokenizedRows, find_files, parse_source, stored_entries
from shoal._runs import LIBRARY_KINDS, RunDirectory, find_checkpoints, open_for_reading, url_of, value_of
from shoal.errors import ConfigError, RunDirectoryError
from shoal.recipes._parse_settings import parse_toml
from shoal.recipes._run import STOP_IDS, best_step, holds_step, read_run

_MARKS = ("status.json", "sweep.json")

_log = logging.getLogger("shoal")


def is_run(location: str) -> bool:
    return url_of(location) is not None or any((expand(location) / name).is_file() for name in _MARKS)


@contextlib.contextmanager
def open_run(location: str) -> Iterator["StoredRun"]:
    with open_for_reading(location) as directory:
        if (directory.path / "sweep.json").exists():
            raise RunDirectoryError(f"{location} is a sweep. Give one trial's run, as {location}/trials/ID/run.")
        directory.read_status()  # which refuses any other folder
        yield StoredRun(directory)


class StoredRun:
    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        if not directory.identity.exists():
            raise RunDirectoryError(f"{directory.location} has not begun to train a language model, so it has no step.")
        self.identity = read_run(directory)
        if self.identity.kind in LIBRARY_KINDS:
            raise RunDirectoryError(
                f"{directory.location} is {LIBRARY_KINDS[self.identity.kind]}, whose model only its own code can build."
            )
        self.settings = parse_toml(directory.config, "the run's")

    def fact(self, name: str, default: Any = None) -> Any:
        """A setting as the run was trained with it, whatever has since been written in its `config.toml`."""
        return self.identity.facts[name].value if name in self.identity.facts else default

    @property
    def exported_step(self) -> int | None:
        """That of `model/`, if this machine has it whole."""
        record = read_record(self.directory.model)
        is_here = record is not None and url_of(self.directory.location) is None
        return record.step if record and is_here and holds_step(self.directory.model, record.step) else None

    def checkpoints(self) -> dict[int, Any]:
        found = find_checkpoints(self.directory.checkpoints)[0]
        return {one.manifest.step: one for one in found if one.manifest.step is not None}

    def choose(self, step: str | None) -> int:
        """The number of a kept step. Raises if the one that is asked for is not kept."""
        where, kept = self.directory.location, sorted({*self.checkpoints(), *filter(None, [self.exported_step])})
        if not kept:
            fix = (
                "Wait for its first checkpoint, or stop it, which saves one."
                if self.directory.is_live()
                else "Resume it."
            )
            raise ConfigError(f"{where} has saved no step yet. {fix}")
        if step in (None, "last"):
            return kept[-1]
        choices = f"Those that are kept are {join_first(30, [*map(str, kept)])}."
        if step == "best":
            return self._best(kept, choices)
        if int(str(step)) not in kept:
            more = "A run keeps more with --checkpoint-every, --keep-checkpoints and --keep-best."
            raise ConfigError(f"{where} has not kept step {step}. {choices} {more}")
        return int(str(step))

    def stop_ids(self) -> list[int]:
        """Those that the run gives its own export. The first release recorded them only in its token cache."""
        if (recorded := self.fact(STOP_IDS)) is not None:
            return list(recorded)
        if self.identity.data:
            return list(self.identity.data[0].summary["stop_ids"])
        kind: Any = Prompts if self.identity.kind == "grpo" else TokenizedRows
        entries = stored_entries(kind, self.directory.path / ".tokens/train").values()
        return [token for rows in entries for token in rows.summary.stop_ids]

    def own_paths(self) -> list[Path]:
        """The run's directory and its data, which an export must leave out if they lie in the model's folder."""
        data = self.settings.get("data", [])
        texts = [*([data] if isinstance(data, str) else data), *filter(None, [self.settings.get("eval_data")])]
        paths = [self.directory.path]
        for text in map(str, texts):
            with contextlib.suppress(ConfigError):  # It has gone.
                if (source := parse_source(text)).kind in ("file", "glob", "folder"):
                    paths += [Path(source.location)] if source.kind == "folder" else find_files(source).files
        return paths

    def _best(self, kept: list[int], choices: str) -> int:
        where, history = self.directory.location, JsonLines(self.directory.metrics).rows
        usual = ("eval_reward", "max") if self.identity.kind == "grpo" else ("eval_loss", "min")
        metric, order = self.identity.best_by or usual
        # At a URL, a checkpoint may arrive before the metrics do.
        history += [one.manifest.metrics for one in self.checkpoints().values()]
        if (best := best_step(history, metric, order)) is None:
            raise ConfigError(
                f"{where} has evaluated no step, so none is the best. Give --step a number. {choices} "
                "To have a best step, train with --eval-data and --keep-best."
            )
        of_kept = best_step((row for row in history if row.get("step") in kept), metric, order)
        if of_kept is None or (of_kept[1] != best[1] and not self.settings.get("keep_best")):
            raise ConfigError(
                f"The best step of {where} is {best[0]}, with {metric} {best[1]:.4f}, and it is not kept. Give --step "
                f"a number. {choices} A run keeps its best step with --keep-best."
            )
        if of_kept[1] != best[1]:
            text = "Step %d has the best %s, but no checkpoint has it. The best that is kept is step %d."
            _log.warning(text, best[0], metric, of_kept[0])
        first = next((value for row in history if (value := value_of(row, f"initial_{metric}")) is not None), None)
        if first is not None and (first < of_kept[1] if order == "min" else first > of_kept[1]):
            text = "The model that the run began with was better than any step, with %s %.4f against %.4f."
            _log.warning(text, metric, first, of_kept[1])
        return of_kept[0]
