"""One task's progress through a partition: which rows are free, leased or finished, and which come next."""

import heapq
import itertools
import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from shoal.errors import DataError
from shoal.queue._protocol import Field, Progress, Query
from shoal.queue._server.table import Row, Table, format_rows

Group = list[Row]


@dataclass(eq=False, slots=True)
class Lease:
    id: int
    client: int
    task: "Task"
    since: float
    rows: dict[int, Row]
    request: int  # or minus its id, if a helper took it
    client_leases: dict[int, "Lease"]  # its client's leases by request, from which it is removed with its last row


class ReadyRows:
    """A task's free rows that have certain fields, in groups. Without `WholeGroups`, each row is a group of one.

    It scans the table only as far as a call needs, and each row only once. So a call's cost depends on the size of its
    batch, and not on the size of the table.
    """

    def __init__(self, task: "Task", query: Query) -> None:
        self._task: Task = weakref.proxy(task)  # the controller runs no full garbage collection, so avoid a cycle
        self.fields = frozenset(query.fields)
        self._size, self._tag = query.group_size, query.group_tag
        self._cursor = 0  # rows with a lower id have been looked at
        self._groups: dict[int | str, dict[int, Row]] = {}
        self._complete: list[tuple[int, int | str]] = []  # a heap of complete groups by first row; entries may be stale
        self.offered: dict[int, int | str] = {}  # the group of each row that has been scanned and is ready

    def offer(self, row: Row) -> None:
        is_new = row.id < self._cursor and row.id not in self.offered
        if is_new and self.fields <= row.names and self._task.is_free(row.id):
            key = self.offered[row.id] = self._group_key(row)
            members = self._groups.setdefault(key, {})
            members[row.id] = row
            if len(members) % self._size == 0:
                heapq.heappush(self._complete, (min(members), key))

    def withdraw(self, row: Row) -> None:
        if (key := self.offered.pop(row.id, None)) is not None:
            members = self._groups[key]
            del members[row.id]
            if not members:
                del self._groups[key]
            if len(self._complete) > 2 * len(self.offered) + 64:
                groups, size = self._groups.items(), self._size
                self._complete = sorted((min(rows), key) for key, rows in groups for _ in range(len(rows) // size))

    def take_unseen(self, count: int) -> list[Row]:
        """The fast path: return a full batch of ungrouped rows that the caller must lease, or else no rows."""
        if self.offered or self._size > 1:
            return []
        fields, is_free = self.fields, self._task.is_free
        unseen = self._task.table.since(self._cursor, fields)
        rows = list(itertools.islice((row for row in unseen if fields <= row.names and is_free(row.id)), count))
        if len(rows) < count:
            return []
        self._cursor = rows[-1].id + 1
        return rows

    def has_at_least(self, count: int) -> bool:
        """Return whether that many rows are ready. Only new rows are scanned, however often a waiting call asks."""
        unseen = self._task.table.since(self._cursor, self.fields)
        while len(self.offered) < count and (row := next(unseen, None)):
            self._cursor = row.id + 1
            self.offer(row)
        return len(self.offered) >= count

    def first(self, count: int, query: Query) -> list[Group]:
        """Return up to `count` of the oldest complete groups. Groups that are too stale are dropped on the way."""
        unseen, found = self._task.table.since(self._cursor, self.fields), list[Group]()
        try:
            while len(found) < count:
                if not self._complete:
                    if (row := next(unseen, None)) is None:
                        break
                    self._cursor = row.id + 1
                    self.offer(row)
                elif group := self._pop_group():
                    found.append(group)
                    if query.least_version is not None and _oldest(group, query.version_tag) < query.least_version:
                        self._task.finish(found.pop(), Progress("stale"))
        finally:
            for group in found:
                for row in group:
                    self.offer(row)
        return found

    def _pop_group(self) -> Group:
        first, key = heapq.heappop(self._complete)
        members = self._groups.get(key, {})
        if len(members) < self._size:
            return []
        group = [members[row] for row in sorted(members)[: self._size]]
        if group[0].id > first:
            heapq.heappush(self._complete, (group[0].id, key))
            return []
        for row in group:
            self.withdraw(row)
        return group

    def _group_key(self, row: Row) -> int | str:
        if self._size == 1:
            return row.id
        return repr([row.tags[self._tag]]) if row.tags and self._tag in row.tags else str(row.position // self._size)


class Task:
    def __init__(self, name: str, table: Table, max_attempts: int) -> None:
        self.name, self.table, self._max_attempts = name, table, max_attempts
        self.leases: dict[int, Lease] = {}
        self.done: dict[int, int] = {}  # the lease under which each row was acknowledged
        self.stale: set[int] = set()
        self.set_aside: dict[int, str] = {}
        self.holders: Counter[int] = Counter()  # how many rows each client has leased
        self.warnings: list[str] = []  # for the next consumer that gets a batch
        self.writes: set[Field] = set()  # the fields that its consumers have put for their rows
        self.has_been_answered = False  # whether any consumer has acknowledged or released rows
        self._attempts: dict[int, int] = {}
        self.ready_rows: dict[object, ReadyRows] = {}

    @property
    def free(self) -> int:
        return len(self.table.rows) - len(self.leases) - len(self.done) - len(self.stale) - len(self.set_aside)

    def is_free(self, row: int) -> bool:
        return not (row in self.done or row in self.leases or row in self.stale or row in self.set_aside)

    def ready(self, query: Query) -> ReadyRows:
        key = frozenset(query.fields), query.group_size, query.group_tag
        if key not in self.ready_rows:
            self.ready_rows[key] = ReadyRows(self, query)
        return self.ready_rows[key]

    def changed(self, rows: Iterable[Row]) -> None:
        """Decide again whether these rows are ready, because their fields, tags or state have changed."""
        for ready in self.ready_rows.values():
            for row in rows:
                ready.withdraw(row)
                ready.offer(row)

    def lease(self, lease: Lease) -> None:
        lease.client_leases[lease.request] = lease
        self.leases.update(dict.fromkeys(lease.rows, lease))
        self.holders[lease.client] += len(lease.rows)
        self._withdraw(lease.rows.values())

    def acknowledge(self, rows: list[Row]) -> None:
        for row in rows:
            self.done[row.id] = self._unlease(row.id).id

    def give_back(self, rows: list[Row], failure: str | None) -> None:
        exhausted = []
        for row in rows:
            self._unlease(row.id)
            if failure is not None:
                self._attempts[row.id] = self._attempts.get(row.id, 0) + 1
                if self._attempts[row.id] >= self._max_attempts:
                    exhausted.append(row)
        self.give_up(exhausted, f"failed {self._max_attempts} times, the last because {failure}")
        self.changed(rows)

    def give_up(self, rows: list[Row], reason: str) -> None:
        if rows:
            self.finish(rows, Progress("set_aside", reason=reason))
            self.warnings = [*self.warnings[-9:], f"Set aside {format_rows([row.id for row in rows])}: {reason}."]

    def warn_if_never_acknowledged(self) -> None:
        """A consumer has gone with rows in hand. If that is how all of them end, their code probably lacks `ack`."""
        if not self.has_been_answered:
            warning = "A consumer ended before it called ack, so its rows are offered again."
            self.warnings = [*self.warnings[-9:], warning]

    def finish(self, rows: list[Row], progress: Progress) -> None:
        for row in rows:
            if progress.outcome == "done":
                self.done[row.id] = 0
            elif progress.outcome == "stale":
                self.stale.add(row.id)
            elif progress.outcome == "set_aside":
                self.set_aside[row.id] = progress.reason
            if progress.attempts:
                self._attempts[row.id] = progress.attempts
        self.changed(rows)

    def progress(self, row: int) -> Progress | None:
        if row in self.done or row in self.stale:
            return Progress("done" if row in self.done else "stale")
        if row in self.set_aside:
            return Progress("set_aside", reason=self.set_aside[row])
        return Progress("open", self._attempts[row]) if row in self._attempts else None

    def forget(self, rows: list[Row]) -> None:
        self._withdraw(rows)
        for row in rows:
            if row.id in self.leases:
                self._unlease(row.id)
            self.stale.discard(row.id)
            for states in (self.done, self.set_aside, self._attempts):
                states.pop(row.id, None)

    def _withdraw(self, rows: Iterable[Row]) -> None:
        for ready in self.ready_rows.values():
            for row in rows if ready.offered else ():
                ready.withdraw(row)

    def _unlease(self, row: int) -> Lease:
        lease = self.leases.pop(row)
        del lease.rows[row]
        if not lease.rows:
            del lease.client_leases[lease.request]
        self.holders[lease.client] -= 1
        if not self.holders[lease.client]:
            del self.holders[lease.client]
        return lease


def _oldest(group: Group, tag: str) -> float:
    versions = [(row.tags or {}).get(tag) for row in group]
    numbers = [version for version in versions if isinstance(version, int | float)]
    if len(numbers) < len(group):
        raise DataError(
            f"A bound on staleness needs a number in the tag {tag!r} of {format_rows([row.id for row in group])}. "
            f"Put rows with tags={{{tag!r}: n}}."
        )
    return min(numbers)
