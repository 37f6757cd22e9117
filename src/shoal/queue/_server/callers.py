"""The controller's record of each client, and of each call that a client has made."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from shoal.queue import _protocol as p
from shoal.queue._server.storage import Block, Span
from shoal.queue._server.table_snapshot import TableSnapshot
from shoal.queue._server.tasks import Lease


@dataclass(eq=False)
class Client:
    """All that a client holds, and must give up when it disconnects. Each dict is keyed by request number."""

    id: int
    frozen: bool = False  # it has been silent for longer than the lease timeout
    closed: bool = False
    calls: dict[int, "Call"] = field(default_factory=dict)  # those that are waiting
    reservations: dict[int, tuple[p.Reserve, list[list[Block]]]] = field(default_factory=dict)
    leases: dict[int, Lease] = field(default_factory=dict)
    pins: dict[int, dict[int, tuple[list[Span], int]]] = field(default_factory=dict)  # by column, with the bytes lent
    snapshots: dict[int, TableSnapshot] = field(default_factory=dict)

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
