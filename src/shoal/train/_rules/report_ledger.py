"""Decides which ranks' reports make a checkpoint, and when that checkpoint is whole. It touches no file.

The n-th reports of all ranks make the n-th *round*. Workers do not say in advance whether they save files, so the
ledger learns that from what they do:

- Once any rank but 0 has given files, a round is whole only when every rank has reported.
- Until then, rank 0's files are published alone, after the others have had `_PATIENCE_S` to give theirs. If files come
  even later, the checkpoint is retracted and published again with them.
- If a rank dies before it is known whether it gives files, the checkpoints are *doubted*. They are used, unless the
  function then misses a file.
- Rank 0 often makes more reports than the others, since only its metrics count. So if it gives files at all, the
  others' files skip each round in which it gives none, and join its next.
- A round whose files still do not belong together is refused, and so is every later one.
"""

import itertools
import math
import re
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from shoal._runs import StagedFiles
from shoal.train._messages import Report

_PATIENCE_S = 2.0


@dataclass(eq=False)
class Round:
    number: int
    reports: dict[int, Report] = field(default_factory=dict)  # by rank: that of rank 0, and those with files

    @property
    def given(self) -> dict[int, Report]:
        """The reports with files."""
        return {rank: report for rank, report in sorted(self.reports.items()) if report.files is not None}

    @property
    def parts(self) -> list[StagedFiles]:
        return [report.files for report in self.given.values() if report.files is not None]

    def files(self, ranks: Iterable[int] | None = None) -> set[str]:
        """The names of the files that these ranks gave; by default, all of them."""
        return {name for part in self.parts if ranks is None or part.rank in ranks for name in part.files}

    @property
    def name(self) -> str | None:
        return next((report.name for _, report in sorted(self.reports.items()) if report.name), None)

    @property
    def metrics(self) -> dict[str, Any]:
        return self.reports[min(self.reports)].metrics


class Outcome(Struct):
    round: Round


class Publish(Outcome):
    absent: tuple[int, ...] = ()  # ranks that have given files before, and returned without a report in this round


class Refuse(Outcome):
    """The round's files do not make one checkpoint, so the run must fail."""

    why: str
    mixed: list[Round]  # These are published, but the ranks may have been out of step by then.


class Retract(Outcome):
    """Take the published checkpoint back, since another rank has files for it."""


class Discard(Outcome):
    """The generation has ended before the round was whole."""


class Announce(Outcome):
    """Tell the callbacks. These come in rank 0's order, each after its checkpoint is settled."""


class ReportLedger:
    def __init__(self, *, sharded: bool = False) -> None:
        self._sharded = sharded
        self._stopped_waiting = False  # A checkpoint has been published, so later ones do not wait for silent ranks.
        self._confirmed = False  # Every other rank has also reported in the round of such a checkpoint.
        self._rank_0_gives = False
        self._rank_0_files: set[str] = set()  # the names in its latest checkpoint
        self._rank_0_suffices = False  # In some round, every rank has reported and only rank 0 gave files.
        self._copies = False  # The ranks have given identical files, so any one rank's files are whole.
        self._refusal = ""
        self.doubted: list[Round] = []  # set by `close`: these are published, but a lost rank may have had a part
        self.begin(0)

    def begin(self, world_size: int) -> None:
        """Start a generation."""
        self._counts: list[float] = [0] * world_size  # each rank's latest round; infinite once it has returned
        self._tally = dict(Counter(self._counts))  # how many ranks have each count
        self._rounds: dict[int, Round] = {}  # those that a slower rank may still add to
        self._pending: dict[int, Round] = {}  # those with unpublished files
        self._provisional: list[Round] = []  # published before every rank had reported
        self._without_rank_0: list[Round] = []  # published before rank 0 had given any files
        self._skipped: set[int] = set()  # rounds that only rank 0 has a report in
        self._last_rounds: dict[int, float] = {}  # of the ranks that have returned
        self._ranks_with_files: set[int] = set()
        self._published: dict[int, Round] = {}
        self._unannounced: deque[Round] = deque()
        self._wait_until = math.inf
        self._latest: dict[int, list[Report]] = {}  # each rank's reports in its latest loop step

    @property
    def has_moved_on(self) -> bool:
        """Whether every rank is done with the checkpoint that the generation began with."""
        return 0 not in self._tally and not self._without_rank_0

    @property
    def rank_0_may_join(self) -> bool:
        """Whether the latest checkpoint is the first that lacks files of rank 0, which may be about to add its own."""
        return len(self._without_rank_0) == 1

    @property
    def undecided(self) -> bool:
        """Whether rank 0 has given files, and it is not yet known if the others take part."""
        return bool(self._pending) and not (self._sharded or self._stopped_waiting)

    def staging(self, rank: int) -> list[Outcome]:
        """The rank's next report has files."""
        early: list[Round] = []
        if rank == 0:
            early, self._without_rank_0 = self._without_rank_0, []
            self._rank_0_gives = len(self._counts) > 1  # a lone worker is also the last rank
        elif not self._sharded:
            early = [one for one in self._provisional if one.number > min(self._tally)]
            self._provisional, self._sharded = [], True
        for one in early:
            self._published.pop(one.number, None)
            self._pending[one.number] = self._rounds[one.number] = one
        return [Retract(one) for one in early]

    def report(self, rank: int, report: Report, now: float) -> list[Outcome]:
        self._count(rank, self._after(self._counts[rank]) if rank else self._counts[0] + 1)
        number = int(self._counts[rank])
        if report.step is not None:
            earlier = [one for one in self._latest.get(rank, ()) if one.step == report.step]
            self._latest[rank] = [*earlier, report]
        if rank == 0 or report.files is not None:
            one = self._rounds.setdefault(number, Round(number))
            one.reports[rank] = report
            if rank == 0:
                self._unannounced.append(one)
            if report.files is not None:
                report.files.rank = rank
                self._ranks_with_files.add(rank)
                if rank == 0:
                    self._rank_0_files = set(report.files.files)
                self._pending[number] = one
                self._wait_until = min(self._wait_until, now + _PATIENCE_S)
        elif not self._pending:
            return []
        return self.advance(now)

    def returned(self, rank: int) -> None:
        self._last_rounds[rank] = self._counts[rank]
        self._count(rank, math.inf)

    def advance(self, now: float) -> list[Outcome]:
        outcomes: list[Outcome] = []
        if self._pending or self._rounds:
            self._align()
            complete = min(self._tally)
            alone = not self._sharded and (self._stopped_waiting or now >= self._wait_until)
            for number in sorted(self._pending):
                if number <= complete or alone:
                    one = self._pending.pop(number)
                    outcomes.append(self._publish_or_refuse(one))
                    self._stopped_waiting |= len(self._counts) > 1
                    self._confirmed |= (answered := len(self._counts) > 1 and number <= complete)
                    self._rank_0_suffices |= answered and list(one.given) == [0]
                    if number > complete:
                        self._provisional.append(one)
            while self._rounds and (number := next(iter(self._rounds))) <= complete:
                del self._rounds[number]
        while self._unannounced and self._unannounced[0].number not in self._pending:
            outcomes.append(Announce(self._unannounced.popleft()))
        return outcomes

    def unrecorded(self) -> list[Report]:
        """Another rank's reports of the last committed step, in place of those that rank 0 did not live to make."""
        step = max((reports[0].step or 0 for reports in self._latest.values()), default=None)
        of_step = {rank: reports for rank, reports in sorted(self._latest.items()) if reports[0].step == step}
        return max(of_step.values(), key=len, default=[])[len(of_step.get(0, ())) :]

    def close(self, lost: frozenset[int]) -> list[Outcome]:
        """Settle what is left when a generation ends."""
        outcomes: list[Outcome] = []
        self._align()
        for number, one in sorted(self._pending.items()):
            # If a rank died before rank 0's first and only checkpoint, it may have had a part in it.
            doubtful = len(self._pending) == 1 and any(rank and self._counts[rank] < number for rank in lost)
            whole = number <= min(self._tally) or not (self._sharded or doubtful)
            outcomes.append(self._publish_or_refuse(one) if whole else Discard(one))
        silent_after = min((self._counts[rank] for rank in lost if rank), default=math.inf)
        doubted = [] if self._confirmed else [one for one in self._provisional if one.number > silent_after]
        self.doubted = doubted + self._without_rank_0
        outcomes += [Announce(one) for one in self._unannounced]
        self.begin(0)
        return outcomes

    def _align(self) -> None:
        """Move the other ranks' files to the next round, from each round in which rank 0 has given none."""
        made = self._last_rounds.get(0, self._counts[0]) if self._rank_0_gives and self._counts else 0
        while surplus := [number for number, one in self._pending.items() if number <= made and self._awaits_0(one)]:
            self._skipped.add(first := min(surplus))
            for rank, count in enumerate(self._counts):
                if rank and count >= first:
                    self._count(rank, self._after(count))
                if rank and self._last_rounds.get(rank, 0) >= first:
                    self._last_rounds[rank] = self._after(self._last_rounds[rank])
            for number in sorted((number for number in self._pending if number >= first), reverse=True):
                source, later = self._pending[number], int(self._after(number))
                if moved := {rank: source.reports.pop(rank) for rank in source.given if rank}:
                    self._pending[later] = self._rounds.setdefault(later, Round(later))
                    self._pending[later].reports.update(moved)
                if not source.given:
                    del self._pending[number]

    def _awaits_0(self, one: Round) -> bool:
        """Whether the round lacks files of rank 0. It does not where the ranks take turns to give the same ones."""
        return 0 not in one.given and not (self._rank_0_suffices and self._has_files_of_0(one))

    def _has_files_of_0(self, one: Round) -> bool:
        return bool(self._rank_0_files) and self._rank_0_files <= one.files()

    def _after(self, number: float) -> float:
        """The next round for any rank but 0."""
        number += 1
        while number in self._skipped:
            number += 1
        return number

    def _publish_or_refuse(self, one: Round) -> Publish | Refuse:
        """Decide about a round that no rank will add to, as far as is known."""
        first, *others = one.parts
        self._copies |= bool(others) and all(part.files == first.files for part in others)
        absent = tuple(
            sorted(rank for rank in self._ranks_with_files if self._last_rounds.get(rank, math.inf) < one.number)
        )
        self._refusal = self._refusal or self._mismatch(one) or self._gap(one, absent)
        if self._refusal:
            doubted = itertools.dropwhile(
                lambda old: old.given.keys() == self._ranks_with_files, self._published.values()
            )
            return Refuse(one, self._refusal, [old for old in doubted if len(old.given) > 1])
        if 0 not in one.given and not self._rank_0_gives:
            self._without_rank_0.append(one)
        self._published[one.number] = one
        return Publish(one, () if self._copies else absent)

    def _mismatch(self, one: Round) -> str:
        """Why the round's files cannot be from one report. Empty if they can."""
        given = {} if self._copies else one.given
        names = {rank: report.name for rank, report in given.items() if report.name}
        steps = {rank: report.step for rank, report in given.items()}
        epochs = {rank: epoch for rank, report in given.items() if type(epoch := report.metrics.get("epoch")) is int}
        for kind, values in (("names", names), ("steps", steps), ("epochs", epochs)):
            if len(set(values.values())) > 1:
                return f"they have different {kind}: {_by_rank(values)}"
        return ""

    def _gap(self, one: Round, absent: tuple[int, ...]) -> str:
        """Whose files the round lacks. Empty if it lacks none."""
        given = one.given
        if self._rank_0_gives and 0 not in given and not self._has_files_of_0(one):
            return f"rank {min(given)} gave files after rank 0's last report"
        for rank in absent:
            joint = next((old for old in reversed(self._published.values()) if rank in old.given), Round(0))
            usual = joint.files(given)
            # Unless these ranks repeat their parts of that checkpoint, this is another kind, such as a final model.
            if usual and joint.files([rank]) - usual and _without_numbers(usual) <= _without_numbers(one.files()):
                return f"rank {rank} returned without giving its part"
        return ""

    def _count(self, rank: int, count: float) -> None:
        before, self._counts[rank] = self._counts[rank], count
        self._tally[count] = self._tally.get(count, 0) + 1
        if left := self._tally.pop(before) - 1:
            self._tally[before] = left


def _without_numbers(names: set[str]) -> set[str]:
    return {re.sub(r"\d+", "0", name) for name in names}


def _by_rank(values: Mapping[int, object]) -> str:
    """Each value once, with the first rank that has it."""
    ranks = {value: rank for rank, value in reversed(list(values.items()))}
    return ", ".join(f"{value!r} on rank {rank}" for value, rank in sorted(ranks.items(), key=lambda pair: pair[1]))
