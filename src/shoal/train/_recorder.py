"""Writes what a run produces (history, events, checkpoints) into its directory, and tells the callbacks."""

import contextlib
import copy
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoal._base.files import write_atomically
from shoal._base.json_lines import JsonLines
from shoal.train._callback import Callback
from shoal.train._config import CheckpointConfig
from shoal.train._directory import RunDirectory
from shoal.train._events import EventLog
from shoal.train._messages import Saved
from shoal.train._reports import Announce, Discard, Doubt, Outcome, Publish, Record, Retract, Round
from shoal.train._store import CheckpointStore, Stored


class Recorder(EventLog):
    def __init__(self, directory: RunDirectory, config: CheckpointConfig, callbacks: Sequence[Callback]) -> None:
        super().__init__(directory.events, callbacks)
        self._directory = directory
        self.history = JsonLines(directory.metrics)
        # For each row of the history, the loop step that reported it; -1 outside a loop and before a resume.
        self._steps = [-1] * len(self.history.rows)
        self._entered_at = 0
        self._published: dict[Round, Stored] = {}
        self._gone: set[Round] = set()
        self._doubted: list[Stored] = []
        self._parts: dict[tuple[int, int], list[Saved]] = {}  # by step and layout
        self.store = CheckpointStore(directory, config, self._on_damage)

    def begin(self) -> None:
        self.tell(lambda callback: callback.on_start(self._directory.location))
        self._tell_history()

    def carry_out(self, outcomes: Sequence[Outcome]) -> bool:
        """Returns whether a checkpoint was published."""
        published = False
        for outcome in outcomes:
            match outcome:
                case Record(report):
                    self.history.append(report.metrics)
                    self._steps.append(-1 if report.step is None else report.step)
                case Publish(one) if one not in self._gone:
                    published |= self._publish(one)
                case Publish(one) | Discard(one):
                    self.store.discard(one.parts)
                case Retract(one):
                    stored = self._published.pop(one, None)
                    if stored is None or not self.store.retract(stored, one.parts):
                        self._gone.add(one)
                case Doubt(rounds):
                    self._doubted = [self._published[one] for one in rounds if one in self._published]
                case Announce(one):
                    self._announce(one)
            if published and isinstance(outcome, Announce):
                self.store.prune()  # not before: a callback may want to read its checkpoint
        if published:
            self.store.prune()
        return published

    def reject_doubted(self) -> None:
        for stored in self._doubted:
            self.store.reject(stored, "the function missed a file, which a lost rank may have been about to add")

    def save_loop(self, saved: Saved) -> None:
        """Publish the checkpoint, once all its pieces have come."""
        parts = self._parts.setdefault(key := (saved.step, saved.pieces.layout), [])
        parts.append(saved)
        if len({piece for part in parts for piece in part.pieces.held}) < saved.pieces.of:
            return
        del self._parts[key]
        self._drop_parts(before=saved.step)
        files = [part.files for part in parts if part.files is not None]
        error, latest = next((part.error for part in parts if part.error), None), self.store.latest(of_loop=True)
        # A leaving worker's slow save may have been overtaken.
        if len(files) < len(parts) or (latest is not None and saved.step < (latest.manifest.step or 0)):
            self.store.discard(files)
        else:
            rows = len(self._steps)
            while rows and self._steps[rows - 1] >= saved.step:  # the run has gone on meanwhile
                rows -= 1
            metrics = self._metrics_before(rows)
            try:
                stored = self.store.publish(
                    files, f"step-{saved.step:08d}", metrics, step=saved.step, history_rows=rows
                )
            except OSError as problem:
                error = str(problem)
            else:
                self.store.prune()
                self.log("checkpoint", self._saved(stored), name=stored.path.name, step=saved.step)
        if error is not None:
            self.log("checkpoint_failed", f"Step {saved.step} was not saved. {error}", True, step=saved.step)

    def amend(self, step: int, metrics: dict[str, Any]) -> None:
        """Add to the line of a step, and give the callbacks that line again."""
        rows = list(self.history.rows)
        if not (rows and rows[-1].get("step") == step):  # the line was lost, or the step was another peer's
            rows.append({"step": step})
            self._steps.append(-1)
        rows[-1] = row = rows[-1] | metrics
        self.history.replace(rows)
        self.tell(lambda callback: callback.on_report(copy.deepcopy(row), None))
        self._tell_history()

    def save_samples(self, name: str, data: bytes) -> None:
        with contextlib.suppress(OSError):  # a full disk must not end the run
            self._directory.samples.mkdir(exist_ok=True)
            mode = self._directory.samples.stat().st_mode & 0o666  # they quote the data, which may be private
            write_atomically(self._directory.samples / Path(name).name, data, mode)

    def awaiting_pieces(self) -> set[str]:
        """The staged folders of checkpoints that are not whole yet."""
        return {part.files.folder for parts in self._parts.values() for part in parts if part.files is not None}

    def entered(self) -> None:
        """The whole group is about to call the function."""
        self._entered_at = len(self._steps)
        self._published, self._gone = {}, set()

    def rewind(self, stored: Stored | None) -> None:
        """Forget what a replay from this checkpoint, or from the start, is about to report again."""
        self._drop_parts()
        if stored is not None:
            kept = self.history.rows[: stored.manifest.history_rows]
        else:
            since_entry = zip(self.history.rows[self._entered_at :], self._steps[self._entered_at :], strict=True)
            kept = [row for row, step in since_entry if step < 0]
        if len(kept) != len(self.history.rows):
            self.history.replace(kept)
            self._tell_history()
        self._steps, self._entered_at = [-1] * len(kept), 0

    def close(self) -> None:
        self._drop_parts()
        self.store.close()
        self.history.flush()
        self.flush()

    def _metrics_before(self, rows: int) -> dict[str, Any]:
        """The last of that many rows, with whatever else its step reported, such as an evaluation."""
        first = max(rows - 1, 0)
        while first and self._steps[first - 1] == self._steps[first] >= 0:
            first -= 1
        return {name: value for row in self.history.rows[first:rows] for name, value in row.items()}

    def _tell_history(self) -> None:
        reported = [stored for stored in self.store.stored if not stored.of_loop]
        kept = [(self._directory.checkpoint_at(stored.path), stored.manifest.metrics) for stored in reported]
        self.tell(lambda callback: callback._on_history(self._directory.location, self.history.rows, kept))

    def _drop_parts(self, before: float = math.inf) -> None:
        """Their other pieces were lost with a worker."""
        for key in [key for key in self._parts if key[0] < before]:
            self.store.discard([part.files for part in self._parts.pop(key) if part.files is not None])

    def _publish(self, one: Round) -> bool:
        try:
            stored = self._published[one] = self.store.publish(one.parts, one.name, one.metrics)
        except OSError as error:
            self.log("checkpoint_failed", f"A reported checkpoint was not saved: {error}", True)
            return False
        self.log("checkpoint", self._saved(stored), name=stored.path.name)
        return True

    def _saved(self, stored: Stored) -> str:
        location = self._directory.locate(stored.path)
        return f"Saved {location}." if location == str(stored.path) else f"Saved {stored.path.name}. Uploading it."

    def _announce(self, one: Round) -> None:
        checkpoint = self._directory.checkpoint_at(self._published[one].path) if one in self._published else None
        self.tell(lambda callback: callback.on_report(copy.deepcopy(one.metrics), checkpoint))

    def _on_damage(self, name: str, damage: str) -> None:
        text = f"Checkpoint {name} is damaged: {damage}. It is now in damaged/; falling back to what came before it."
        self.log("checkpoint_damaged", text, True, name=name)
