"""The queue's rules. Requests go in and answers come out. It uses no clock or socket, and sees no value's bytes."""

import dataclasses
import itertools

from shoal.errors import DataError, EndOfPartition, QueueClosedError, ShoalError, StaleMetaError, UsageError
from shoal.queue import _protocol as p
from shoal.queue._checks import check_put
from shoal.queue._server import table_size
from shoal.queue._server.callers import Call, Client, Reservation, WaitList, WaitLists, timeout_error
from shoal.queue._server.descriptions import describe, flags_of
from shoal.queue._server.partition import Partition
from shoal.queue._server.placement import Storage, all_spans, size_of
from shoal.queue._server.rebuilder import Rebuilder
from shoal.queue._server.table import Row, expand_fields, lengths_of, locate, runs_of
from shoal.queue._server.table_memory import TableMemory
from shoal.queue._server.table_snapshot import TableSnapshot
from shoal.queue._server.tasks import Lease, Task
from shoal.queue._stats import QueueStats

# New columns may fill the queue to this multiple of its capacity. Otherwise a queue full of rows that lack a column
# could never drain. A restore may too, since its snapshot may be of such a queue.
_OVERFILL = 1.25
_WAIT = object()


class Ledger:
    def __init__(self, settings: p.Settings, queue_id: str) -> None:
        self.now = 0.0
        self.storage = Storage(settings)
        self.answers: list[tuple[Call, object]] = []  # values and errors, which the controller sends and removes
        self._settings, self._queue_id = settings, queue_id
        self._clients: dict[int, Client] = {}
        self._partitions: dict[str, Partition] = {}
        self._notes: dict[str, p.Note] = {}
        self._changed: set[str] = set()
        self._numbers = itertools.count(1)  # of clients, leases and versions
        self._next_row = 0
        self._table_memory = TableMemory(self.storage, settings.capacity)
        self._stats = QueueStats(capacity_bytes=settings.capacity)
        self._waiting = WaitLists(self._stats)
        self.rebuilder = Rebuilder(self.storage, settings.replicas, self._partitions, self._stats, self._serve_waiting)

    # Events.

    def connect(self) -> Client:
        client = Client(next(self._numbers))
        self._clients[client.id] = client
        return client

    def request(self, client: Client, number: int, body: p.Body) -> Call | None:
        """Handle a request. Return its call if that has to wait."""
        if client.frozen:
            client.frozen = False
            self._changed.update(self._waiting.gets)
        call = Call(client, number, body, self.now)
        if client.uses(number):
            self.answers.append((call, UsageError("This request's number is in use.")))
        elif not self._attempt(call):
            self._waiting.add(call)
            if isinstance(body, p.WaitForRows):
                self._ungroup_if_holding(self._partition(body.query.partition), client.holder)
                if client.holder.frozen:
                    self._waiting.ungroup([call])
        self._serve_waiting()
        return call if client.calls.get(number) is call else None

    def expire(self, call: Call) -> None:
        if call.client.calls.get(call.number) is call:
            self._waiting.remove(call, self.now)
            error = timeout_error(call, self._partitions, self.storage, self._table_memory.charge, self._settings)
            self.answers.append((call, error))
            self._serve_waiting()

    def freeze(self, client: Client) -> None:
        """End a silent client's leases. It keeps its pins and reservations, since it may wake and go on using them."""
        client.frozen = True
        self._waiting.ungroup(client.calls_for_it())
        self._end_leases(client, f"its client was silent for {self._settings.lease_timeout_s:g} s")
        self._serve_waiting()

    def disconnect(self, client: Client) -> None:
        """Forget a client. Its reservations stay until `fenced`, because its last bytes may still be on their way."""
        for task in {lease.task for lease in client.leases.values()}:
            task.warn_if_never_acknowledged()
        self._close(client, "its client died")
        for number in [*client.pins, *client.snapshots]:
            self._cancel(client, number)
        del self._clients[client.id]
        if client.helps is not None:
            client.helps.helpers.remove(client)
        self._serve_waiting()

    def fenced(self, client: Client) -> None:
        for number in list(client.reservations):
            self._cancel(client, number)
        self._serve_waiting()

    def trimmed(self, shard: int, on_disk: bool, extents: list[p.Extent]) -> None:
        for offset, size in extents:
            self.storage.free(shard, on_disk, offset, size, trimmed=True)
        self._serve_waiting()

    # Requests.

    def _handle(self, call: Call) -> object:
        """Return a call's answer, or `_WAIT`. The most frequent requests come first."""
        client, request = call.client, call.body
        if client.closed and isinstance(request, p.Reserve | p.WaitForRows | p.TakeChosen):
            raise QueueClosedError("This client has been closed.")
        match request:
            case p.Reserve():
                return self._reserve(request, call)
            case p.Commit():
                return self._commit(client, request.reservation)
            case p.Take():
                return self._take(request, call)
            case p.Locate():
                return self._locate(request, call)
            case p.Cancel():
                self._cancel(client, request.request, request.columns)
            case p.Ack() | p.Release():
                self._ack_or_release(request)
            case p.Clear(rows, lenient):
                partition = self._partition_of(rows)
                self._remove(partition, partition.remaining(rows) if lenient else partition.clearable(rows))
            case p.Peek():
                return self._peek(request, call)
            case p.TakeChosen():
                return self._take_chosen(request, call)
            case p.FindKeys(name, keys):
                return self._batch(name, None, self._partition(name).table.find_keys(keys), [])
            case p.DeleteKeys(name, keys):
                partition = self._partition(name)
                self._remove(partition, partition.table.find_keys(partition.table.keys.keys() & keys))
            case p.ListKeys(name, tags):
                keyed = self._partition(name).table.keys.items()
                return {key: row.tags or {} for key, row in keyed if tags.items() <= (row.tags or {}).items()}
            case p.ClearDropped(name, task):
                partition = self._partition(name)
                self._remove(partition, dropped := partition.dropped(task))
                return len(dropped)
            case p.ClearPartition(name):
                partition = self._partition(name)
                self._remove(partition, list(partition.table.rows.values()))
                self._serve_waiting()  # if it was sealed, the calls that wait for it get `EndOfPartition`
                self._partitions.pop(name, None)
            case p.Seal():
                self._seal(request)
            case p.Reset(name, task, only_set_aside):
                partition = self._mark_changed(self._partition(name))
                for one in list(partition.tasks) if task is None else [task]:
                    partition.reset(one, only_set_aside)
            case p.Describe(name):
                return describe(self._partitions[name], request, self._queue_id) if name in self._partitions else None
            case p.GetFlags(name):
                return flags_of(self._partitions[name], request) if name in self._partitions else None
            case p.GetNote(name):
                return self._note(name)
            case p.SetNote(note):
                return self._set_note(note)
            case p.ListPartitions():
                return list(self._partitions)
            case p.GetStatus(name, task):
                return self._partition(name).status(task)
            case p.GetStats():
                return self._current_stats()
            case p.BeginSnapshot(leased_as_done):
                client.snapshots[call.number] = TableSnapshot(self._partitions.values(), self.storage, leased_as_done)
            case p.NextChunk(snapshot):
                if snapshot not in client.snapshots:
                    raise UsageError("There is no such snapshot.")
                return client.snapshots[snapshot].next()
            case p.LeaseFor(holder):
                self._help(client, self._clients.get(holder))
            case p.ReleaseAll():
                count = len(client.leases)
                self._end_leases(client, None)
                return count
            case p.Goodbye(failed, acks):
                for lease in list(client.leases.values()) if acks else ():
                    self._acknowledge(lease.task, list(lease.rows.values()))
                count = sum(len(lease.rows) for lease in client.leases.values())
                self._close(client, "its client closed with an error" if failed else None)
                return count
        return None

    def _reserve(self, put: p.Reserve, call: Call) -> object:
        if call.starts is None:
            check_put(put)
            call.starts = [column.row_starts(put.rows) for column in put.columns]
        size, capacity = sum(starts[-1] for starts in call.starts), self._settings.capacity
        spills = self._settings.spill_dir is not None
        if size > capacity and not spills and not put.saved:
            raise DataError(
                f"This put has {size:,} bytes, and the queue's capacity is {capacity:,}. "
                "Put fewer rows at a time, raise capacity_bytes, or give a spill_dir."
            )
        if put.saved and any(row.id in self._partition(put.partition).table.rows for row in put.saved):
            raise DataError("This put restores a row that is already here.")
        partition, table_bytes = self._partition_for(put), 0
        if None in partition.targets(put) and not put.saved:
            is_first = next(iter(self._waiting.puts.calls), call) is call
            call.table_bytes = table_bytes = call.table_bytes or table_size.of_new_rows(put, len(partition.tasks))
            charge = self._table_memory.charge_with(table_bytes)
            if not is_first or charge > capacity:  # only values can be spilled, and not the record of their rows
                return _WAIT
            fits = self.storage.held + size + charge <= capacity
        else:
            fits = self.storage.held + size <= capacity * (1 if spills else _OVERFILL)
            fits = fits or (not spills and self._is_awaited(put))
        placed = self.storage.place(put.columns, call.starts, put.rows, on_disk=not fits) if fits or spills else None
        if placed is None:
            return _WAIT
        call.client.reservations[call.number] = Reservation(put, placed, table_bytes)
        self._table_memory.reserve(table_bytes)
        return self.storage.destinations(placed)

    def _commit(self, client: Client, reservation: int) -> p.Batch | None:
        """Return None if a shard was lost meanwhile. Unless this succeeds, the client must cancel the reservation."""
        if reservation not in client.reservations:
            raise UsageError("There is no such reservation.")
        put, placed, table_bytes = client.reservations[reservation]
        spans = all_spans(placed)
        if any(self.storage.is_lost(block) for block, _, _ in spans):
            return None
        partition = self._partition_for(put)
        self._check_row_limit(partition, put)
        before = len(partition.table.rows)
        rows, replaced = partition.write(put, placed, self._next_row)
        del client.reservations[reservation]
        self._table_memory.release(table_bytes)
        self._partitions[partition.name] = self._mark_changed(partition)
        self._next_row = max(self._next_row, max((row.id + 1 for row in rows), default=0))
        self.storage.discard(replaced)
        if self.storage.lost:
            self.rebuilder.check(block for block, _, _ in spans)
        self._stats.rows_put_total += len(partition.table.rows) - before
        self._stats.bytes_put_total += size_of(spans)
        batch = self._batch(partition.name, None, rows, [])
        return batch if put.target is None else p.Batch(put.target, batch.tags, [])

    def _check_row_limit(self, partition: Partition, put: p.Reserve) -> None:
        if (limit := self._settings.max_rows) is not None and (new := partition.targets(put).count(None)):
            held = sum(len(one.table.rows) for one in self._partitions.values())
            if held + new > limit:
                raise UsageError(
                    f"The queue holds {held:,} rows, and {new:,} more would exceed its capacity of {limit:,}. Clear "
                    "some, or raise max_rows (total_storage_size in the config of init)."
                )

    def _take(self, take: p.Take, call: Call) -> object:
        if (
            (partition := self._partitions.get(take.query.partition)) is None
            or call.client.frozen
            or call.client.holder.frozen
        ):
            return _WAIT
        query = take.query
        if query.least_version is None:
            ready = partition.task(query.task).ready(query)
            if rows := ready.take_unseen(take.count):
                return self._lease(partition, query, rows, call)
            if not partition.sealed and not ready.has_at_least(take.count):
                return _WAIT
        rows, final = self._next_rows(partition, take, call)
        return self._lease(partition, query, rows, call) if len(rows) == take.count or (rows and final) else _WAIT

    def _peek(self, peek: p.Peek, call: Call) -> object:
        partition = self._partitions.get(peek.query.partition)
        if partition is None or partition.version == peek.seen or call.client.holder.frozen:
            return _WAIT
        rows, final = self._next_rows(partition, peek, call)
        batch = self._batch(partition.name, None, rows, peek.query.fields)
        return p.Candidates(batch, partition.version, final) if rows else _WAIT

    def _take_chosen(self, take: p.TakeChosen, call: Call) -> p.Batch | None:
        partition = self._partitions.get(take.query.partition)
        if partition is None or not take.ids or call.client.holder.frozen:
            return None
        if not partition.task(take.query.task).ready(take.query).offered.keys() >= set(take.ids):
            return None
        if take.note is not None and not self._set_note(take.note):
            return None
        return self._lease(partition, take.query, partition.table.find(take.ids), call)

    def _locate(self, request: p.Locate, call: Call) -> p.Located:
        table = self._partition_of(request.rows).table
        if not (rows := table.find(request.rows.ids)):
            kinds = table.kinds(request.fields)
            return p.Located(list(kinds), [[p.Segment(kind, 0, None, 0, [])] for kind in kinds.values()], False)
        fields = expand_fields(rows, request.fields)
        spans = locate(self.storage, rows, fields)
        sizes = [size_of(column) for column in spans]
        lent = request.borrow and self._stats.lent_bytes + sum(sizes) <= self._settings.capacity // 2
        for index, column in enumerate(spans):
            self.storage.pin(column)
            call.client.pins.setdefault(call.number, {})[index] = column, sizes[index] * lent
        self._stats.lent_bytes += sum(sizes) * lent
        self._stats.bytes_read_total += sum(sizes)
        return p.Located(fields, [[self.storage.segment(span) for span in column] for column in spans], lent)

    def _ack_or_release(self, request: p.Ack | p.Release) -> None:
        partition = self._partition_of(request.rows)
        find = partition.still_leased if isinstance(request, p.Ack) and request.lenient else partition.leased
        if not (rows := list(dict.fromkeys(find(request.rows)))):
            return
        task = partition.task(request.rows.task or "")
        task.has_been_answered = True
        if isinstance(request, p.Ack):
            self._acknowledge(task, rows)
        else:
            self._mark_changed(partition)
            task.give_back(rows, "it was released" if request.failed else None)
            self._stats.rows_returned_total += len(rows)

    def _acknowledge(self, task: Task, rows: list[Row]) -> None:
        self._mark_changed(self._partitions[task.table.name])
        task.acknowledge(rows)
        self._stats.rows_acked_total += len(rows)

    def _note(self, name: str) -> p.Note:
        return self._notes.get(name) or p.Note(name, 0, b"")

    def _set_note(self, note: p.Note) -> bool:
        if is_current := self._note(note.name).version == note.version:
            self._notes[note.name] = p.Note(note.name, note.version + 1, note.value)
        return is_current

    def _remove(self, partition: Partition, rows: list[Row]) -> None:
        self.storage.discard(self._mark_changed(partition).remove(rows))

    def _seal(self, seal: p.Seal) -> None:
        partition = self._partitions[seal.partition] = self._mark_changed(self._partition(seal.partition))
        partition.sealed = seal.sealed
        for waiting in list(self._waiting.for_partition(seal.partition).calls):
            self._ungroup_if_holding(partition, waiting.client.holder)
        partition.table.positions = max(partition.table.positions, seal.positions)
        for task, names in seal.writes.items():
            partition.task(task).writes.update(names)

    def _current_stats(self) -> QueueStats:
        partitions, clients = self._partitions.values(), self._clients.values()
        ages = [self.now - lease.since for client in clients for lease in client.leases.values()]
        return dataclasses.replace(
            self._stats,
            rows=sum(len(partition.table.rows) for partition in partitions),
            bytes=self.storage.held + self._table_memory.charge,
            table_bytes=self._table_memory.total,
            values_lacking_copies=sum(block.kept for block in self.storage.lacking),
            spilled_bytes=self.storage.spilled,
            clients=sum(not client.closed for client in clients),
            waiting_puts=len(self._waiting.puts.calls),
            waiting_gets=sum(len(waiting.calls) for waiting in self._waiting.gets.values()),
            oldest_lease_seconds=max(ages, default=0.0),
            shards=[],
            tasks=[partition.status(task) for partition in partitions for task in partition.tasks],
        )

    # Waiting.

    def _attempt(self, call: Call) -> bool:
        """Try to answer a call. Return False if it has to wait."""
        try:
            answer = self._handle(call)
        except ShoalError as error:
            answer = error.with_traceback(None)
        if answer is not _WAIT:
            self.answers.append((call, answer))
        return answer is not _WAIT

    def _serve_waiting(self) -> None:
        """Retry the calls whose wait may be over, in the order in which they came."""
        while self._changed:
            self._retry(self._waiting.for_partition(name := self._changed.pop()))
            if partition := self._partitions.get(name):
                self._table_memory.recount(partition)
        self._retry(self._waiting.puts)

    def _retry(self, waiting: WaitList) -> None:
        for call in waiting.candidates() if waiting.calls else ():
            if self._attempt(call):
                self._waiting.remove(call, self.now)

    def _ungroup_if_holding(self, partition: Partition, client: Client) -> None:
        """A client that holds rows of a sealed partition gets its end sooner than others, so try its calls apart."""
        if partition.sealed and client.leases:
            self._waiting.ungroup(client.calls_for_it())

    def _is_awaited(self, put: p.Reserve) -> bool:
        """Return whether a consumer waits for this put. If so, it must get in even when the queue is overfull."""
        partition, calls = self._partition_for(put), self._waiting.for_partition(put.partition).first_of_each_group()
        queries = (call.body.query for call in calls if isinstance(call.body, p.WaitForRows))
        return any(partition.adds_scarcest_field(put, query) for query in queries)

    # Helpers.

    def _partition(self, name: str) -> Partition:
        """Return the partition. If there is none of that name, return an empty one without keeping it."""
        return self._partitions.get(name) or Partition(name, self._settings.max_attempts)

    def _partition_of(self, meta: p.Rows) -> Partition:
        if meta.queue and meta.queue != self._queue_id:
            raise StaleMetaError("This meta is from another queue, or from before a restore.")
        if len(meta.ids) != len(meta.leases):
            raise UsageError("This meta is malformed.")
        return self._partition(meta.partition)

    def _partition_for(self, put: p.Reserve) -> Partition:
        return self._partition(put.partition) if put.target is None else self._partition_of(put.target)

    def _mark_changed(self, partition: Partition) -> Partition:
        partition.version = next(self._numbers)
        self._changed.add(partition.name)
        return partition

    def _next_rows(self, partition: Partition, request: p.WaitForRows, call: Call) -> tuple[list[Row], bool]:
        task = partition.task(request.query.task)
        free = task.free
        try:
            return partition.next_rows(request.query, request.count, call.client.holder.id)
        except EndOfPartition:  # after a restore, this call is the first to say which fields the task needs
            self._changed.add(partition.name)
            raise
        finally:
            if task.free != free:  # it has dropped rows, which a later stage may be waiting for
                self._mark_changed(partition)

    def _lease(self, partition: Partition, query: p.Query, rows: list[Row], call: Call) -> p.Batch:
        task, client = self._mark_changed(partition).task(query.task), call.client.holder
        by_id, lease_id = {row.id: row for row in rows}, next(self._numbers)
        request = call.number if client is call.client else -lease_id
        task.lease(lease := Lease(lease_id, client.id, task, self.now, by_id, request, client.leases))
        self._ungroup_if_holding(partition, client)
        batch = self._batch(partition.name, lease, rows, query.fields)
        batch.warnings, task.warnings = task.warnings, []
        return batch

    def _batch(self, partition: str, lease: Lease | None, rows: list[Row], fields: list[p.Field]) -> p.Batch:
        task, lease_id = (None, 0) if lease is None else (lease.task.name, lease.id)
        runs = runs_of(rows) if fields else []
        lengths = [lengths_of(runs, name) for name in fields]
        meta = p.Rows(self._queue_id, partition, task, [row.id for row in rows], [lease_id] * len(rows))
        return p.Batch(meta, [row.tags for row in rows], lengths)

    def _help(self, client: Client, holder: Client | None) -> None:
        if holder is None or holder.closed:
            raise QueueClosedError("The loop that this worker reads for has ended.")
        if holder is client or holder.helps or client.helps or client.helpers or client.calls:
            raise UsageError("Only a new client can take rows for another, which must not be a helper itself.")
        client.helps = holder
        holder.helpers.append(client)

    def _close(self, client: Client, failure: str | None) -> None:
        client.closed = True
        for helper in client.helpers:
            self._close(helper, failure)
        for call in list(client.calls.values()):
            self._waiting.remove(call, self.now)
            self.answers.append((call, QueueClosedError("This client was closed while the call waited.")))
        self._end_leases(client, failure)

    def _end_leases(self, client: Client, failure: str | None) -> None:
        for lease in list(client.leases.values()):
            self._end_lease(lease, failure)

    def _end_lease(self, lease: Lease, failure: str | None) -> None:
        self._stats.rows_returned_total += len(lease.rows)
        self._mark_changed(self._partitions[lease.task.table.name])
        lease.task.give_back(list(lease.rows.values()), failure)

    def _cancel(self, client: Client, number: int, columns: list[int] | None = None) -> None:
        if pins := client.pins.get(number):
            for column in list(pins) if columns is None else pins.keys() & columns:
                spans, lent = pins.pop(column)
                self.storage.unpin(spans)
                self._stats.lent_bytes -= lent
            if not pins:
                del client.pins[number]
        elif number in client.calls:
            self._waiting.remove(call := client.calls[number], self.now)
            self.answers.append((call, UsageError("This call was cancelled.")))
        elif number in client.reservations:
            _, placed, table_bytes = client.reservations.pop(number)
            self.storage.discard(all_spans(placed))
            self._table_memory.release(table_bytes)
        elif number in client.leases:
            self._end_lease(client.leases[number], None)
        elif number in client.snapshots:
            client.snapshots.pop(number).close()
