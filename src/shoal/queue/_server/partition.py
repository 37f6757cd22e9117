"""A partition: its rows, its tasks, and the rules for a batch and for the end."""

import itertools

from shoal.errors import DataError, EndOfPartition, StaleMetaError, UsageError
from shoal.queue._protocol import Query, Reserve, Rows
from shoal.queue._server.storage import Block, Span, spans_of
from shoal.queue._server.table import Row, Table, listed, names_of, shown
from shoal.queue._server.tasks import Task, View
from shoal.queue._stats import TaskStatus

SET_ASIDE = "set aside"


class Partition:
    def __init__(self, name: str, max_attempts: int) -> None:
        self.name, self._max_attempts = name, max_attempts
        self.table = Table(name)
        self.tasks: dict[str, Task] = {}
        self.sealed = False
        self.version = 0
        """Rises with every change."""

    def task(self, name: str) -> Task:
        if name not in self.tasks:
            self.tasks[name] = Task(name, self.table, self._max_attempts)
        return self.tasks[name]

    def leased(self, meta: Rows, *, or_done: bool = False) -> list[Row]:
        """A meta's rows, if its leases still hold."""
        rows, task = self.table.find(meta.ids), self.tasks.get(meta.task or "")
        leases, done = (task.leases, task.done) if task else ({}, {})
        over = [
            row
            for row, lease in zip(meta.ids, meta.leases, strict=True)
            if not (row in leases and leases[row].id == lease) and not (or_done and lease in (0, done.get(row)))
        ]
        if over and meta.task is None:
            raise UsageError("This meta holds no lease. Only rows from get_meta are acknowledged or released.")
        if over:
            raise StaleMetaError(
                f"The lease on {listed(over)} of {self.name!r} for {meta.task!r} is over: it was acknowledged or "
                "released, or its client closed, died or froze. Nothing was changed. Go on to the next get_meta."
            )
        return rows

    def clearable(self, meta: Rows) -> list[Row]:
        """A meta's rows, unless its task has since leased them to another consumer."""
        leases = self.tasks[meta.task].leases if meta.task in self.tasks else {}
        pairs = zip(meta.ids, meta.leases, strict=True)
        if taken := [row for row, lease in pairs if row in leases and leases[row].id != lease]:
            raise StaleMetaError(f"This meta is stale: another consumer now holds {listed(taken)}. None was cleared.")
        return self.table.find(meta.ids)

    def targets(self, put: Reserve) -> list[Row | None]:
        """The row that each of a put's rows adds to, or None for a new one. Raises if the put cannot be made."""
        self.table.check(put.columns)
        rows: list[Row | None] = [None] * put.rows
        if put.target is not None:
            rows = [*self.leased(put.target, or_done=True)]
        elif put.keys is not None:
            rows = [None if key is None else self.table.keys.get(key) for key in put.keys]
        if self.sealed and None in rows:
            raise DataError(f"{self.name!r} is sealed, and takes no new rows. Use another partition, or clear it.")
        return rows

    def write(self, put: Reserve, placed: list[list[Block]], next_id: int) -> tuple[list[Row], list[Span]]:
        """Returns the rows, and the values that the put has replaced. New rows are numbered from `next_id`."""
        table, rows, existing, ids = self.table, [], [], itertools.count(next_id)
        for index, row in enumerate(self.targets(put)):
            if row is None:
                row = Row(next(ids), table.positions, put.keys[index] if put.keys else None)
                if put.origins:
                    row.id, row.position = put.origins[index].id, put.origins[index].position
                table.add(row)
            else:
                existing.append(row)
            if put.tags and put.tags[index]:
                row.tags = {**(row.tags or {}), **put.tags[index]}
            rows.append(row)
        replaced = []
        for column, blocks in zip(put.columns, placed, strict=True):
            name = column.field
            replaced += spans_of(row.cells[name] for row in existing if name in row.cells)
            cells = ((block, index) for block in blocks for index in range(len(block.users)))
            for row, cell in zip(rows, cells, strict=True):
                row.cells[name] = cell
        table.name_fields(rows, put.columns)
        if put.target is not None and put.target.task is not None:
            self.task(put.target.task).writes |= names_of(put.columns)
        for task in self.tasks.values() if existing else ():
            task.changed(existing)
        for row, origin in zip(rows, put.origins or (), strict=False):
            for task_name, progress in origin.tasks.items():
                self.task(task_name).finish([row], progress)
        return rows, replaced

    def remove(self, rows: list[Row]) -> list[Span]:
        for task in self.tasks.values():
            task.forget(rows)
        self.table.remove(rows)
        names = {name for row in {row.names: row for row in rows}.values() for name in row.cells}
        return [span for name in names for span in spans_of(row.cells[name] for row in rows if name in row.cells)]

    def next_rows(self, query: Query, count: int, client: int) -> tuple[list[Row], bool]:
        """Up to `count` rows, and whether they are all that will become ready. Raises at the task's end."""
        task = self.task(query.task)
        view = task.view(query)
        rows = [row for group in view.first(count // query.group_size, query) for row in group]
        final = len(rows) < count and self.sealed and not self._awaits_fields(task, view)
        # Others' rows may yet come back. But two clients that each held rows and waited for the other's would hang.
        if final and not rows and (not task.leases or client in task.holders):
            if not task.leases:
                task.put_aside(self.table.find(sorted(view.keys)), "the group is incomplete")
            left = {SET_ASIDE: len(task.set_aside), "too stale": len(task.stale), "never made ready": task.free}
            counts = ", ".join(f"{count:,} {what}" for what, count in left.items() if count)
            raise EndOfPartition(
                f"{self.name!r} is sealed, and has no more rows for {task.name!r}." + (counts and f" Left: {counts}.")
            )
        return rows, final

    def status(self, name: str) -> TaskStatus:
        task = self.tasks.get(name) or Task(name, self.table, self._max_attempts)
        counts = len(self.table.rows), task.free, len(task.leases), len(task.done), len(task.stale)
        return TaskStatus(self.name, name, *counts, dict(task.set_aside), self.sealed)

    def explain_wait(self, query: Query) -> str:
        task = self.task(query.task)
        ready = len(task.view(query).keys)
        absent = ", ".join(shown(name) for name in query.fields if not self.table.counts[name])
        return (
            f"Of its {len(self.table.rows):,} rows, {ready:,} are ready, {task.free - ready:,} lack a field, "
            f"{len(task.leases):,} are leased, and the rest are finished."
            + (absent and f" No row has {absent}.")
            + ("" if self.sealed else " Sealing the partition would allow a short batch.")
        )

    def lags(self, put: Reserve, query: Query) -> bool:
        """Whether a put adds to the field that, of those a query needs, the fewest rows have."""
        counts = self.table.counts
        fewest = min((counts[name] for name in query.fields), default=0)
        return any(counts[name] == fewest for name in names_of(put.columns).intersection(query.fields))

    def dropped(self, name: str) -> list[Row]:
        task = self.task(name)
        return self.table.find([*task.set_aside, *task.stale])

    def _awaits_fields(self, task: Task, view: View) -> bool:
        """Whether any free row may yet get the fields that it lacks."""
        lacking, writers = task.free - len(view.keys), [other for other in self.tasks.values() if other.writes]
        if not lacking or lacking > sum(len(other.set_aside) + len(other.stale) for other in writers):
            return bool(lacking)
        dropped = {row for other in writers for row in self.dropped(other.name) if task.is_free(row.id)}
        return lacking > sum(_is_hopeless(row, view, writers) for row in dropped)


def _is_hopeless(row: Row, view: View, stages: list[Task]) -> bool:
    """Whether the row lacks a field, and each stage that writes it has dropped the row or will never get it."""

    def never_writes(stage: Task) -> bool:
        if row.id in stage.set_aside or row.id in stage.stale:
            return True
        others = [other for other in stages if other is not stage]
        return bool(stage.views) and all(_is_hopeless(row, theirs, others) for theirs in stage.views.values())

    writers = ([stage for stage in stages if name in stage.writes] for name in view.fields - row.names)
    return any(some and all(map(never_writes, some)) for some in writers)
