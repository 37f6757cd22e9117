"""Those whom the ledger serves: what each client holds, and the lines in which calls wait."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from shoal.errors import QueueTimeoutError
from shoal.queue import _protocol as p
from shoal.queue._server.frozen_table import FrozenTable
from shoal.queue._server.partition import Partition
from shoal.queue._server.storage import Block, Span
from shoal.queue._server.table import shown
from shoal.queue._server.tasks import Lease
from shoal.queue._stats import QueueStats


@dataclass(eq=False)
class Client:
    """What is given up when a connection ends. Each part is found by the number of the request that made it."""

    id: int
    frozen: bool = False
    closed: bool = False
    calls: dict[int, "Call"] = field(default_factory=dict)
    reservations: dict[int, tuple[p.Reserve, list[list[Block]]]] = field(default_factory=dict)
    leases: dict[int, Lease] = field(default_factory=dict)
    pins: dict[int, dict[int, tuple[list[Span], int]]] = field(default_factory=dict)
    """By column, with the bytes that count as lent."""
    snapshots: dict[int, FrozenTable] = field(default_factory=dict)

    @property
    def finished(self) -> bool:
        """It has said goodbye, and has no more use for any memory."""
        return self.closed and not (self.reservations or self.pins or self.snapshots)

    def uses(self, number: int) -> bool:
        return any(number in part for part in (self.calls, self.reservations, self.leases, self.pins, self.snapshots))


@dataclass(eq=False)
class Call:
    client: Client
    number: int
    body: p.Body
    since: float
    starts: list[Sequence[int]] | None = None


_Lane = OrderedDict[Call, None]


class Line:
    """Calls that wait, in the order in which they came.

    Those that would get the same answer share a lane, and only its first is tried. So a change costs the same however
    many wait.
    """

    def __init__(self) -> None:
        self.calls: OrderedDict[Call, tuple[int, Hashable]] = OrderedDict()
        """Each one's place, and its lane."""
        self._lanes: dict[Hashable, _Lane] = {}
        self._places = itertools.count()

    def add(self, call: Call) -> None:
        self._seat(call, next(self._places), _question(call))

    def set_apart(self, call: Call) -> None:
        """Its answer may now depend on whose it is. It keeps its place."""
        self._seat(call, self._unseat(call), call)

    def remove(self, call: Call) -> None:
        self._unseat(call)
        del self.calls[call]

    def firsts(self) -> list[Call]:
        return [next(iter(lane)) for lane in self._lanes.values()]

    def candidates(self) -> Iterator[Call]:
        """Each lane's first, and its next once that has been removed."""
        turns = sorted(self.calls[call] for call in self.firsts())
        while turns:
            _, key = heapq.heappop(turns)
            if lane := self._lanes.get(key):
                yield (call := next(iter(lane)))
                if lane and call not in lane:
                    heapq.heappush(turns, self.calls[next(iter(lane))])

    def _seat(self, call: Call, place: int, key: Hashable) -> None:
        self.calls[call] = place, key
        self._lanes.setdefault(key, _Lane())[call] = None

    def _unseat(self, call: Call) -> int:
        place, key = self.calls[call]
        del self._lanes[key][call]
        if not self._lanes[key]:
            del self._lanes[key]
        return place


class Lines:
    """One line for room, and one for the rows of each partition."""

    def __init__(self, stats: QueueStats) -> None:
        self.puts = Line()
        self.gets: dict[str, Line] = {}
        self._nobody = Line()
        self._stats = stats

    def join(self, call: Call) -> None:
        call.client.calls[call.number] = call
        if isinstance(call.body, p.Take | p.Peek):
            self.gets.setdefault(call.body.query.partition, Line()).add(call)
        else:
            self.puts.add(call)

    def of(self, partition: str) -> Line:
        return self.gets.get(partition, self._nobody)

    def set_apart(self, calls: Iterable[Call]) -> None:
        for call in list(calls):
            if isinstance(call.body, p.Take | p.Peek):
                self.gets[call.body.query.partition].set_apart(call)

    def leave(self, call: Call, now: float) -> None:
        del call.client.calls[call.number]
        if isinstance(call.body, p.Take | p.Peek):
            line = self.gets[call.body.query.partition]
            line.remove(call)
            if not line.calls:
                del self.gets[call.body.query.partition]
            self._stats.get_waits_total += 1
            self._stats.get_wait_seconds_total += now - call.since
        else:
            self.puts.remove(call)
            self._stats.put_waits_total += 1
            self._stats.put_wait_seconds_total += now - call.since


def timed_out(call: Call, partitions: Mapping[str, Partition], held: int, capacity: int) -> QueueTimeoutError:
    if not isinstance(call.body, p.Take | p.Peek):
        size = sum(starts[-1] for starts in call.starts or ())
        return QueueTimeoutError(
            f"No room came for a put of {size:,} bytes: the queue holds {held:,} of {capacity:,}. Rows take room "
            "until they are cleared, even once acknowledged. Clear them, raise capacity_bytes, or give a spill_dir."
        )
    query = call.body.query
    state = f"There is no such partition, only {list(partitions)[:20]}."
    if query.partition in partitions:
        state = partitions[query.partition].explain_wait(query)
    fields = ", ".join(map(shown, query.fields))
    return QueueTimeoutError(f"No batch with {fields} came for {query.task!r} in {query.partition!r}. {state}")


def _question(call: Call) -> Hashable:
    match call.body:
        case p.Take() | p.Peek():
            return msgspec.msgpack.encode(msgspec.structs.replace(call.body, timeout=None))
        case p.Reserve(partition, rows, columns, target=None, keys=None, origins=None) if rows:  # these go in turn
            return partition, *((column.field, column.kind) for column in columns)
    return call
