"""The controller's record of each client and its calls, and the order in which waiting calls are tried again."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from shoal.errors import QueueTimeoutError
from shoal.queue import _protocol as p
from shoal.queue._server.partition import Partition
from shoal.queue._server.placement import Block, Span, Storage
from shoal.queue._server.table_snapshot import TableSnapshot
from shoal.queue._server.tasks import Lease
from shoal.queue._stats import QueueStats


class Reservation(NamedTuple):
    put: p.Reserve
    placed: list[list[Block]]
    table_bytes: int  # what its new rows will take in the controller


@dataclass(eq=False)
class Client:
    """All that a client holds, and must give up when it disconnects. Each dict is keyed by request number."""

    id: int
    frozen: bool = False  # it has been silent for longer than the lease timeout
    closed: bool = False
    calls: dict[int, "Call"] = field(default_factory=dict)  # those that are waiting
    reservations: dict[int, Reservation] = field(default_factory=dict)
    leases: dict[int, Lease] = field(default_factory=dict)
    pins: dict[int, dict[int, tuple[list[Span], int]]] = field(default_factory=dict)  # by column, with the bytes lent
    snapshots: dict[int, TableSnapshot] = field(default_factory=dict)
    helps: "Client | None" = None  # the client to which the rows that this one takes are leased
    helpers: list["Client"] = field(default_factory=list)

    @property
    def holder(self) -> "Client":
        return self.helps or self

    def calls_for_it(self) -> list["Call"]:
        """Return its waiting calls, and those of its helpers."""
        return [call for client in (self, *self.helpers) for call in client.calls.values()]

    @property
    def finished(self) -> bool:
        """Whether it has said goodbye and no longer uses any of the queue's memory."""
        return self.closed and not (self.reservations or self.pins or self.snapshots)

    def uses(self, number: int) -> bool:
        return any(number in part for part in (self.calls, self.reservations, self.leases, self.pins, self.snapshots))


@dataclass(eq=False)
class Call:
    client: Client
    number: int
    body: p.Body
    since: float
    starts: list[Sequence[int]] | None = None  # for a put that has been checked, each column's `row_starts`
    table_bytes: int = 0  # for a put of new rows that has been tried, what they will take in the controller


class WaitList:
    """Waiting calls, in the order in which they came.

    Calls that would get the same answer form a group, and only a group's first call is tried. So a change to the queue
    costs the same however many calls wait.
    """

    def __init__(self) -> None:
        self.calls: OrderedDict[Call, tuple[int, Hashable]] = OrderedDict()  # each one's position and group
        self._groups: dict[Hashable, OrderedDict[Call, None]] = {}
        self._positions = itertools.count()

    def add(self, call: Call) -> None:
        self._join_group(call, next(self._positions), _group_key(call))

    def ungroup(self, call: Call) -> None:
        """Have a call tried by itself, because its answer now depends on its client. It keeps its position."""
        self._join_group(call, self._leave_group(call), call)

    def remove(self, call: Call) -> None:
        self._leave_group(call)
        del self.calls[call]

    def first_of_each_group(self) -> list[Call]:
        return [next(iter(group)) for group in self._groups.values()]

    def candidates(self) -> Iterator[Call]:
        """Yield each group's first call, oldest first. If the caller removes it, the group's next gets a turn too."""
        turns = sorted(self.calls[call] for call in self.first_of_each_group())
        while turns:
            _, key = heapq.heappop(turns)
            if group := self._groups.get(key):
                yield (call := next(iter(group)))
                if group and call not in group:
                    heapq.heappush(turns, self.calls[next(iter(group))])

    def _join_group(self, call: Call, position: int, key: Hashable) -> None:
        self.calls[call] = position, key
        self._groups.setdefault(key, OrderedDict())[call] = None

    def _leave_group(self, call: Call) -> int:
        position, key = self.calls[call]
        del self._groups[key][call]
        if not self._groups[key]:
            del self._groups[key]
        return position


class WaitLists:
    """One list for the puts that wait for room, and one for each partition's calls that wait for rows."""

    def __init__(self, stats: QueueStats) -> None:
        self.puts = WaitList()
        self.gets: dict[str, WaitList] = {}
        self._empty = WaitList()
        self._stats = stats

    def add(self, call: Call) -> None:
        call.client.calls[call.number] = call
        if isinstance(call.body, p.WaitForRows):
            self.gets.setdefault(call.body.query.partition, WaitList()).add(call)
        else:
            self.puts.add(call)

    def for_partition(self, partition: str) -> WaitList:
        return self.gets.get(partition, self._empty)

    def ungroup(self, calls: Iterable[Call]) -> None:
        for call in list(calls):
            if isinstance(call.body, p.WaitForRows):
                self.gets[call.body.query.partition].ungroup(call)

    def remove(self, call: Call, now: float) -> None:
        del call.client.calls[call.number]
        if isinstance(call.body, p.WaitForRows):
            waiting = self.gets[call.body.query.partition]
            waiting.remove(call)
            if not waiting.calls:
                del self.gets[call.body.query.partition]
            self._stats.get_waits_total += 1
            self._stats.get_wait_seconds_total += now - call.since
        else:
            self.puts.remove(call)
            self._stats.put_waits_total += 1
            self._stats.put_wait_seconds_total += now - call.since


def timeout_error(
    call: Call, partitions: Mapping[str, Partition], storage: Storage, table: int, settings: p.Settings
) -> QueueTimeoutError:
    """`table` is how much of the controller's memory counts against the capacity."""
    if not isinstance(call.body, p.WaitForRows):
        if not storage.nodes:
            return QueueTimeoutError("Every shard has been lost, and none has been replaced yet. Add a node for them.")
        size, capacity = sum(starts[-1] for starts in call.starts or ()), settings.capacity
        if settings.spill_dir is not None:
            return QueueTimeoutError(
                f"No room came for a put's rows. The controller's record of the rows cannot be spilled, and with them "
                f"it would pass the capacity of {capacity:,} bytes. Rows take room until they are cleared, even once "
                "acknowledged. Clear them, or raise capacity_bytes."
            )
        share = f", of which {table:,} are the controller's record of the rows" if table else ""
        return QueueTimeoutError(
            f"No room came for a put of {size:,} bytes: the queue holds {storage.held + table:,} of {capacity:,}"
            f"{share}. Rows take room until they are cleared, even once acknowledged. Clear them, raise "
            "capacity_bytes, or give a spill_dir."
        )
    query = call.body.query
    state = f"There is no such partition, only {list(partitions)[:20]}."
    if query.partition in partitions:
        state = partitions[query.partition].explain_wait(query)
    fields = ", ".join(map(p.format_field, query.fields))
    return QueueTimeoutError(f"No batch with {fields} came for {query.task!r} in {query.partition!r}. {state}")


def _group_key(call: Call) -> Hashable:
    match call.body:
        case p.WaitForRows():
            return msgspec.msgpack.encode(msgspec.structs.replace(call.body, timeout=None))
        # Puts of new rows get room strictly in order, so if the first cannot go on, none of the rest can.
        case p.Reserve(partition, rows, columns, target=None, keys=None, saved=None) if rows:
            return partition, *((column.field, column.kind) for column in columns)
    return call
