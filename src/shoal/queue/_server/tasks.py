"""One task's way through a partition: which rows are free, leased or finished, and which come next."""

import heapq
import itertools
import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from shoal.errors import DataError
from shoal.queue._protocol import Field, Progress, Query
from shoal.queue._server.table import Row, Table, listed

Group = list[Row]


@dataclass(eq=False, slots=True)
class Lease:
    id: int
    client: int
    task: "Task"
    since: float
    rows: dict[int, Row]
    request: int
    home: dict[int, "Lease"]
    """Its client's leases, by request. It leaves them with its last row."""


class View:
    """A task's free rows that have certain fields, in whole groups. A plain row is a group of one.

    It looks at the table only as far as it is asked to, and at each row once. So a call's cost follows its batch.
    """

    def __init__(self, task: "Task", query: Query) -> None:
        self._task: Task = weakref.proxy(task)  # the controller collects no cycles
        self.fields = frozenset(query.fields)
        self._size, self._tag = query.group_size, query.group_tag
        self._cursor = 0  # rows with a lower id have been looked at
        self._groups: dict[int | str, dict[int, Row]] = {}
        self._whole: list[tuple[int, int | str]] = []  # a heap by first row; an entry may be out of date
        self.keys: dict[int, int | str] = {}
        """The group of each row that is on offer."""

    def fits(self, row: Row) -> bool:
        return self.fields <= row.names

    def offer(self, row: Row) -> None:
        if row.id < self._cursor and row.id not in self.keys and self.fits(row) and self._task.is_free(row.id):
            key = self.keys[row.id] = self._key(row)
            members = self._groups.setdefault(key, {})
            members[row.id] = row
            if len(members) % self._size == 0:
                heapq.heappush(self._whole, (min(members), key))

    def withdraw(self, row: Row) -> None:
        if (key := self.keys.pop(row.id, None)) is not None:
            members = self._groups[key]
            del members[row.id]
            if not members:
                del self._groups[key]
            if len(self._whole) > 2 * len(self.keys) + 64:
                groups = self._groups.items()
                self._whole = sorted((min(rows), key) for key, rows in groups for _ in range(len(rows) // self._size))

    def take_unseen(self, count: int) -> list[Row]:
        """The usual case, with no bookkeeping: a whole batch of plain rows, which the caller must lease. Or none."""
        if self.keys or self._size > 1:
            return []
        fields, is_free = self.fields, self._task.is_free
        unseen = self._task.table.since(self._cursor, fields)
        rows = list(itertools.islice((row for row in unseen if fields <= row.names and is_free(row.id)), count))
        if len(rows) < count:
            return []
        self._cursor = rows[-1].id + 1
        return rows

    def offers(self, count: int) -> bool:
        """Whether that many rows are on offer. It costs only what is new, however often a waiting call asks."""
        unseen = self._task.table.since(self._cursor, self.fields)
        while len(self.keys) < count and (row := next(unseen, None)):
            self._cursor = row.id + 1
            self.offer(row)
        return len(self.keys) >= count

    def first(self, count: int, query: Query) -> list[Group]:
        """Up to `count` of the oldest whole groups. Stale ones that it meets are finished with."""
        unseen, found = self._task.table.since(self._cursor, self.fields), list[Group]()
        try:
            while len(found) < count:
                if not self._whole:
                    if (row := next(unseen, None)) is None:
                        break
                    self._cursor = row.id + 1
                    self.offer(row)
                elif group := self._pop():
                    found.append(group)
                    if query.least_version is not None and _oldest(group, query.version_tag) < query.least_version:
                        self._task.finish(found.pop(), Progress("stale"))
        finally:
            for group in found:
                for row in group:
                    self.offer(row)
        return found

    def _pop(self) -> Group:
        first, key = heapq.heappop(self._whole)
        members = self._groups.get(key, {})
        if len(members) < self._size:
            return []
        group = [members[row] for row in sorted(members)[: self._size]]
        if group[0].id > first:
            heapq.heappush(self._whole, (group[0].id, key))
            return []
        for row in group:
            self.withdraw(row)
        return group

    def _key(self, row: Row) -> int | str:
        if self._size == 1:
            return row.id
        return repr([row.tags[self._tag]]) if row.tags and self._tag in row.tags else str(row.position // self._size)


class Task:
    def __init__(self, name: str, table: Table, max_attempts: int) -> None:
        self.name, self.table, self._max_attempts = name, table, max_attempts
        self.leases: dict[int, Lease] = {}
        self.done: dict[int, int] = {}
        """The lease under which each row was acknowledged."""
        self.stale: set[int] = set()
        self.set_aside: dict[int, str] = {}
        self.holders: Counter[int] = Counter()
        """How many rows each client has on lease."""
        self.notes: list[str] = []
        """What the next consumer should be told."""
        self.writes: set[Field] = set()
        """The names that its consumers have put for their rows."""
        self._attempts: dict[int, int] = {}
        self.views: dict[object, View] = {}

    @property
    def free(self) -> int:
        return len(self.table.rows) - len(self.leases) - len(self.done) - len(self.stale) - len(self.set_aside)

    def is_free(self, row: int) -> bool:
        return not (row in self.done or row in self.leases or row in self.stale or row in self.set_aside)

    def view(self, query: Query) -> View:
        key = frozenset(query.fields), query.group_size, query.group_tag
        if key not in self.views:
            self.views[key] = View(self, query)
        return self.views[key]

    def changed(self, rows: Iterable[Row]) -> None:
        """These rows have new fields or tags, or have changed hands."""
        for view in self.views.values():
            for row in rows:
                view.withdraw(row)
                view.offer(row)

    def lease(self, lease: Lease) -> None:
        lease.home[lease.request] = lease
        self.leases.update(dict.fromkeys(lease.rows, lease))
        self.holders[lease.client] += len(lease.rows)
        self._withdraw(lease.rows.values())

    def acknowledge(self, rows: list[Row]) -> None:
        for row in rows:
            self.done[row.id] = self._unlease(row.id).id

    def give_back(self, rows: list[Row], failure: str | None) -> None:
        spent = []
        for row in rows:
            self._unlease(row.id)
            if failure is not None:
                self._attempts[row.id] = self._attempts.get(row.id, 0) + 1
                if self._attempts[row.id] >= self._max_attempts:
                    spent.append(row)
        self.put_aside(spent, f"failed {self._max_attempts} times, the last because {failure}")
        self.changed(rows)

    def put_aside(self, rows: list[Row], reason: str) -> None:
        if rows:
            self.finish(rows, Progress("set_aside", reason=reason))
            self.notes = [*self.notes[-9:], f"Set aside {listed([row.id for row in rows])}: {reason}."]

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
        for view in self.views.values():
            for row in rows if view.keys else ():
                view.withdraw(row)

    def _unlease(self, row: int) -> Lease:
        lease = self.leases.pop(row)
        del lease.rows[row]
        if not lease.rows:
            del lease.home[lease.request]
        self.holders[lease.client] -= 1
        if not self.holders[lease.client]:
            del self.holders[lease.client]
        return lease


def _oldest(group: Group, tag: str) -> float:
    versions = [(row.tags or {}).get(tag) for row in group]
    numbers = [version for version in versions if isinstance(version, int | float)]
    if len(numbers) < len(group):
        raise DataError(
            f"A bound on staleness needs a number in the tag {tag!r} of {listed([row.id for row in group])}. "
            f"Put rows with tags={{{tag!r}: n}}."
        )
    return min(numbers)
