"""The sweep's dealings with its cluster: it carries out what `Admission` decides, and what trials ask."""

import functools
import itertools
import math
import queue
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from shoal.cluster import (
    Claim,
    Draining,
    Exited,
    ProcessEvent,
    ProcessSpec,
    ShareableRuntime,
    Slot,
    Started,
    format_resources,
)
from shoal.errors import ClusterError
from shoal.tune import _messages as m
from shoal.tune._config import Trainable
from shoal.tune._sharing.admission import Action, Admission, Evict, Lend, Notice, Refuse, Request
from shoal.tune._sharing.capacity import Capacity, Shape, resources_in, shape_of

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
    slots: set[int] = field(default_factory=set)


@dataclass
class _Lease:
    allocation: Allocation
    slot: Slot
    started: bool = False


class Broker:
    def __init__(
        self,
        runtime: ShareableRuntime,
        trainable: Trainable,
        send: Callable[[str, m.Message], None],
        wake: Callable[[], None],
    ) -> None:
        self._runtime, self._send, self._wake = runtime, send, wake
        self._capacity = Capacity(shares_cpus=runtime.shares_cpus)
        shape = shape_of({"CPU": 1} if trainable.resources is None else trainable.resources)
        self.admission = Admission(
            self._capacity,
            shape,
            passes_on=trainable.resources is None,
            trials_ask=trainable.trains,
            lag_s=runtime.lag_s,
        )
        self.startable = 0
        """How many more trials could start."""
        self._claims: dict[Shape, Claim] = {}  # one for all trials, so that a slot passes straight to the next
        self._allocations: dict[str, Allocation] = {}
        self._leases: dict[int, _Lease] = {}
        self._numbers = itertools.count()
        self._events: queue.SimpleQueue[tuple[int, ProcessEvent]] = queue.SimpleQueue()
        self._listed_at = -math.inf

    def advance(self) -> None:
        admission = self.admission
        if admission.now - self._listed_at >= _NODES_S:
            self._listed_at = admission.now
            self._capacity.update(self._runtime.nodes(), autoscales=self._runtime.autoscales())
        while True:
            shapes = {request.shape for request in (*admission.requests, admission.next_trial)}
            actions = admission.advance({shape: self._claim(shape).room() for shape in shapes}, self.startable)
            for action in actions:
                self._act(action)
            if not any(isinstance(action, Lend) for action in actions):
                break
        for shape, claim in self._claims.items():
            claim.want(*admission.wants.get(shape, (0, 0)))
        for allocation in self._allocations.values():
            for number, request in allocation.requests.items():
                self._offer(allocation, m.Offer(number, request.room))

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
        each = format_resources(resources_in(line[0].shape)) or "a node"
        return f"A trial needs {line[0].short} x {each}, which others on the cluster are using"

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

    def serve(self, allocation: Allocation, message: m.ClusterRequest) -> object:
        """Returns the answer, if it is a question."""
        match message:
            case m.Nodes():
                return sorted(self._runtime.nodes(), key=lambda node: node.id != allocation.own_slot.node.id)
            case m.GpusWithoutBfloat16():
                return self._runtime.cards_without_bfloat16()
            case m.Want():
                self._on_want(allocation, message)
            case m.Reserve(claim, at_least, at_most):
                self.advance()  # the offer may be out of date
                request, slots = allocation.requests[claim], []
                if request.room >= at_least:
                    slots = self._claim(request.shape).reserve(at_least, min(at_most, request.room))
                return [self._lease(allocation, slot, request) for slot in slots]
            case m.Place(nodes):
                slots = self._runtime.place([node or allocation.own_slot.node for node in nodes])
                return [self._lease(allocation, slot, None) for slot in slots]
            case m.Close(claim) if claim in allocation.requests:
                self.admission.closed(allocation.requests.pop(claim))
            case m.Start():
                self._start(allocation, message)
            case m.Kill(number) if number in allocation.slots:
                self._kill(number)
            case m.Threads(number):
                return self._runtime.threads(self._leases[number].slot) if number in allocation.slots else 1
            case m.WarmUp(modules):
                self._runtime.warm_up(modules)
        return None

    def pass_on_events(self) -> None:
        while not self._events.empty():
            number, event = self._events.get()
            name = self._leases[number].allocation.name
            match event:
                case Started(pid):
                    self._send(name, m.WorkerStarted(number, pid))
                case Draining(seconds):
                    self.admission.draining(number)
                    self._send(name, m.WorkerDraining(number, seconds))
                case Exited():
                    self._free(number)
                    self._send(name, m.WorkerExited(number, event))

    def close(self) -> None:
        for claim in self._claims.values():
            claim.close()

    def _claim(self, shape: Shape) -> Claim:
        if shape not in self._claims:
            self._claims[shape] = self._runtime.claim(resources_in(shape))
        return self._claims[shape]

    def _act(self, action: Action) -> None:
        match action:
            case Lend(str(name)) if name in self._allocations:
                self._runtime.unreserve(self._allocations[name].own_slot)
            case Notice(int(number), seconds):
                self._send(self._leases[number].allocation.name, m.WorkerDraining(number, seconds))
            case Evict(int(number)):
                self._kill(number)
            case Refuse(request, need) if request is self.admission.next_trial:
                raise ClusterError(
                    f"No trial can start: its process needs {need}. with_resources() sets what it reserves."
                )
            case Refuse(request, need):
                allocation = self._allocations[str(request.trial)]
                number = next(number for number, one in allocation.requests.items() if one is request)
                self._offer(allocation, m.Offer(number, 0, f"This trial can never fit: its trainer needs {need}."))
                self.admission.closed(request)

    def _offer(self, allocation: Allocation, offer: m.Offer) -> None:
        last = allocation.offers.get(offer.claim)
        if last != offer and not (last and last.refusal):
            allocation.offers[offer.claim] = offer
            self._send(allocation.name, offer)

    def _on_want(self, allocation: Allocation, want: m.Want) -> None:
        if want.claim not in allocation.requests:
            position = allocation.positions.setdefault(want.trainer, next(self._numbers))
            allocation.requests[want.claim] = Request(allocation.name, position, shape_of(want.resources))
            self.admission.opened(allocation.requests[want.claim])
            self._listed_at = -math.inf  # nobody is refused on an old list of nodes
        self.admission.wanted(allocation.requests[want.claim], want.minimum, want.more, want.unit)
        self.advance()

    def _lease(self, allocation: Allocation, slot: Slot, request: Request | None) -> m.Granted:
        self._leases[number := next(self._numbers)] = _Lease(allocation, slot)
        allocation.slots.add(number)
        if request is not None:
            self.admission.granted(request, number)
        return m.Granted(number, slot.node, slot.gpu, slot.host)

    def _start(self, allocation: Allocation, start: m.Start) -> None:
        if (lease := self._leases.get(start.slot)) is None:
            exited = Exited("node_lost", 0, "the sweep took back its place")
            self._send(allocation.name, m.WorkerExited(start.slot, exited))
            return
        log = Path(start.log)
        if not log.parent.is_dir():  # the trial is on a machine with a disk of its own
            log = allocation.logs / log.name
        spec = ProcessSpec(start.entry, start.payload, log, start.preload)
        self._runtime.start(lease.slot, spec, functools.partial(self._notify, start.slot))
        lease.started = True

    def _notify(self, number: int, event: ProcessEvent) -> None:
        self._events.put((number, event))
        self._wake()

    def _kill(self, number: int) -> None:
        self._runtime.stop(self._leases[number].slot)
        if not self._leases[number].started:
            self._free(number)

    def _free(self, number: int) -> None:
        self._leases.pop(number).allocation.slots.remove(number)
        self.admission.freed(number)
