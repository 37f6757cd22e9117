"""The sweep's dealings with its cluster: it carries out what `Admission` decides, and what trials ask."""

import itertools
import math
import queue
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from shoal._supervision import Supervisor
from shoal.cluster import Claim, Draining, Exited, Node, ProcessEvent, ProcessSpec, Resources, ShareableRuntime, Slot
from shoal.errors import ClusterError
from shoal.tune import _messages as m
from shoal.tune._config import TrialFunction
from shoal.tune._sharing.admission import Action, Admission, Evict, Lend, Notice, Refuse, Request
from shoal.tune._sharing.capacity import Capacity, Shape, describe, shape_of

_NODES_S = 0.5


@dataclass(eq=False)
class Allocation:
    """What one trial's process has been given. Requests and offers are by claim, and places in the line by trainer."""

    name: str
    own_slot: Slot
    logs: Path
    requests: dict[int, Request] = field(default_factory=dict)
    offers: dict[int, m.Offer] = field(default_factory=dict)
    positions: dict[int, int] = field(default_factory=dict)
    slots: dict[int, Slot] = field(default_factory=dict)


class Broker:
    def __init__(self, runtime: ShareableRuntime, trainable: TrialFunction, supervisor: Supervisor[m.ToSweep]) -> None:
        self._runtime, self._send, self._wake = runtime, supervisor.send, supervisor.wake
        self._capacity = Capacity(shares_cpus=runtime.shares_cpus)
        shape = shape_of({"CPU": 1} if trainable.resources is None else trainable.resources)
        self.admission = Admission(
            self._capacity, shape, passes_on=trainable.resources is None, trains=trainable.trains, lag_s=runtime.lag_s
        )
        self.startable = 0  # how many more trials could start
        self._claims: dict[Shape, Claim] = {}  # one for all trials, so that a slot passes straight to the next
        self._allocations: dict[str, Allocation] = {}
        self._holders: dict[int, Allocation] = {}  # by the number of the slot
        self._started: set[int] = set()
        self._numbers = itertools.count()
        self._events: queue.SimpleQueue[tuple[int, ProcessEvent]] = queue.SimpleQueue()
        self._listed_at = -math.inf

    def advance(self) -> None:
        admission = self.admission
        if admission.now - self._listed_at >= _NODES_S:
            self._claim(admission.next_trial.shape)  # first, since a new claim has the autoscaler's limits read afresh
            self._listed_at = admission.now
            self._capacity.update(self._runtime.nodes(), self._runtime.autoscaler())
        while True:
            shapes = {request.shape for request in (*admission.requests, admission.next_trial)}
            avoided = {shape: admission.avoided(shape) for shape in shapes}
            for shape in shapes:
                self._claim(shape).avoid(*avoided[shape])
            actions = admission.advance({shape: self._claim(shape).room() for shape in shapes}, self.startable)
            for action in actions:
                self._act(action)
            if not any(isinstance(action, Lend) for action in actions):
                break
        for request in (*admission.requests, admission.next_trial):
            if not request.barred <= avoided[request.shape][0]:  # the room may be on a node that it has barred
                request.room = 0
        for shape, claim in self._claims.items():
            claim.want(*admission.wants.get(shape, (0, 0)))
        for allocation in self._allocations.values():
            for number, request in allocation.requests.items():
                if allocation.offers.get(number) != (offer := m.Offer(number, request.room, request.refusal)):
                    allocation.offers[number] = offer
                    self._send(allocation.name, offer)

    @property
    def without_trainer(self) -> int:
        """How many trials have started no trainer."""
        return sum(not allocation.positions for allocation in self._allocations.values())

    def waiting_for(self) -> str | None:
        """What the sweep lacks, if its own trials are not what stands in the way."""
        admission = self.admission
        if admission.stalled is not None:
            return f"A trial needs {admission.stalled}"
        line = [one for one in (*admission.requests, admission.next_trial) if one.short > one.room]
        if not line or self._allocations.keys() - {request.trial for request in line}:
            return None
        return f"A trial needs {line[0].short} x {describe(line[0].shape)}, which others on the cluster are using"

    def avoid(self, barred: frozenset[str], last_resort: frozenset[str]) -> None:
        """Keep trials' own processes off these nodes. None is barred if the sweep has no other."""
        wanted = self.admission.next_trial
        has_other = not barred or self._capacity.fits_outside(wanted.shape, barred)
        wanted.barred, wanted.last_resort = barred if has_other else frozenset(), last_resort

    def reserve_trial(self) -> Slot | None:
        """A slot for the next trial's own process, if one may start now. Follow it with `admit`."""
        wanted = self.admission.next_trial
        if not wanted.room:
            return None
        slots = self._claim(wanted.shape).reserve(1, 1) if wanted.shape else self._runtime.place([None])
        return slots[0] if slots else None

    def admit(self, allocation: Allocation) -> None:
        self._allocations[allocation.name] = allocation
        self.admission.trial_started(allocation.name)

    def release(self, allocation: Allocation) -> None:
        """The trial's process has gone, so kill all that it started. That is done once `slots` is empty."""
        del self._allocations[allocation.name]
        self.admission.trial_ended(allocation.name)
        for number in list(allocation.slots):
            self._kill(number)

    def serve(self, allocation: Allocation, call: m.Call) -> object:
        """Carry out a call on a trial's `Runtime` or `Claim`, in which trainers, claims and slots are numbers."""
        match call:
            case m.Call("nodes"):
                return sorted(self._runtime.nodes(), key=lambda node: node.id != allocation.own_slot.node.id)
            case m.Call("autoscaler"):
                return self._runtime.autoscaler()
            case m.Call("cards_without_bfloat16"):
                return self._runtime.cards_without_bfloat16()
            case m.Call("want", [claim, trainer, resources, minimum, more, unit]):
                self.admission.wanted(self._request(allocation, claim, trainer, resources), minimum, more, unit)
                self.advance()
            case m.Call("avoid", [claim, trainer, resources, barred, last_resort]):
                request = self._request(allocation, claim, trainer, resources)
                request.barred, request.last_resort = frozenset(barred), frozenset(last_resort)
                self.advance()
            case m.Call("reserve", [claim, at_least, at_most]):
                self.advance()  # the offer may be out of date
                request, slots = allocation.requests[claim], []
                if request.room >= at_least:
                    slots = self._claim(request.shape).reserve(at_least, min(at_most, request.room))
                return {self._lease(allocation, slot, request): slot for slot in slots}
            case m.Call("place", [given]):
                nodes = [node or allocation.own_slot.node for node in msgspec.convert(given, list[Node | None])]
                return {self._lease(allocation, slot, None): slot for slot in self._runtime.place(nodes)}
            case m.Call("close", [claim]) if claim in allocation.requests:
                self.admission.closed(allocation.requests.pop(claim))
            case m.Call("start", [number, entry, payload, log, preload]) if number in allocation.slots:
                if not Path(log).parent.is_dir():  # the trial is on a machine with a disk of its own
                    log = allocation.logs / Path(log).name
                spec = ProcessSpec(entry, payload, Path(log), tuple(preload))
                self._runtime.start(allocation.slots[number], spec, lambda event: self._notify(number, event))
                self._started.add(number)
            case m.Call("start", [number, *_]):
                self._tell(allocation, number, Exited("node_lost", 0, "the sweep took back its place"))
            case m.Call("stop", [number]) if number in allocation.slots:
                self._kill(number)
            case m.Call("threads", [number]):
                return self._runtime.threads(allocation.slots[number]) if number in allocation.slots else 1
            case m.Call("warm_up", [modules]):
                self._runtime.warm_up(tuple(modules))
        return None

    def pass_on_events(self) -> None:
        while not self._events.empty():
            number, event = self._events.get()
            self._tell(self._holders[number], number, event)
            if isinstance(event, Draining):
                self.admission.draining(number)
            elif isinstance(event, Exited):
                self._free(number)

    def close(self) -> None:
        for claim in self._claims.values():
            claim.close()

    def _claim(self, shape: Shape) -> Claim:
        if shape not in self._claims:
            self._claims[shape] = self._runtime.claim(dict(shape))
        return self._claims[shape]

    def _request(self, allocation: Allocation, claim: int, trainer: int, resources: Resources) -> Request:
        """The request that stands for a trial's claim. The claim's first call opens it."""
        if claim not in allocation.requests:
            position = allocation.positions.setdefault(trainer, next(self._numbers))
            allocation.requests[claim] = Request(allocation.name, position, shape_of(resources))
            self.admission.opened(allocation.requests[claim])
            self._listed_at = -math.inf  # nobody is refused on an old list of nodes
        return allocation.requests[claim]

    def _act(self, action: Action) -> None:
        match action:
            case Lend(str(name)) if name in self._allocations:
                self._runtime.unreserve(self._allocations[name].own_slot)
            case Notice(int(number), seconds):
                self._tell(self._holders[number], number, Draining(seconds))
            case Evict(int(number)):
                self._kill(number)
            case Refuse(request, need) if request is self.admission.next_trial:
                raise ClusterError(
                    f"No trial can start: its process needs {need}. with_resources() sets what it reserves."
                )
            case Refuse(request, need):
                request.refusal = f"This trial can never fit: its trainer needs {need}."
                self.admission.closed(request)

    def _tell(self, allocation: Allocation, number: int, event: ProcessEvent) -> None:
        self._send(allocation.name, m.WorkerEvent(number, type(event).__name__, event))

    def _lease(self, allocation: Allocation, slot: Slot, request: Request | None) -> int:
        number = next(self._numbers)
        self._holders[number], allocation.slots[number] = allocation, slot
        if request is not None:
            self.admission.granted(request, number)
        return number

    def _notify(self, number: int, event: ProcessEvent) -> None:
        self._events.put((number, event))
        self._wake()

    def _kill(self, number: int) -> None:
        self._runtime.stop(self._holders[number].slots[number])
        if number not in self._started:
            self._free(number)

    def _free(self, number: int) -> None:
        del self._holders.pop(number).slots[number]
        self._started.discard(number)
        self.admission.freed(number)
