"""The cluster as a trial sees it. Each call goes over its link to the sweep, which alone deals with the real one."""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, get_args

import msgspec

from shoal._supervision import Boot, ChildLink
from shoal.cluster import Autoscaler, Cluster, Exited, Node, ProcessEvent, ProcessSpec, Resources, Slot
from shoal.errors import ClusterError
from shoal.tune import _messages as m

AWAITS_TURN = "It waits for its turn in the sweep"
_EVENT_CLASSES = {kind.__name__: kind for kind in get_args(ProcessEvent)}


class SweepLink(ChildLink):
    def __init__(self, boot: Boot, on_stop: Callable[[m.Stop], None]) -> None:
        super().__init__(boot, m.ToTrial)
        self.numbers = itertools.count(1)  # for questions, trainers and claims
        self.offers: dict[int, m.Offer] = {}
        self.slot_numbers: weakref.WeakKeyDictionary[Slot, int] = weakref.WeakKeyDictionary()
        self._on_stop, self._lock = on_stop, threading.Lock()
        self._answers: dict[int, Future[m.Answer]] = {}
        self._watchers: dict[int, Callable[[ProcessEvent], None]] = {}
        self._early: dict[int, list[ProcessEvent]] = {}  # notice may come before a slot's process is started
        self.listen(self._on_message, lambda pulse: m.Beat(pulse=pulse))

    def ask(self, question: m.Message, kind: Any = None) -> Any:
        """Wait for the answer, which is of that type. If the sweep has gone, this process is about to be killed."""
        question.asked = next(self.numbers)
        answer = self._answers[question.asked] = Future()
        self.send(question)
        if (error := answer.result().error) is not None:
            raise ClusterError(error)
        return msgspec.convert(answer.result().value, kind)

    def call(self, method: str, *arguments: Any, returns: Any = None) -> Any:
        return self.ask(m.Call(method, arguments), returns)

    def tell(self, method: str, *arguments: Any) -> None:
        """A call that is not waited for."""
        self.send(m.Call(method, arguments))

    def call_for_slots(self, method: str, *arguments: Any) -> list[Slot]:
        slots: dict[int, Slot] = self.call(method, *arguments, returns=dict[int, Slot])
        self.slot_numbers.update({slot: number for number, slot in slots.items()})
        return list(slots.values())

    def watch(self, slot: int, notify: Callable[[ProcessEvent], None]) -> None:
        with self._lock:
            self._watchers[slot] = notify
            for event in self._early.pop(slot, ()):
                notify(event)

    def _on_message(self, message: m.ToTrial) -> None:
        match message:
            case m.Answer(asked=asked):
                self._answers.pop(asked).set_result(message)
            case m.Offer(claim):
                self.offers[claim] = message
            case m.Stop():
                self._on_stop(message)
            case m.WorkerEvent(slot, kind, fields):
                event = msgspec.convert(fields, _EVENT_CLASSES[kind])
                with self._lock:
                    (self._watchers.get(slot) or self._early.setdefault(slot, []).append)(event)
                if isinstance(event, Exited):
                    self._watchers.pop(slot, None)


class TrialCluster(Cluster):
    def __init__(self, link: SweepLink, job: m.Job) -> None:
        self._link, self._job = link, job

    @property
    def runtime(self) -> "_Runtime":
        """Each `fit()` takes a new one, whose claims then share one place in the sweep's line."""
        return _Runtime(self._link, self._job)

    def close(self) -> None:
        """The cluster is the sweep's, and stays open."""


class _Runtime:
    def __init__(self, link: SweepLink, job: m.Job) -> None:
        self._link, self._number = link, next(link.numbers)
        self.host, self.encrypts_bulk, self.spans_machines = job.host, job.encrypts_bulk, job.file_server is not None

    def nodes(self) -> list[Node]:
        return list(self._link.call("nodes", returns=list[Node]))

    def autoscaler(self) -> Autoscaler | None:
        found: Autoscaler | None = self._link.call("autoscaler", returns=Autoscaler | None)
        return found

    def cards_without_bfloat16(self) -> list[str]:
        return list(self._link.call("cards_without_bfloat16", returns=list[str]))

    def claim(self, resources: Resources) -> "_Claim":
        return _Claim(self._link, self._number, resources)

    def place(self, nodes: Sequence[Node | None]) -> list[Slot]:
        return self._link.call_for_slots("place", list(nodes))

    def start(self, slot: Slot, spec: ProcessSpec, notify: Callable[[ProcessEvent], None]) -> None:
        self._link.watch(number := self._link.slot_numbers[slot], notify)
        self._link.tell("start", number, spec.entry, spec.payload, str(spec.log), spec.preload)

    def stop(self, slot: Slot) -> None:
        self._link.tell("stop", self._link.slot_numbers[slot])

    def threads(self, slot: Slot) -> int:
        return int(self._link.call("threads", self._link.slot_numbers[slot], returns=int))

    def warm_up(self, modules: tuple[str, ...]) -> None:
        self._link.tell("warm_up", modules)


class _Claim:
    def __init__(self, link: SweepLink, trainer: int, resources: Resources) -> None:
        self._link, self._trainer, self._number = link, trainer, next(link.numbers)
        self._resources = {name: float(amount) for name, amount in resources.items()}
        self._wanted: tuple[int, int, int] | None = (0, 0, 1)
        self._avoided = frozenset[str](), frozenset[str]()

    def want(self, at_least: int, at_most: int, *, minimum: int = 0, unit: int = 1) -> None:
        if self._wanted != (wanted := (minimum, at_most, unit)):
            self._wanted = wanted
            self._link.call("want", self._number, self._trainer, self._resources, *wanted)

    def avoid(self, barred: frozenset[str], last_resort: frozenset[str]) -> None:
        if self._avoided != (avoided := (barred, last_resort)):
            self._avoided = avoided
            self._link.call("avoid", self._number, self._trainer, self._resources, *avoided)

    def room(self) -> int:
        self._link.mark_progress()  # A trainer asks at every turn of its loop, and watches its workers itself.
        offer = self._link.offers.get(self._number, m.Offer(self._number, 0))
        if offer.refusal is not None:
            raise ClusterError(offer.refusal)
        return offer.room

    def reserve(self, at_least: int, at_most: int) -> list[Slot]:
        if self.room() < at_least:
            return []
        self._wanted = None  # the sweep takes what it grants off what was wanted
        return self._link.call_for_slots("reserve", self._number, at_least, at_most)

    def arriving(self) -> bool:
        return False

    def obstacle(self) -> str | None:
        return AWAITS_TURN

    def close(self) -> None:
        self._link.tell("close", self._number)
