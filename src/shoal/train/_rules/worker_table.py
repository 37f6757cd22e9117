"""A run's workers: who there is, who has which rank, and how many more to ask for."""

import enum
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from shoal.train._messages import HeldShards, Placement


class State(enum.Enum):
    STARTING = enum.auto()  # asked for, and not heard from yet
    IDLE = enum.auto()  # outside the function
    RUNNING = enum.auto()  # inside it
    READY = enum.auto()  # inside its loop, waiting for a plan
    UNWINDING = enum.auto()  # told to leave the function
    LEAVING = enum.auto()  # told to exit, or killed


@dataclass(eq=False)
class Worker:
    name: str
    node: str
    born: float
    state: State = State.STARTING
    rank: int | None = None
    """Its rank in the last generation that it was in."""
    silent_by: float = math.inf
    """When it counts as frozen."""
    answer_by: float = math.inf
    """When it is killed for not having done as told."""
    leave_by: float | None = None
    """Set once it has notice, or is surplus."""
    progress_at: float = 0.0
    progress: int = 0
    stack: str = ""
    # These describe its present call of the function.
    holds: int | None = None
    shards: HeldShards = field(default_factory=HeldShards)
    joined: bool = False
    returned: bool = False
    saves: int = 0
    """Checkpoints that it was told to write, and has not yet."""
    retrying: bool = False
    """It is trying a failed write again."""
    raised_at: int | None = None
    """It has raised, and still holds the state after this many steps."""

    def __str__(self) -> str:
        return self.name if self.rank is None else f"{self.name} (rank {self.rank})"


class WorkerTable:
    def __init__(self, minimum: int, maximum: int, resize_interval_s: float) -> None:
        self.minimum, self.maximum = minimum, maximum
        self.unit = 1
        """A group's size must be a multiple of this. Workers beyond the last multiple wait as spares."""
        self.workers: dict[str, Worker] = {}
        self.members: dict[str, Worker] = {}
        """The workers of the present generation, by rank."""
        self._interval = resize_interval_s
        self._entitled = 0  # up to this size, a new worker is a replacement and not growth
        self._room_since: float | None = None

    def add(self, workers: Iterable[Worker]) -> None:
        self.workers.update((worker.name, worker) for worker in workers)
        self._entitled = max(self._entitled, len(self.staying()))

    def listens_to(self, name: str) -> bool:
        """Once a worker has been dismissed or evicted, nothing that it says counts."""
        return name in self.workers and self.workers[name].state is not State.LEAVING

    def having(self, *states: State) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.state in states]

    def staying(self) -> list[Worker]:
        return [w for w in self.workers.values() if w.state is not State.LEAVING and w.leave_by is None]

    def outsiders(self) -> list[Worker]:
        """Spares and newcomers."""
        return [w for w in self.workers.values() if w.state is not State.LEAVING and w.name not in self.members]

    def dispensable(self) -> list[Worker]:
        """The fewest that could go and leave a group, the most junior. None while others are on their way out."""
        staying = sorted(self.staying(), key=_seniority)
        left = (len(staying) - 1) // self.unit * self.unit
        return staying[left:] if left >= self.minimum and len(staying) == len(self.workers) else []

    def refusal(self, minimum: int, maximum: int) -> str:
        """Why that range cannot be had, if it cannot."""
        if maximum - maximum % self.unit >= minimum:
            return ""
        count = minimum if minimum == maximum else f"{minimum} to {maximum}"
        return (
            f"The engine's layout needs a multiple of {self.unit} workers, and {count} were asked for. "
            f"Ask for {minimum + -minimum % self.unit}."
        )

    def rescale(self, minimum: int, maximum: int) -> None:
        self._limit(minimum, maximum)
        self._entitled = self.maximum

    def require_multiples(self, unit: int) -> str:
        """Returns a refusal if the range has none."""
        self.unit = unit
        if not (refusal := self.refusal(self.minimum, self.maximum)):
            self._limit(self.minimum, self.maximum)
            self._entitled = min(self._entitled, self.maximum)
        return refusal

    def seatable(self, workers: list[Worker]) -> list[Worker]:
        """As many as make a group, the most senior first."""
        return sorted(workers, key=_seniority)[: len(workers) - len(workers) % self.unit]

    def _limit(self, minimum: int, maximum: int) -> None:
        self.minimum, self.maximum = minimum + -minimum % self.unit, maximum - maximum % self.unit
        for surplus in sorted(self.staying(), key=_seniority)[self.maximum :]:
            surplus.leave_by = math.inf

    def back_off(self) -> None:
        """Treat the next replacement as growth, which waits for the interval."""
        self._entitled = len(self.staying())

    def shortfall(self, now: float, room: int, *, eager: bool, may_grow: bool) -> tuple[int, int] | None:
        """The least and the most workers to ask for now. An eager run has no work that growth would disturb."""
        have = len(self.staying())
        if not room or have >= self.maximum:
            self._room_since = None
        elif self._room_since is None:
            self._room_since = now
        if have < self.minimum:
            return self.minimum - have, (self.maximum if eager else max(self._entitled, self.minimum)) - have
        if self._room_since is None:
            return None
        if eager or (may_grow and now - self._room_since >= self._interval):
            return 1, self.maximum - have
        if may_grow and have < self._entitled:
            return 1, self._entitled - have
        return None

    def seat(self, workers: Iterable[Worker], *, fill_gaps: bool) -> dict[str, Placement]:
        """Make these the members, with each node's ranks together.

        Survivors keep their order. New workers follow them, or with `fill_gaps` take the vacant ranks.
        """
        ordered = sorted(workers, key=_seniority)
        if fill_gaps:
            taken = {worker.rank for worker in ordered}
            vacant: Iterator[int] = (rank for rank in itertools.count() if rank not in taken)
            wish = {worker: next(vacant) if worker.rank is None else worker.rank for worker in ordered}
            ordered.sort(key=wish.__getitem__)
        sizes = Counter(worker.node for worker in ordered)
        node_ranks = {node: index for index, node in enumerate(sizes)}
        ordered.sort(key=lambda worker: node_ranks[worker.node])
        placements = {}
        for node, neighbours in itertools.groupby(enumerate(ordered), key=lambda pair: pair[1].node):
            for local_rank, (rank, worker) in enumerate(neighbours):
                worker.rank = rank
                placements[worker.name] = Placement(rank, len(ordered), local_rank, sizes[node], node_ranks[node])
        for unseated in self.members.values():
            if unseated.name not in placements:
                unseated.rank = None
        self.members = {worker.name: worker for worker in ordered}
        return placements

    def provisional_placements(self, newcomers: list[Worker]) -> Iterator[tuple[Worker, Placement]]:
        """What a newcomer's code sees until it joins: the last rank, so never a second rank 0."""
        inside = self.having(State.RUNNING, State.READY) if newcomers else []
        sizes = Counter(worker.node for worker in inside)
        node_ranks = {node: index for index, node in enumerate(sizes)}
        for rank, newcomer in enumerate(newcomers, len(inside)):
            sizes[node := newcomer.node] += 1
            node_rank = node_ranks.setdefault(node, len(node_ranks))
            yield newcomer, Placement(rank, rank + 1, sizes[node] - 1, sizes[node], node_rank)


def _seniority(worker: Worker) -> tuple[float, float]:
    return math.inf if worker.rank is None else worker.rank, worker.born
