"""Writes a run's history, its events and its loop's checkpoints into the run directory, and tells the callbacks."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from shoal._base import JsonLines, write_atomically
from shoal._runs import (
    Checkpoint,
    CheckpointStore,
    EventLog,
    PublishedCheckpoint,
    RunDirectory,
    StagedFiles,
    WriteRetrier,
)
from shoal.train._config import RunConfig
from shoal.train._messages import Report, Saved
from shoal.train._rules import SaveRules


class Recorder(EventLog):
    def __init__(self, directory: RunDirectory, config: RunConfig, hurried: Callable[[], bool]) -> None:
        """Once `hurried` is true, no failed write is tried again."""
        super().__init__(directory.events, config.callbacks or ())
        self.directory = directory
        self.retrier = WriteRetrier(
            lambda text: self.log("checkpoint_failed", f"Cannot publish a checkpoint: {text}", True)
        )
        self.retrying = functools.partial(self.retrier.run, unless=hurried)
        self.history = JsonLines(directory.metrics)
        # For each row of the history, the loop step that reported it; -1 outside a loop and before a resume.
        self._steps = [-1] * len(self.history.rows)
        self.rows_at_entry = 0  # how many there were when the whole group last called the function
        self._parts: dict[tuple[int, int], list[Saved]] = {}  # of checkpoints that are not whole, by step and layout
        self.store = CheckpointStore(directory, config.checkpoint_config, self._on_damage)

    def begin(self) -> None:
        self.tell(lambda callback: callback.on_start(self.directory.location))
        self._tell_history()

    def append(self, report: Report) -> None:
        self.history.append(report.metrics)
        self._steps.append(-1 if report.step is None else report.step)

    def announce(self, metrics: dict[str, Any], checkpoint: Checkpoint | None = None) -> None:
        self.tell(lambda callback: callback.on_report(copy.deepcopy(metrics), checkpoint))

    def amend(self, step: int, metrics: dict[str, Any]) -> None:
        """Add to the row of a step, and give the callbacks that row again."""
        rows = list(self.history.rows)
        if not (rows and rows[-1].get("step") == step):  # The row was lost, or the step was another peer's.
            rows.append({"step": step})
            self._steps.append(-1)
        rows[-1] = rows[-1] | metrics
        self.history.replace(rows)
        self.announce(rows[-1])
        self._tell_history()

    def save_samples(self, name: str, data: bytes) -> None:
        with contextlib.suppress(OSError):  # A full disk must not end the run.
            self.directory.samples.mkdir(exist_ok=True)
            mode = self.directory.samples.stat().st_mode & 0o666  # They quote the data, which may be private.
            write_atomically(self.directory.samples / Path(name).name, data, mode)

    def save_loop(self, saved: Saved, rules: SaveRules) -> None:
        """Take one worker's shards. Once a checkpoint has them all, publish it, and tell the rules how that went."""
        step, key = saved.step, (saved.step, saved.shards.layout)
        repeated = [part for part in self._parts.get(key, ()) if set(part.shards.held) & set(saved.shards.held)]
        self.store.discard(_files(repeated))
        parts = self._parts[key] = [*(part for part in self._parts.get(key, ()) if part not in repeated), saved]
        if len({shard for part in parts for shard in part.shards.held}) < saved.shards.of:
            return
        del self._parts[key]
        self._drop_parts(before=step)
        latest, error, final = self.store.latest(of_loop=True), None, any(part.final for part in parts)
        if failed := [part for part in parts if part.files is None]:
            self.store.discard(_files(parts))
            error, final = failed[0].error, all(part.final for part in failed)
        elif latest is not None and step < (latest.manifest.step or 0):  # A leaving worker's slow save was overtaken.
            self.store.discard(_files(parts))
        else:
            error = self._publish_loop(step, parts, final=final)
        if error is None:
            rules.published(step)
            return
        self.log("checkpoint_failed", f"Step {step} was not saved. {error}", True, step=step)
        if final:
            rules.failed(step, error)

    def sweep(self, living: Collection[str]) -> None:
        """Remove what dead workers have staged, apart from the shards of checkpoints that may yet be whole."""
        self.store.sweep(living, {files.folder for parts in self._parts.values() for files in _files(parts)})

    def log_checkpoint(self, stored: PublishedCheckpoint, **fields: Any) -> None:
        location = self.directory.locate(stored.path)
        text = f"Saved {location}." if location == str(stored.path) else f"Saved {stored.path.name}. Uploading it."
        self.log("checkpoint", text, name=stored.path.name, **fields)

    def rewind(self, stored: PublishedCheckpoint | None) -> None:
        """Forget what a replay from this checkpoint, or from the start, is about to report again."""
        self._drop_parts()
        if stored is not None:
            kept = self.history.rows[: stored.manifest.history_rows]
        else:
            since_entry = zip(self.history.rows[self.rows_at_entry :], self._steps[self.rows_at_entry :], strict=True)
            kept = [row for row, step in since_entry if step < 0]
        if len(kept) != len(self.history.rows):
            self.history.replace(kept)
            self._tell_history()
        self._steps, self.rows_at_entry = [-1] * len(kept), 0

    def close(self) -> None:
        self._drop_parts()
        self.store.close()
        if warning := self.history.flush():
            self.log("storage_failed", warning, True)
        self.flush()

    def _publish_loop(self, step: int, parts: list[Saved], *, final: bool) -> str | None:
        """Returns the error, if it fails."""
        rows = len(self._steps)
        while rows and self._steps[rows - 1] >= step:  # The run has gone on meanwhile.
            rows -= 1
        first = max(rows - 1, 0)  # Its metrics are all that the last step reported, such as an evaluation.
        while first and self._steps[first - 1] == self._steps[first] >= 0:
            first -= 1
        self.history.flush()  # A resume from this checkpoint keeps those rows.
        try:
            stored = self.store.publish(
                _files(parts),
                f"step-{step:08d}",
                {name: value for row in self.history.rows[first:rows] for name, value in row.items()},
                step=step,
                history_rows=rows,
                troubled=any(part.troubled for part in parts),
                retrying=self.retrying if final else None,  # Otherwise steps are waiting for the controller.
            )
        except OSError as error:
            return f"Cannot publish it in {self.directory.checkpoints}: {error}."
        self.store.prune()
        self.log_checkpoint(stored, step=step)
        return None

    def _tell_history(self) -> None:
        reported = [stored for stored in self.store.stored if not stored.of_loop]
        kept = [(self.directory.checkpoint_at(stored.path), stored.manifest.metrics) for stored in reported]
        self.tell(lambda callback: callback.on_history(self.directory.location, self.history.rows, kept))

    def _drop_parts(self, before: float = math.inf) -> None:
        """Discard the checkpoints whose other shards were lost with a worker."""
        for key in [key for key in self._parts if key[0] < before]:
            self.store.discard(_files(self._parts.pop(key)))

    def _on_damage(self, name: str, damage: str) -> None:
        text = f"Checkpoint {name} is damaged: {damage}. It is now in damaged/; falling back to what came before it."
        self.log("checkpoint_damaged", text, True, name=name)


def _files(parts: Iterable[Saved]) -> list[StagedFiles]:
    return [part.files for part in parts if part.files is not None]
