"""The cluster as a trial sees it. Every call goes to the sweep, which alone deals with the real one."""

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shoal.cluster import Cluster, Draining, Node, ProcessEvent, ProcessSpec, Resources, Slot, Started
from shoal.errors import ClusterError
from shoal.tune import _messages as m
from shoal.tune._trials.sweep_link import SweepLink

AWAITS_TURN = "It waits for its turn in the sweep"


@dataclass(frozen=True, eq=False, kw_only=True)
class _Slot(Slot):
    number: int


class TrialCluster(Cluster):
    def __init__(self, link: SweepLink, job: m.Job) -> None:
        self.link, self.job = link, job
        self.numbers = itertools.count()
        self.offers: dict[int, m.Offer] = {}
        self._lock = threading.Lock()
        self._watchers: dict[int, Callable[[ProcessEvent], None]] = {}
        self._early: dict[int, list[ProcessEvent]] = {}  # notice may come before a slot's process is started
        link.listeners.append(self._on_message)

    @property
    def runtime(self) -> "_Runtime":
        """Each `fit()` takes a new one, whose claims then share one place in the sweep's line."""
        return _Runtime(self)

    def close(self) -> None:
        """The cluster is the sweep's, and stays open."""

    def watch(self, slot: int, notify: Callable[[ProcessEvent], None]) -> None:
        with self._lock:
            self._watchers[slot] = notify
            for event in self._early.pop(slot, ()):
                notify(event)

    def _on_message(self, message: m.Message) -> None:
        match message:
            case m.Offer(claim):
                self.offers[claim] = message
            case m.WorkerStarted(slot, pid):
                self._notify(slot, Started(pid))
            case m.WorkerDraining(slot, seconds):
                self._notify(slot, Draining(seconds))
            case m.WorkerExited(slot, exited):
                self._notify(slot, exited)
                self._watchers.pop(slot, None)

    def _notify(self, slot: int, event: ProcessEvent) -> None:
        with self._lock:
            (self._watchers.get(slot) or self._early.setdefault(slot, []).append)(event)


class _Runtime:
    def __init__(self, cluster: TrialCluster) -> None:
        self._cluster, self._link, self._number = cluster, cluster.link, next(cluster.numbers)
        self.host, self.encrypts_bulk = cluster.job.host, cluster.job.encrypts_bulk
        self.spans_machines = cluster.job.file_server is not None

    def nodes(self) -> list[Node]:
        return list(self._link.ask(m.Nodes(), list[Node]))

    def cards_without_bfloat16(self) -> list[str]:
        return list(self._link.ask(m.GpusWithoutBfloat16(), list[str]))

    def claim(self, resources: Resources) -> "_Claim":
        return _Claim(self._cluster, self._number, resources)

    def place(self, nodes: Sequence[Node | None]) -> list[Slot]:
        return _slots(self._link, m.Place(list(nodes)), {})

    def start(self, slot: Slot, spec: ProcessSpec, notify: Callable[[ProcessEvent], None]) -> None:
        self._cluster.watch(_number(slot), notify)
        self._link.send(m.Start(_number(slot), spec.entry, spec.payload, str(spec.log), spec.preload))

    def stop(self, slot: Slot) -> None:
        self._link.send(m.Kill(_number(slot)))

    def threads(self, slot: Slot) -> int:
        return int(self._link.ask(m.Threads(_number(slot)), int))

    def warm_up(self, modules: tuple[str, ...]) -> None:
        self._link.send(m.WarmUp(modules))


class _Claim:
    def __init__(self, cluster: TrialCluster, trainer: int, resources: Resources) -> None:
        self._cluster, self._trainer, self._number = cluster, trainer, next(cluster.numbers)
        self._resources = {name: float(amount) for name, amount in resources.items()}
        self._wanted: tuple[int, int, int] | None = (0, 0, 1)

    def want(self, at_least: int, at_most: int, *, minimum: int = 0, unit: int = 1) -> None:
        if self._wanted != (wanted := (minimum, at_most, unit)):
            self._wanted = wanted
            self._cluster.link.ask(m.Want(self._number, self._trainer, self._resources, *wanted))

    def room(self) -> int:
        offer = self._cluster.offers.get(self._number, m.Offer(self._number, 0))
        if offer.refusal is not None:
            raise ClusterError(offer.refusal)
        return offer.room

    def reserve(self, at_least: int, at_most: int) -> list[Slot]:
        if self.room() < at_least:
            return []
        self._wanted = None  # the sweep takes what it grants off what was wanted
        return _slots(self._cluster.link, m.Reserve(self._number, at_least, at_most), self._resources)

    def arriving(self) -> bool:
        return False

    def obstacle(self) -> str | None:
        return AWAITS_TURN

    def close(self) -> None:
        self._cluster.link.send(m.Close(self._number))


def _slots(link: SweepLink, question: m.Question, resources: Resources) -> list[Slot]:
    granted: list[m.Granted] = link.ask(question, list[m.Granted])
    return [_Slot(one.node, resources, one.gpu, one.host, number=one.slot) for one in granted]


def _number(slot: Slot) -> int:
    assert isinstance(slot, _Slot)
    return slot.number
