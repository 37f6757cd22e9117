"""The driver's side of `report()`: it does what the report ledger decides, and then lets the workers go on."""

from collections.abc import Callable, Sequence

from shoal._runs import PublishedCheckpoint
from shoal.errors import CheckpointError, ShoalError, UsageError
from shoal.train import _messages as m
from shoal.train import _rules as rules
from shoal.train._driver.rank_hooks import RankHooks
from shoal.train._driver.recorder import Recorder

_HOLD_S = 5.0  # how long a rank waits in `report` for the others, at the most
_SAME_REPORTS = (
    "Call report() on every rank for every checkpoint, with the same checkpoint_dir_name. "
    "Only rank 0 may make further reports, without files. "
    "If rank 0 gives files at all, let it give some to every checkpoint."
)


class Reports:
    def __init__(
        self, recorder: Recorder, coordinator: rules.Coordinator, send: Callable[..., None], hooks: RankHooks
    ) -> None:
        self._hooks = hooks
        self._recorder, self._store, self._directory = recorder, recorder.store, recorder.directory
        self._coordinator, self._group, self._send = coordinator, coordinator.group, send
        latest = self._store.latest(of_loop=False)
        self.ledger = rules.ReportLedger(sharded=latest is not None and latest.manifest.ranks > 1)
        self.error: ShoalError | None = None  # why a reported checkpoint could not be published. The run then fails.
        self._held: dict[str, tuple[float, bool]] = {}  # who waits in `report`, until when, and whether it gave files
        self._published: dict[rules.Round, PublishedCheckpoint] = {}
        self._pruned: set[str] = set()  # staged folders that were pruned before they could be retracted
        self._doubted: list[PublishedCheckpoint] = []

    def add(self, worker: str, rank: int | None, report: m.Report) -> None:
        if rank == 0:
            self._recorder.append(report)
        if rank is not None:
            self._hooks.reported(rank, report.metrics)
            if outcomes := self.ledger.report(rank, report, self._group.now):
                self.settle(outcomes)
        elif report.files is not None:  # A newcomer's set-up repeats what the members have reported.
            self._store.discard([report.files])
        if report.waits:
            uploads = rank is not None and report.files is not None
            self._held[worker] = self._group.now + (0 if report.files is None else _HOLD_S), uploads

    def settle(self, outcomes: list[rules.Outcome]) -> None:
        if self._store.in_use is not None and self.ledger.has_moved_on:
            self._store.in_use = None
        if self._carry_out(outcomes):
            self._coordinator.checkpointed(whole=not self.ledger.rank_0_may_join)

    def release_workers(self) -> None:
        """Let `report` return, unless its checkpoint may not count yet, or is to end the generation."""
        undecided = self.ledger.undecided and self._group.phase is rules.Phase.PLAIN
        hold = bool(self._held) and (undecided or self._coordinator.awaits_checkpoint)
        for name, (until, uploads) in list(self._held.items()):
            uploading = uploads and self._directory.storing  # Its files have not reached the URL yet.
            if hold or uploading:
                self._group.progress.at = self._group.now  # The wait is the driver's doing, and no hang.
            if not uploading and (not hold or self._group.now >= until):
                del self._held[name]
                self._send(name, m.Proceed())

    def function_entered(self) -> None:
        """The whole group is about to call the function."""
        self._published, self._pruned = {}, set()
        self._recorder.rows_at_entry = len(self._recorder.history.rows)

    def close_generation(self, lost: frozenset[int]) -> None:
        unrecorded = self.ledger.unrecorded() if 0 in lost else []
        self._carry_out(self.ledger.close(lost))
        self._hooks.begin(0)
        if self.ledger.doubted:
            self._doubted = [self._published[one] for one in self.ledger.doubted if one in self._published]
            self._coordinator.failures.doubts_checkpoint = True
        for report in unrecorded:
            self._recorder.append(report)
            self._recorder.announce(report.metrics)

    def reject_doubted(self) -> None:
        for stored in self._doubted:
            self._store.reject(stored, "the function missed a file, which a lost rank may have been about to add")

    def _carry_out(self, outcomes: Sequence[rules.Outcome]) -> bool:
        """Returns whether a checkpoint was published."""
        published = False
        for outcome in outcomes:
            match outcome:
                case rules.Publish(one, absent) if self._pruned.isdisjoint(part.folder for part in one.parts):
                    published |= self._publish(one, absent)
                case rules.Refuse(one, why, mixed):
                    self._store.keep_refused(one.parts)
                    for old in [old for old in mixed if old in self._published]:
                        self._store.reject(self._published.pop(old), "it may mix the files of different reports")
                    text = f"The ranks' reports do not make one checkpoint: {why}. {_SAME_REPORTS}"
                    self._fail(UsageError(f"{text} The files that they gave are in the run's damaged/ folder."))
                case rules.Publish(one) | rules.Discard(one):
                    self._store.discard(one.parts)
                case rules.Retract(one):
                    stored = self._published.pop(one, None)
                    if stored is None or not self._store.retract(stored, one.parts):
                        self._pruned.update(part.folder for part in one.parts)
                case rules.Announce(one):
                    stored = self._published.get(one)
                    checkpoint = None if stored is None else self._directory.checkpoint_at(stored.path)
                    self._recorder.announce(one.metrics, checkpoint)
                    self._hooks.settled(checkpoint)
                    if published:
                        self._store.prune()  # Not sooner, since a callback may want to read its checkpoint.
        if published:
            self._store.prune()
        return published

    def _publish(self, one: rules.Round, absent: Sequence[int]) -> bool:
        try:
            stored = self._store.publish(one.parts, one.name, one.metrics, retrying=self._recorder.retrying)
        except OSError as error:
            self._fail(CheckpointError(f"A reported checkpoint was not saved: {error}. Earlier ones are whole."))
            return False
        self._published[one] = stored
        self._recorder.log_checkpoint(stored)
        if absent:
            text = f"{stored.path.name} has no files of rank {absent[0]}, which had returned. {_SAME_REPORTS}"
            self._recorder.log("checkpoint_partial", text, True, name=stored.path.name)
        return True

    def _fail(self, error: ShoalError) -> None:
        if self.error is None:
            self.error = error
            self._recorder.log("checkpoint_failed", str(error), True)
