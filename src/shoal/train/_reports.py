"""Decides which ranks' reports make a checkpoint, and when it is whole. It touches no file.

The n-th reports of a generation's ranks are one round. No worker says in advance whether it will take part,
so the ledger learns. Once any rank but 0 has given files, a round needs every rank. Until then, rank 0's files
stand alone, after the others have had `_PATIENCE_S` to speak up; files that come even later take it back. If a
rank dies with that still unknown, the checkpoints are doubted: they stand unless the function misses a file.
"""

import math
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

from shoal.train._messages import Report
from shoal.train._staging import Staged

_PATIENCE_S = 2.0


@dataclass(eq=False)
class Round:
    number: int
    reports: dict[int, Report] = field(default_factory=dict)
    """By rank: that of rank 0, and those with files."""

    @property
    def parts(self) -> list[Staged]:
        return [report.files for _, report in sorted(self.reports.items()) if report.files is not None]

    @property
    def name(self) -> str | None:
        return next((report.name for _, report in sorted(self.reports.items()) if report.name), None)

    @property
    def metrics(self) -> dict[str, Any]:
        return self.reports[min(self.reports)].metrics


@dataclass(frozen=True)
class Record:
    """Add to the history."""

    report: Report


@dataclass(frozen=True)
class Publish:
    round: Round


@dataclass(frozen=True)
class Retract:
    round: Round


@dataclass(frozen=True)
class Discard:
    round: Round


@dataclass(frozen=True)
class Doubt:
    """These are published, but a lost rank may have had a part in them."""

    rounds: list[Round]


@dataclass(frozen=True)
class Announce:
    """Tell the callbacks. These come in rank 0's order, each after its checkpoint is settled."""

    round: Round


Outcome = Record | Publish | Retract | Discard | Doubt | Announce


class ReportLedger:
    def __init__(self, *, sharded: bool = False) -> None:
        self._sharded = sharded
        self._alone = False  # rank 0's files have been seen to stand alone
        self._confirmed = False  # and every other rank has had its say on some of them
        self.begin(0)

    def begin(self, world_size: int) -> None:
        self._counts: list[float] = [0] * world_size  # infinite once a rank has returned
        self._tally = dict(Counter(self._counts))
        self._rounds: dict[int, Round] = {}  # those that a slower rank may still add to
        self._pending: dict[int, Round] = {}  # those with unpublished files
        self._provisional: list[Round] = []  # published without every rank's word
        self._unannounced: deque[Round] = deque()
        self._patient_until = math.inf
        self._latest: dict[int, list[Report]] = {}  # each rank's reports in its latest loop step

    @property
    def everyone_reported(self) -> bool:
        return 0 not in self._tally

    @property
    def undecided(self) -> bool:
        """Whether rank 0 has given files, and it is not yet known if the others take part."""
        return bool(self._pending) and not (self._sharded or self._alone)

    def staging(self, rank: int) -> list[Outcome]:
        if rank == 0 or self._sharded:
            return []
        self._sharded = True
        early = [one for one in self._provisional if one.number > min(self._tally)]
        self._provisional = []
        self._pending.update((one.number, one) for one in early)
        return [Retract(one) for one in early]

    def report(self, rank: int, report: Report, now: float) -> list[Outcome]:
        self._count(rank, self._counts[rank] + 1)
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
                self._pending[number] = one
                self._patient_until = min(self._patient_until, now + _PATIENCE_S)
        elif not self._pending:
            return []
        return [*([Record(report)] if rank == 0 else []), *self.advance(now)]

    def returned(self, rank: int) -> None:
        self._count(rank, math.inf)

    def advance(self, now: float) -> list[Outcome]:
        outcomes: list[Outcome] = []
        if self._pending or self._rounds:
            complete = min(self._tally)
            alone = not self._sharded and (self._alone or now >= self._patient_until)
            for number in sorted(self._pending):
                if number <= complete or alone:
                    one = self._pending.pop(number)
                    outcomes.append(Publish(one))
                    self._alone |= len(self._counts) > 1
                    self._confirmed |= len(self._counts) > 1 and number <= complete
                    if number > complete:
                        self._provisional.append(one)
            while self._rounds and (number := next(iter(self._rounds))) <= complete:
                del self._rounds[number]
        while self._unannounced and self._unannounced[0].number not in self._pending:
            outcomes.append(Announce(self._unannounced.popleft()))
        return outcomes

    def close(self, lost: frozenset[int]) -> list[Outcome]:
        """Settle what is left when a generation ends."""
        outcomes: list[Outcome] = []
        for number, one in sorted(self._pending.items()):
            # If a rank died before rank 0's first and only checkpoint, it may have had a part in it.
            doubtful = len(self._pending) == 1 and any(rank and self._counts[rank] < number for rank in lost)
            whole = number <= min(self._tally) or not (self._sharded or doubtful)
            outcomes.append(Publish(one) if whole else Discard(one))
        silent_after = min((self._counts[rank] for rank in lost if rank), default=math.inf)
        if not self._confirmed and (doubted := [one for one in self._provisional if one.number > silent_after]):
            outcomes.append(Doubt(doubted))
        outcomes += [Announce(one) for one in self._unannounced]
        if 0 in lost:
            for report in self._unrecorded():
                outcomes += [Record(report), Announce(Round(0, {0: report}))]
        self.begin(0)
        return outcomes

    def _count(self, rank: int, count: float) -> None:
        before, self._counts[rank] = self._counts[rank], count
        self._tally[count] = self._tally.get(count, 0) + 1
        if left := self._tally.pop(before) - 1:
            self._tally[before] = left

    def _unrecorded(self) -> list[Report]:
        """What rank 0 did not live to report of the last committed step, in the next rank's words."""
        step = max((reports[0].step or 0 for reports in self._latest.values()), default=None)
        of_step = {rank: reports for rank, reports in sorted(self._latest.items()) if reports[0].step == step}
        return max(of_step.values(), key=len, default=[])[len(of_step.get(0, ())) :]
