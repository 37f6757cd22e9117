"""Decides which trial gets which part of the cluster. It takes events and returns actions, and does no I/O.

Each trial's own process reserves one slot. Its trainers make *requests* for more slots, for their workers.

1. Requests that lack their minimum wait in one line, in the order in which their trainers first asked. New trials come
   last. No request passes another that needs the same resource, so a large one cannot starve.
2. A request gets its whole minimum or nothing.
3. Those that wait give way to the head of the line: trials lend their own slots, and trainers that have lost a part of
   their minimum give up the rest. So whatever the head lacks is held by trials that are at work, and that will end.
4. Room that nobody in the line wants goes to elastic trainers. They give it back once that would let the head start.
"""

import heapq
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field

from msgspec import Struct

from shoal.tune._sharing.capacity import Capacity, Fit, Shape, names_in, worth

EVICTION_S = 30.0
"""How long a waiting trainer has to save before it loses a slot. A trainer at work leaves in its own time."""
# A new trial may be about to ask for workers. Few are started at a time, or hundreds would end up waiting.
_NEW_AT_ONCE, _NEW_S = 8, 1.0
_NEW_AT_ONCE_IF_ASKING, _NEW_IF_ASKING_S = 2, 30.0


@dataclass(eq=False)
class Request:
    trial: Hashable
    position: float
    """Its trainer's place in the line."""
    shape: Shape
    minimum: int = 0
    more: int = 0
    """How many further slots would be of use."""
    unit: int = 1
    barred: frozenset[str] = frozenset()
    last_resort: frozenset[str] = frozenset()
    """The nodes that it wants to avoid, as in `Claim.avoid`."""
    staying: list[Hashable] = field(default_factory=list)
    leaving: dict[Hashable, float] = field(default_factory=dict)
    """The slots that have had notice, and when each is taken."""
    room: int = 0
    """How many it may reserve now."""
    closed: bool = False
    refusal: str | None = None

    @property
    def short(self) -> int:
        """How many slots it lacks of its minimum."""
        return max(self.minimum - len(self.staying), 0)

    @property
    def surplus(self) -> int:
        return max(len(self.staying) - self.minimum, 0) if self.minimum else 0

    @property
    def held(self) -> int:
        return len(self.staying) + len(self.leaving)


class Lend(Struct):
    """Release the reservation of the trial's own process."""

    trial: Hashable


class Notice(Struct):
    """Tell the slot's worker to leave within that time."""

    slot: Hashable
    seconds: float


class Evict(Struct):
    slot: Hashable


class Refuse(Struct):
    """The request can never fit. `need` says what it needs."""

    request: Request
    need: str


Action = Lend | Notice | Evict | Refuse


class Admission:
    def __init__(
        self, capacity: Capacity, own_shape: Shape, *, passes_on: bool, trains: bool = False, lag_s: float = 0
    ) -> None:
        """With `passes_on`, a trial lends its own slot as soon as it starts a trainer.

        `trains` says that trials are known to start trainers. `lag_s` is how long freed room takes to show.
        """
        self.now = 0.0
        self.requests: list[Request] = []
        self.next_trial = Request(None, math.inf, own_shape)
        self.wants: dict[Shape, tuple[int, int]] = {}
        """What to ask of the cluster: the fewest slots that would be of use, and the most."""
        self.stalled: str | None = None
        """What is needed that no trial's end will bring."""
        self._capacity, self._passes_on, self._lag_s = capacity, passes_on, lag_s
        self._reserved: dict[Hashable, bool] = {}  # for every trial, whether it still has its own slot
        self._new_since: dict[Hashable, float] = {}  # for those that have neither reported nor started a trainer
        self._owners: dict[Hashable, Request] = {}
        self._trials_ask = trains
        self._changed_at = 0.0
        self._actions: list[Action] = []

    # Events. `now` is set before them, and `advance` comes after.

    def trial_started(self, trial: Hashable) -> None:
        self._reserved[trial], self._new_since[trial] = True, self.now
        self.next_trial.room, self._changed_at = 0, self.now

    def trial_reported(self, trial: Hashable) -> None:
        self._new_since.pop(trial, None)

    def trial_ended(self, trial: Hashable) -> None:
        """Its slots still count until they are freed."""
        del self._reserved[trial]
        self._new_since.pop(trial, None)
        self._changed_at = self.now
        for request in [request for request in self.requests if request.trial == trial]:
            self.closed(request)

    def opened(self, request: Request) -> None:
        self.requests.append(request)
        self._trials_ask, self._changed_at = True, self.now
        self._new_since.pop(request.trial, None)
        if self._passes_on:
            self._lend(request.trial)

    def wanted(self, request: Request, minimum: int, more: int, unit: int = 1) -> None:
        if not request.closed:
            request.minimum, request.more, request.unit = minimum, more, unit

    def closed(self, request: Request) -> None:
        self.wanted(request, 0, 0)
        request.closed, request.room = True, 0
        if not request.held and request in self.requests:
            self.requests.remove(request)

    def granted(self, request: Request, slot: Hashable) -> None:
        request.staying.append(slot)
        request.more, request.room = max(request.more - 1, 0), max(request.room - 1, 0)
        self._owners[slot], self._changed_at = request, self.now

    def draining(self, slot: Hashable) -> None:
        """The slot's node has notice, so the cluster itself will end the worker."""
        if (request := self._owners.get(slot)) is not None and slot in request.staying:
            request.staying.remove(slot)
            request.leaving[slot] = math.inf

    def freed(self, slot: Hashable) -> None:
        if (request := self._owners.pop(slot, None)) is None:
            return
        if request.leaving.pop(slot, None) is None:
            request.staying.remove(slot)
        self._changed_at = self.now
        if request.closed:
            self.closed(request)

    def advance(self, rooms: Mapping[Shape, int], startable: int) -> list[Action]:
        """Set each request's `room`, given the cluster's room by shape and how many more trials could start.

        After a `Lend` there is more room, so call this again.
        """
        self.wants, self.stalled = {}, None
        for request in self.requests:
            request.room = 0
        patience = _NEW_IF_ASKING_S if self._trials_ask else _NEW_S
        new = sum(self.now - since < patience for since in self._new_since.values())
        self._plan_trials(startable, new)
        fits = self._fits()
        left = dict(rooms)
        contended = self._serve_line(fits, left)
        if not (new and self._trials_ask):
            self._share_out([one for one in self.requests if self._may_grow(one, contended)], left)
        for request, fit in fits.items():
            if fit is Fit.LATER:
                self._ask_for_nodes(request, contended)
        for request in self.requests:
            for slot in [slot for slot, deadline in request.leaving.items() if deadline <= self.now]:
                request.leaving[slot] = self.now + EVICTION_S
                self._actions.append(Evict(slot))
        actions, self._actions = self._actions, []
        return actions

    def avoided(self, shape: Shape) -> tuple[frozenset[str], frozenset[str]]:
        """The nodes to bar and those of last resort, for the claim that all requests of this shape share.

        The first in the line is barred only from the nodes that it has barred itself, so that one trial that keeps
        failing cannot hold up the others. A node that any trial avoids is the last resort of all.
        """
        everyone = (*self.requests, self.next_trial)
        asking = [one for one in everyone if one.shape == shape and (one.short or one.more)]
        first = min((one for one in asking if one.short), key=lambda one: one.position, default=None)
        barred = first.barred if first else frozenset[str]().union(*(one.barred for one in asking))
        return barred, frozenset[str]().union(*(one.barred | one.last_resort for one in everyone))

    def _plan_trials(self, startable: int, new: int) -> None:
        idle = new + len({request.trial for request in self.requests if request.short})
        limit = max(_NEW_AT_ONCE_IF_ASKING if self._trials_ask else _NEW_AT_ONCE, len(self._reserved) - idle)
        count = min(startable, limit - idle)
        if not self._passes_on and not all(self._reserved.values()):
            # What they have lent is for workers, and not for further trials.
            count = int(min(count, self._capacity.most(self.next_trial.shape) - len(self._reserved)))
        self.next_trial.minimum, self.next_trial.more, self.next_trial.room = int(count > 0), max(count, 0), 0

    # The line.

    def _fits(self) -> dict[Request, Fit]:
        """The line, with how each request fits the cluster. A trainer's requests must all fit at once."""
        requests = (*self.requests, self.next_trial)
        minima: Counter[tuple[float, Shape]] = Counter()
        for request in requests:
            minima[request.position, request.shape] += request.minimum
        fits = {}
        for request in sorted((one for one in requests if one.short), key=lambda one: one.position):
            count = minima[request.position, request.shape]
            fit = fits[request] = self._capacity.fit(request.shape, count)
            if fit is Fit.NEVER:
                self._actions.append(Refuse(request, self._capacity.shortage(request.shape, count)))
            elif fit is Fit.LATER:
                self.stalled = self.stalled or self._capacity.shortage(request.shape, count)
        return fits

    def _serve_line(self, fits: dict[Request, Fit], left: dict[Shape, int]) -> dict[str, Shape | None]:
        """Returns the resources that the line wants, each with the one shape that may still have some of it."""
        contended: dict[str, Shape | None] = {}
        stuck: set[Shape] = set()
        for request in (request for request, fit in fits.items() if fit in (Fit.NOW, Fit.ALONE)):
            shape, names = request.shape, names_in(request.shape)
            # A cluster that takes time to reserve may get on with it for all those of the head's shape.
            if shape in stuck or all(contended.get(name, shape) == shape for name in names):
                self._want(shape, request.short, request.more if request is self.next_trial else request.short)
            if any(contended.get(name, shape) != shape for name in names):
                contended |= dict.fromkeys(names)
            elif fits[request] is Fit.NOW and left[shape] >= request.short:
                request.room = request.short
                left[shape] -= request.short
                contended |= dict.fromkeys(names, shape)
            else:
                stuck.add(shape)
                if fits[request] is Fit.ALONE and not names & contended.keys() and not self._in_the_way(request):
                    request.room = request.short
                elif not names & contended.keys():  # or else those ahead have yet to take what is theirs
                    self._make_room(request, left[shape], fits)
                contended |= dict.fromkeys(names)
        return contended

    def _want(self, shape: Shape, at_least: int, at_most: int) -> None:
        first, so_far = self.wants.get(shape, (at_least, 0))
        self.wants[shape] = first, so_far + at_most

    def _ask_for_nodes(self, request: Request, contended: dict[str, Shape | None]) -> None:
        """Show an autoscaler all that a request could use, unless that would hold room which the line needs."""
        shape = request.shape
        if shape in self.wants or not names_in(shape) & contended.keys():
            self._want(shape, request.short, max(request.short, request.more))
        # An autoscaler adds no node for a group that would only fit without the trial's own slot.
        if self._capacity.autoscaler and request is not self.next_trial and worth(self.next_trial.shape, shape):
            self._lend(request.trial)

    def _in_the_way(self, head: Request) -> float:
        """How many of the head's slots others hold."""
        own_slots = sum(self._reserved.values()) * worth(self.next_trial.shape, head.shape)
        others = (one for one in self.requests if one.position != head.position)
        return own_slots + sum(one.held * worth(one.shape, head.shape) for one in others)

    def _make_room(self, head: Request, room: int, fits: dict[Request, Fit]) -> None:
        """Have others give way to the head of the line, which has `room` and needs more."""
        rivals = {one: each for one in self.requests if (each := worth(one.shape, head.shape))}
        own = sum(one.held * each for one, each in rivals.items() if one.position == head.position)
        unheld = self._capacity.count(head.shape) - self._in_the_way(head) - own  # if the sweep is the only user
        free = max(room, unheld) if self.now - self._changed_at < self._lag_s else room
        if fits[head] is Fit.NOW and free >= head.short:
            return
        if head is not self.next_trial and worth(self.next_trial.shape, head.shape):
            lenders = [one.trial for one in fits if one is not self.next_trial and self._reserved[one.trial]]
            for trial in lenders:
                self._lend(trial)
            if lenders:
                return
        waiting = {one.position for one in fits}
        unfit = {one.position for one, fit in fits.items() if fit in (Fit.LATER, Fit.NEVER)}
        for rival in (one for one in rivals if one.position in waiting):
            gives_way = rival.position > head.position or (rival.position != head.position and rival.position in unfit)
            for slot in [*rival.leaving, *(rival.staying if gives_way else ())]:
                self._give_notice(rival, slot, EVICTION_S)
        coming = sum(len(one.leaving) * each for one, each in rivals.items())
        spare = sum(one.surplus // one.unit * one.unit * each for one, each in rivals.items())
        if max(room, unheld) + coming + spare >= head.short - 1e-6:
            for rival, slot in self._surplus(rivals, head.short - free - coming):
                self._give_notice(rival, slot, EVICTION_S if rival.position in waiting else math.inf)

    def _surplus(self, rivals: dict[Request, float], lacking: float) -> Iterator[tuple[Request, Hashable]]:
        """The newest slots of those that have the most to spare."""
        while lacking > 1e-6 and (able := [one for one in rivals if one.surplus >= one.unit]):
            rival = max(able, key=lambda one: (one.surplus, one.position))
            lacking -= rival.unit * rivals[rival]
            yield from ((rival, slot) for slot in rival.staying[-rival.unit :])

    def _give_notice(self, request: Request, slot: Hashable, seconds: float) -> None:
        if slot in request.staying:
            request.staying.remove(slot)
        elif request.leaving[slot] < math.inf:
            return
        request.leaving[slot] = self.now + seconds
        self._actions.append(Notice(slot, seconds))

    def _lend(self, trial: Hashable) -> None:
        if self._reserved[trial]:
            self._reserved[trial], self._changed_at = False, self.now
            self._actions.append(Lend(trial))

    # Growth.

    def _may_grow(self, request: Request, contended: dict[str, Shape | None]) -> bool:
        if request.room < request.short or request.more <= request.room:
            return False
        return all(contended.get(name, request.shape) == request.shape for name in names_in(request.shape))

    def _share_out(self, growers: list[Request], left: dict[Shape, int]) -> None:
        """Give out the room that is left, a unit at a time, each to the request that has the fewest slots."""
        for one in growers:
            self._want(one.shape, 1, one.more - one.room)
        heap = [(len(one.staying) + one.room, index, one) for index, one in enumerate(growers)]
        heapq.heapify(heap)
        while heap:
            size, index, one = heapq.heappop(heap)
            if (step := one.unit - size % one.unit) <= min(left[one.shape], one.more - one.room):
                one.room += step
                left[one.shape] -= step
                heapq.heappush(heap, (size + step, index, one))
