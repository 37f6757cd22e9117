"""A run's workers: which there are, which has which rank, and how many more to ask for."""

import enum
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from shoal._supervision import Watchdog
from shoal.train._messages import HeldShards, Placement


class State(enum.Enum):
    STARTING = enum.auto()  # asked for, and not heard from yet
    IDLE = enum.auto()  # outside the function
    RUNNING = enum.auto()  # inside the function
    READY = enum.auto()  # inside the function's loop, waiting for a plan
    UNWINDING = enum.auto()  # told to leave the function
    LEAVING = enum.auto()  # told to exit, or killed


@dataclass(eq=False)
class Worker:
    name: str
    node: str
    started_at: float
    watchdog: Watchdog
    state: State = State.STARTING
    rank: int | None = None  # in the last generation that it was in
    leave_by: float | None = None  # set once it has notice to leave, or is above the maximum
    hung_since: float | None = None  # set if it was in a group that has been aborted for making no progress
    faulty_at: tuple[int, int] | None = None  # the generation and the step in which it has computed wrongly
    has_worked: bool = False  # It has been in a group that made progress.
    noticed_at: float = math.inf
    # The rest describe its present call of the function.
    holds: int | None = None  # how many steps its state has had, if it has any
    shards: HeldShards = field(default_factory=HeldShards)
    outdated: bool = False  # Its state differs from its replicas', and does not count until it has taken theirs.
    copied_from: str | None = None  # whose state it has taken, until the next commit
    joined: bool = False
    returned: bool = False
    pending_saves: int = 0
    retrying: bool = False  # whether it is trying a failed write again
    raised_at: int | None = None  # it has raised, and still holds the state after this many steps

    def disown_state(self) -> None:
        self.outdated, self.holds = True, None

    def __str__(self) -> str:
        return self.name if self.rank is None else f"{self.name} (rank {self.rank})"


class WorkerTable:
    def __init__(self, minimum: int, maximum: int, resize_interval_s: float) -> None:
        self.minimum, self.maximum = minimum, maximum
        self.unit = 1
        """A group's size must be a multiple of this. Workers beyond the last multiple wait as spares."""
        self.workers: dict[str, Worker] = {}
        self.members: dict[str, Worker] = {}
        """The workers of the present generation, in order of rank."""
        self._interval = resize_interval_s
        self._replace_up_to = 0  # Up to this size a new worker is a replacement, which does not wait for the interval.
        self._room_since: float | None = None
        self.grow_after = -math.inf
        """Until then the run asks for no more than its minimum."""

    def add(self, workers: Iterable[Worker]) -> None:
        self.workers.update((worker.name, worker) for worker in workers)
        self._replace_up_to = max(self._replace_up_to, len(self.staying()))

    def listens_to(self, name: str) -> bool:
        """Once a worker has been dismissed or evicted, nothing that it says counts."""
        return name in self.workers and self.workers[name].state is not State.LEAVING

    def in_state(self, *states: State) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.state in states]

    def staying(self) -> list[Worker]:
        return [w for w in self.workers.values() if w.state is not State.LEAVING and w.leave_by is None]

    def non_members(self) -> list[Worker]:
        """Spares and newcomers."""
        return [w for w in self.workers.values() if w.state is not State.LEAVING and w.name not in self.members]

    def removable(self) -> list[Worker]:
        """The fewest and newest workers whose going would still leave a group. None while others are leaving."""
        staying = sorted(self.staying(), key=_rank_then_age)
        left = (len(staying) - 1) // self.unit * self.unit
        return staying[left:] if left >= self.minimum and len(staying) == len(self.workers) else []

    def refusal(self, minimum: int, maximum: int) -> str:
        """Why no group has a size in that range. Empty if one has."""
        if maximum - maximum % self.unit >= minimum:
            return ""
        count = minimum if minimum == maximum else f"{minimum} to {maximum}"
        return (
            f"The engine's layout needs a multiple of {self.unit} workers, and {count} were asked for. "
            f"Ask for {minimum + -minimum % self.unit}."
        )

    def rescale(self, minimum: int, maximum: int) -> None:
        self._set_range(minimum, maximum)
        self._replace_up_to = self.maximum

    def require_multiples(self, unit: int) -> str:
        """Narrow the range to multiples of `unit`. Returns a refusal if it has none."""
        self.unit = unit
        if not (refusal := self.refusal(self.minimum, self.maximum)):
            self._set_range(self.minimum, self.maximum)
            self._replace_up_to = min(self._replace_up_to, self.maximum)
        return refusal

    def _set_range(self, minimum: int, maximum: int) -> None:
        self.minimum, self.maximum = minimum + -minimum % self.unit, maximum - maximum % self.unit
        for surplus in sorted(self.staying(), key=_rank_then_age)[self.maximum :]:
            surplus.leave_by = math.inf

    def delay_replacements(self) -> None:
        """Treat the next replacement as growth, which waits for the interval."""
        self._replace_up_to = len(self.staying())

    def to_request(self, now: float, room: int, *, eager: bool, may_grow: bool) -> tuple[int, int] | None:
        """The least and the most workers to ask for now. An `eager` run has no work that growth would disturb."""
        have = len(self.staying())
        if not room or have >= self.maximum:
            self._room_since = None
        elif self._room_since is None:
            self._room_since = now
        if have < self.minimum:
            return self.minimum - have, (self.maximum if eager else max(self._replace_up_to, self.minimum)) - have
        if self._room_since is None or now < self.grow_after:
            return None
        if eager or (may_grow and now - self._room_since >= self._interval):
            return 1, self.maximum - have
        if may_grow and have < self._replace_up_to:
            return 1, self._replace_up_to - have
        return None

    def largest_group(self, workers: list[Worker]) -> list[Worker]:
        """As many of these as make a multiple of the unit. The newest are left out."""
        return sorted(workers, key=_rank_then_age)[: len(workers) - len(workers) % self.unit]

    def assign_ranks(self, workers: Iterable[Worker], *, fill_gaps: bool) -> dict[str, Placement]:
        """Make these the members, with each node's ranks together.

        Survivors keep their order. New workers follow them, or with `fill_gaps` take the vacant ranks.
        """
        ordered = sorted(workers, key=_rank_then_age)
        if fill_gaps:
            taken = {worker.rank for worker in ordered}
            vacant = (rank for rank in itertools.count() if rank not in taken)
            ordered.sort(key=lambda worker: next(vacant) if worker.rank is None else worker.rank)
        sizes = Counter(worker.node for worker in ordered)
        node_ranks = {node: index for index, node in enumerate(sizes)}
        ordered.sort(key=lambda worker: node_ranks[worker.node])
        for former in self.members.values():
            former.rank = None
        placements = {}
        for node, neighbours in itertools.groupby(enumerate(ordered), key=lambda pair: pair[1].node):
            for local_rank, (rank, worker) in enumerate(neighbours):
                worker.rank = rank
                placements[worker.name] = Placement(rank, len(ordered), local_rank, sizes[node], node_ranks[node])
        self.members = {worker.name: worker for worker in ordered}
        return placements

    def provisional_placements(self, newcomers: list[Worker]) -> Iterator[tuple[Worker, Placement]]:
        """What a newcomer's code sees until it joins. It is the last rank, so there is never a second rank 0."""
        inside = self.in_state(State.RUNNING, State.READY) if newcomers else []
        sizes = Counter(worker.node for worker in inside)
        node_ranks = {node: index for index, node in enumerate(sizes)}
        for rank, newcomer in enumerate(newcomers, len(inside)):
            sizes[node := newcomer.node] += 1
            node_rank = node_ranks.setdefault(node, len(node_ranks))
            yield newcomer, Placement(rank, rank + 1, sizes[node] - 1, sizes[node], node_rank)


def _rank_then_age(worker: Worker) -> tuple[float, float]:
    return math.inf if worker.rank is None else worker.rank, worker.started_at
