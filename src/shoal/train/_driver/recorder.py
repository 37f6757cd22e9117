"""Writes what a run produces (history, events, checkpoints) into its directory, and tells the callbacks."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shoal._base import JsonLines, write_atomically
from shoal._runs import Callback, CheckpointConfig, CheckpointStore, EventLog, Retrier, RunDirectory, Stored, patience_s
from shoal.errors import CheckpointError, ShoalError, UsageError
from shoal.train._messages import Saved
from shoal.train._rules import Announce, Discard, Doubt, Outcome, Publish, Record, Refuse, Retract, Round

_SAME_REPORTS = (
    "Call report() on every rank for every checkpoint, with the same checkpoint_dir_name. "
    "Only rank 0 may make further reports, without files. "
    "If rank 0 gives files at all, let it give some to every checkpoint."
)


class LoopSave(NamedTuple):
    """How the saving of a loop's step has come out. An error is `final` if another attempt would not help."""

    step: int
    error: str | None = None
    final: bool = False


class Recorder(EventLog):
    def __init__(
        self,
        directory: RunDirectory,
        config: CheckpointConfig,
        callbacks: Sequence[Callback],
        hurried: Callable[[], bool],
    ) -> None:
        """Once `hurried` is true, no failed write is tried again."""
        super().__init__(directory.events, callbacks)
        self._directory = directory
        self.error: ShoalError | None = None
        """Why a reported checkpoint could not be published. The run then fails."""
        retrier = Retrier(
            patience_s(),
            lambda text: self.log("checkpoint_failed", f"Cannot publish a checkpoint: {text}", True),
        )
        self._retrying = functools.partial(retrier.run, unless=hurried)
        self.history = JsonLines(directory.metrics)
        # For each row of the history, the loop step that reported it; -1 outside a loop and before a resume.
        self._steps = [-1] * len(self.history.rows)
        self._entered_at = 0
        self._published: dict[Round, Stored] = {}
        self._gone: set[str] = set()  # staged folders that were pruned before they could be retracted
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
                case Publish(one, absent) if self._gone.isdisjoint(part.folder for part in one.parts):
                    published |= self._publish(one, absent)
                case Refuse(one, why, mixed):
                    self.store.keep_refused(one.parts)
                    for old in [old for old in mixed if old in self._published]:
                        self.store.reject(self._published.pop(old), "it may mix the files of different reports")
                    text = f"The ranks' reports do not make one checkpoint: {why}. {_SAME_REPORTS}"
                    self._refuse(UsageError(f"{text} The files that they gave are in the run's damaged/ folder."))
                case Publish(one) | Discard(one):
                    self.store.discard(one.parts)
                case Retract(one):
                    stored = self._published.pop(one, None)
                    if stored is None or not self.store.retract(stored, one.parts):
                        self._gone.update(part.folder for part in one.parts)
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

    def save_loop(self, saved: Saved) -> LoopSave | None:
        """Publish the checkpoint, once all its pieces have come. Until then, return None."""
        step, key = saved.step, (saved.step, saved.shards.layout)
        repeated = [part for part in self._parts.get(key, ()) if set(part.shards.held) & set(saved.shards.held)]
        self.store.discard([part.files for part in repeated if part.files is not None])
        parts = self._parts[key] = [*(part for part in self._parts.get(key, ()) if part not in repeated), saved]
        if len({shard for part in parts for shard in part.shards.held}) < saved.shards.of:
            return None
        del self._parts[key]
        self._drop_parts(before=step)
        latest = self.store.latest(of_loop=True)
        overtaken = latest is not None and step < (latest.manifest.step or 0)  # as a leaving worker's slow save may be
        if (failed := [part for part in parts if part.files is None]) or overtaken:
            self.store.discard([part.files for part in parts if part.files is not None])
            outcome = LoopSave(step, failed[0].error, all(part.final for part in failed)) if failed else LoopSave(step)
        else:
            outcome = self._publish_loop(step, parts)
        if outcome.error is not None:
            self.log("checkpoint_failed", f"Step {step} was not saved. {outcome.error}", True, step=step)
        return outcome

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

    def awaiting_shards(self) -> set[str]:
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
        if warning := self.history.flush():
            self.log("storage_failed", warning, True)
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
        self.tell(lambda callback: callback.on_history(self._directory.location, self.history.rows, kept))

    def _drop_parts(self, before: float = math.inf) -> None:
        """Their other pieces were lost with a worker."""
        for key in [key for key in self._parts if key[0] < before]:
            self.store.discard([part.files for part in self._parts.pop(key) if part.files is not None])

    def _publish_loop(self, step: int, parts: list[Saved]) -> LoopSave:
        rows, final = len(self._steps), any(part.final for part in parts)
        while rows and self._steps[rows - 1] >= step:  # the run has gone on meanwhile
            rows -= 1
        self.history.flush()  # a resume from this checkpoint keeps those rows
        try:
            stored = self.store.publish(
                [part.files for part in parts if part.files is not None],
                f"step-{step:08d}",
                self._metrics_before(rows),
                step=step,
                history_rows=rows,
                troubled=any(part.troubled for part in parts),
                retrying=self._retrying if final else None,  # else steps are waiting for the controller
            )
        except OSError as error:
            return LoopSave(step, f"Cannot publish it in {self._directory.checkpoints}: {error}.", final)
        self.store.prune()
        self.log("checkpoint", self._saved(stored), name=stored.path.name, step=step)
        return LoopSave(step)

    def _publish(self, one: Round, absent: Sequence[int]) -> bool:
        try:
            stored = self._published[one] = self.store.publish(
                one.parts, one.name, one.metrics, retrying=self._retrying
            )
        except OSError as error:
            self._refuse(CheckpointError(f"A reported checkpoint was not saved: {error}. Earlier ones are whole."))
            return False
        self.log("checkpoint", self._saved(stored), name=stored.path.name)
        if absent:
            text = f"{stored.path.name} has no files of rank {absent[0]}, which had returned. {_SAME_REPORTS}"
            self.log("checkpoint_partial", text, True, name=stored.path.name)
        return True

    def _refuse(self, error: ShoalError) -> None:
        if self.error is None:
            self.error = error
            self.log("checkpoint_failed", str(error), True)

    def _saved(self, stored: Stored) -> str:
        location = self._directory.locate(stored.path)
        return f"Saved {location}." if location == str(stored.path) else f"Saved {stored.path.name}. Uploading it."

    def _announce(self, one: Round) -> None:
        checkpoint = self._directory.checkpoint_at(self._published[one].path) if one in self._published else None
        self.tell(lambda callback: callback.on_report(copy.deepcopy(one.metrics), checkpoint))

    def _on_damage(self, name: str, damage: str) -> None:
        text = f"Checkpoint {name} is damaged: {damage}. It is now in damaged/; falling back to what came before it."
        self.log("checkpoint_damaged", text, True, name=name)
