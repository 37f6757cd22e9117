"""A partition: its rows and tasks, and the rules for when a task gets a short batch or `EndOfPartition`."""

import itertools

from shoal.errors import DataError, EndOfPartition, StaleMetaError, UsageError
from shoal.queue._protocol import SET_ASIDE, Query, Reserve, Rows, format_field
from shoal.queue._server.placement import Block, Span
from shoal.queue._server.table import Row, Table, format_rows, names_of, runs_of, spans_of
from shoal.queue._server.tasks import ReadyRows, Task
from shoal.queue._stats import TaskStatus


class Partition:
    def __init__(self, name: str, max_attempts: int) -> None:
        self.name, self._max_attempts = name, max_attempts
        self.table = Table(name)
        self.tasks: dict[str, Task] = {}
        self.sealed = False
        self.version = 0  # rises with every change

    def task(self, name: str) -> Task:
        if name not in self.tasks:
            self.tasks[name] = Task(name, self.table, self._max_attempts)
        return self.tasks[name]

    def leased(self, meta: Rows, *, or_done: bool = False) -> list[Row]:
        """Return a meta's rows, or raise if a lease has ended. `or_done` also accepts acknowledged or unleased rows."""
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
                f"The lease on {format_rows(over)} of {self.name!r} for {meta.task!r} is over: it was acknowledged or "
                "released, or its client closed, died or froze. Nothing was changed. Go on to the next get_meta."
            )
        return rows

    def still_leased(self, meta: Rows) -> list[Row]:
        """Return those of a meta's rows whose lease has not ended."""
        leases = self.tasks[meta.task].leases if meta.task in self.tasks else {}
        pairs = zip(meta.ids, meta.leases, strict=True)
        return self.table.find([row for row, lease in pairs if row in leases and leases[row].id == lease])

    def remaining(self, meta: Rows) -> list[Row]:
        """Return those of a meta's rows that have not been cleared."""
        return self.table.find([row for row in dict.fromkeys(meta.ids) if row in self.table.rows])

    def clearable(self, meta: Rows) -> list[Row]:
        """Return a meta's rows, or raise if its task has since leased any of them to another consumer."""
        leases = self.tasks[meta.task].leases if meta.task in self.tasks else {}
        pairs = zip(meta.ids, meta.leases, strict=True)
        if taken := [row for row, lease in pairs if row in leases and leases[row].id != lease]:
            held = format_rows(taken)
            raise StaleMetaError(f"This meta is stale: another consumer now holds {held}. None was cleared.")
        return list(dict.fromkeys(self.table.find(meta.ids)))

    def targets(self, put: Reserve) -> list[Row | None]:
        """Return the existing row that each of a put's rows adds to, or None for a new row. Raise if it is refused."""
        self.table.check(put.columns, mixes=put.mixes or put.saved is not None)
        rows: list[Row | None] = [None] * put.rows
        if put.target is not None:
            rows = [*self.leased(put.target, or_done=True)]
        elif put.keys is not None:
            rows = [None if key is None else self.table.keys.get(key) for key in put.keys]
        if self.sealed and None in rows:
            raise DataError(f"{self.name!r} is sealed, and takes no new rows. Use another partition, or clear it.")
        return rows

    def write(self, put: Reserve, placed: list[list[Block]], next_id: int) -> tuple[list[Row], list[Span]]:
        """Apply a put, and return its rows and the values that it replaced. New rows are numbered from `next_id`."""
        table, targets = self.table, self.targets(put)
        existing = [row for row in targets if row is not None]
        new = [index for index, row in enumerate(targets) if row is None]
        keys: list[str | None] = [put.keys[index] for index in new] if put.keys else [None] * len(new)
        if put.saved:
            origins = [put.saved[index] for index in new]
            rows = table.add([one.id for one in origins], [one.id - one.position for one in origins], keys)
        else:
            rows = table.add(itertools.count(next_id), itertools.repeat(next_id - table.positions), keys)
        replaced = []
        if existing:
            added, runs = iter(rows), runs_of(existing)
            rows = [row or next(added) for row in targets]
            replaced = [span for column in put.columns for span in spans_of(runs, column.field)]
        if put.tags:
            table.tag(rows, put.tags, replace=put.replaces_tags)
        fields, first = [column.field for column in put.columns], 0
        for blocks in zip(*placed, strict=True):  # the blocks of one shard, which all have the same rows
            table.set_cells(rows[first : first + blocks[0].kept], dict(zip(fields, blocks, strict=True)))
            first += blocks[0].kept
        table.index_fields(rows, put.columns)
        if put.target is not None and put.target.task is not None:
            self.task(put.target.task).writes |= names_of(put.columns)
        for task in self.tasks.values() if existing else ():
            task.changed(existing)
        for row, saved in zip(rows, put.saved or (), strict=False):
            for task_name, progress in saved.tasks.items():
                self.task(task_name).finish([row], progress)
        return rows, replaced

    def remove(self, rows: list[Row]) -> list[Span]:
        for task in self.tasks.values():
            task.forget(rows)
        return self.table.remove(rows)

    def reset(self, name: str, only_set_aside: bool) -> None:
        task = self.task(name)
        rows = self.table.find(list(task.set_aside if only_set_aside else task.leases))
        task.forget(rows)
        task.changed(rows)
        if not only_set_aside:
            del self.tasks[name]

    def next_rows(self, query: Query, count: int, client: int) -> tuple[list[Row], bool]:
        """Return up to `count` rows, and whether no others will become ready. Raise if the task has had them all."""
        task = self.task(query.task)
        ready = task.ready(query)
        rows = [row for group in ready.first(count // query.group_size, query) for row in group]
        final = len(rows) < count and self.sealed and not self._awaits_fields(task, ready)
        # Leased rows may come back, so the end waits for them. A client that holds rows itself does not wait, because
        # two such clients would wait for each other for ever.
        if final and not rows and (not task.leases or client in task.holders):
            if not task.leases:
                task.give_up(self.table.find(sorted(ready.offered)), "the group is incomplete")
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
        ready = len(task.ready(query).offered)
        absent = ", ".join(format_field(name) for name in query.fields if not self.table.counts[name])
        return (
            f"Of its {len(self.table.rows):,} rows, {ready:,} are ready, {task.free - ready:,} lack a field, "
            f"{len(task.leases):,} are leased, and the rest are finished."
            + (absent and f" No row has {absent}.")
            + ("" if self.sealed else " Sealing the partition would allow a short batch.")
        )

    def adds_scarcest_field(self, put: Reserve, query: Query) -> bool:
        """Of the fields that a query needs, take the one that the fewest rows have. Return whether a put adds it."""
        counts = self.table.counts
        fewest = min((counts[name] for name in query.fields), default=0)
        return any(counts[name] == fewest for name in names_of(put.columns).intersection(query.fields))

    def dropped(self, name: str) -> list[Row]:
        task = self.task(name)
        return self.table.find([*task.set_aside, *task.stale])

    def _awaits_fields(self, task: Task, ready: ReadyRows) -> bool:
        """Return whether any free row may still get the fields that it lacks."""
        lacking, writers = task.free - len(ready.offered), [other for other in self.tasks.values() if other.writes]
        if not lacking or lacking > sum(len(other.set_aside) + len(other.stale) for other in writers):
            return bool(lacking)
        dropped = {row for other in writers for row in self.dropped(other.name) if task.is_free(row.id)}
        return lacking > sum(_can_never_be_ready(row, ready, writers) for row in dropped)


def _can_never_be_ready(row: Row, ready: ReadyRows, stages: list[Task]) -> bool:
    """Return whether the row lacks a field whose every writer has dropped the row, or will never be offered it."""

    def never_writes(stage: Task) -> bool:
        if row.id in stage.set_aside or row.id in stage.stale:
            return True
        others, queries = [other for other in stages if other is not stage], stage.ready_rows.values()
        return bool(queries) and all(_can_never_be_ready(row, theirs, others) for theirs in queries)

    writers = ([stage for stage in stages if name in stage.writes] for name in ready.fields - row.names)
    return any(some and all(map(never_writes, some)) for some in writers)
