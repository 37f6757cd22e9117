"""Those whom the ledger serves: what each client holds, and the lines in which calls wait."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from shoal.queue import _protocol as p
from shoal.queue._frozen import FrozenTable
from shoal.queue._stats import QueueStats
from shoal.queue._storage import Block, Span
from shoal.queue._tasks import Lease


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


class Lines:
    """Calls that wait, in the order in which they came: for room, and for the rows of each partition."""

    def __init__(self, stats: QueueStats) -> None:
        self.puts: dict[Call, None] = {}
        self.gets: dict[str, dict[Call, None]] = {}
        self._stats = stats

    def join(self, call: Call) -> None:
        call.client.calls[call.number] = call
        if isinstance(call.body, p.Take | p.Peek):
            self.gets.setdefault(call.body.query.partition, {})[call] = None
        else:
            self.puts[call] = None

    def leave(self, call: Call, now: float) -> None:
        del call.client.calls[call.number]
        if isinstance(call.body, p.Take | p.Peek):
            line = self.gets[call.body.query.partition]
            del line[call]
            if not line:
                del self.gets[call.body.query.partition]
            self._stats.get_waits_total += 1
            self._stats.get_wait_seconds_total += now - call.since
        else:
            del self.puts[call]
            self._stats.put_waits_total += 1
            self._stats.put_wait_seconds_total += now - call.since
