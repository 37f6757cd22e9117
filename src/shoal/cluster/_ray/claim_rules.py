"""Decides which slots one claim should ask of Ray, keep or give back. It uses no clock and no actor itself.

Slots are requested one by one, so that each can be given back alone. That could leave two runs each holding half of
what it needs. So a claim that stays below its minimum gives back what it has, and waits for a whole group instead.

Ray cannot be told to prefer one node to another. So a claim asks for all its slots away from the nodes of last resort,
and for as many *fallbacks* on those nodes. It offers a fallback only for a request that Ray has left unanswered.
"""

import math
from dataclasses import dataclass, field

from shoal.cluster._resources import Node

MAX_PENDING = 1024
_SETTLE_S = 2.0  # Ray grants slots that are free at the same time within this long of each other
_ANSWER_S = 10.0  # and grants the first of them within this long
_FALLBACK_S = 5.0  # a request that Ray has not granted after this long is taken to have found no room
_LINGER_S = 1.0  # an unwanted slot is kept this long, because a lost worker's replacement soon asks for it
_RETRY_S = 1.0
_MAX_DOUBLINGS = 4


@dataclass(eq=False)
class Reservation:
    node: Node | None = None  # None until Ray has granted it
    devices: tuple[str, ...] = ()
    ready: bool = False  # whether its node's agent can start a process
    used: bool = False
    asked_at: float = 0.0
    asked_as_fallback: bool = False


@dataclass
class Changes:
    ask: list[Reservation] = field(default_factory=list)
    give_back: list[Reservation] = field(default_factory=list)
    await_group: bool = False
    forget_group: bool = False


class Demand:
    def __init__(self, patience_s: float) -> None:
        """`patience_s` is how long to hold too few slots before giving them back. It must differ between claims.

        Otherwise two claims could give back and ask again in step for ever. It doubles after each failed try, because
        on a busy node the missing slots may only be slow to start.
        """
        self.now = 0.0
        self.at_least = self.at_most = 0
        self.barred = self.last_resort = frozenset[str]()
        self.max_fallbacks = MAX_PENDING  # Ray's first autoscaler would add nodes for more than their nodes can hold
        self.reservations: list[Reservation] = []  # pending or granted, but not in use
        self._patience_s, self._doublings = patience_s, 0
        self._group: tuple[int, int] | None = None
        self._asked_at: float | None = None
        self._granted_at = self._failed_at = -math.inf
        self._surplus_since: float | None = None

    def want(self, at_least: int, at_most: int) -> None:
        self.at_least, self.at_most = at_least, at_most

    def granted(self, reservation: Reservation, node: Node, devices: tuple[str, ...]) -> None:
        reservation.node, reservation.devices, self._granted_at = node, devices, self.now

    def freed(self, reservation: Reservation) -> None:
        self.reservations.append(reservation)
        self._granted_at = max(self._granted_at, self.now - _SETTLE_S)

    def lost(self, reservation: Reservation) -> None:
        if reservation in self.reservations:
            self.reservations.remove(reservation)
            self._failed_at = self.now

    def group_ended(self) -> None:
        self._group = None

    def offered(self) -> list[Reservation]:
        """Return the usable slots. New ones are held back while more may follow, so a run starts at its full size."""
        preferred, fallbacks = self._by_choice()
        unanswered = sum(not one.ready and not self._may_come(one) for one in preferred)
        ready = [one for one in preferred if one.ready] + [one for one in fallbacks if one.ready][:unanswered]
        return [one for one in ready if one.used] if self._settling else ready

    def take(self, at_least: int, at_most: int) -> list[Reservation]:
        taken = self.offered()[:at_most]
        if len(taken) < at_least:
            return []
        for one in taken:
            one.used, self._doublings = True, 0
            self.reservations.remove(one)
        self.want(max(self.at_least - len(taken), 0), max(self.at_most - len(taken), 0))
        return taken

    @property
    def arriving(self) -> bool:
        if self._asked_at is None:
            return True
        unanswered = self._granted_at < self._asked_at and self.now - self._asked_at < _ANSWER_S
        preferred, fallbacks = self._by_choice()
        choosing = any(one.ready for one in fallbacks) and any(map(self._may_come, preferred))
        return unanswered or choosing or self._settling

    def advance(self) -> Changes:
        changes, held = Changes(), [one for one in self.reservations if one.node is not None]
        if self._group is not None and self._group != (self.at_least, self.at_most):
            self._group, changes.forget_group = None, True
        patience_s = self._patience_s * 2**self._doublings
        if 0 < len(held) < self.at_least and self.now - self._granted_at >= patience_s:
            self._doublings = min(self._doublings + 1, _MAX_DOUBLINGS)
            changes.give_back, self.reservations = self.reservations, []
            if self._group is None:
                self._group, changes.await_group = (self.at_least, self.at_most), True
        if self._group is None and self.now - self._failed_at >= _RETRY_S:
            count, (preferred, fallbacks) = min(self.at_most, MAX_PENDING + len(held)), self._by_choice()
            changes.ask = [Reservation(asked_at=self.now) for _ in range(count - len(preferred))]
            if self.last_resort:
                lacking = min(count - sum(one.node is not None for one in preferred), self.max_fallbacks)
                changes.ask += [Reservation(asked_as_fallback=True) for _ in range(lacking - len(fallbacks))]
            self.reservations += changes.ask
            if changes.ask and self._asked_at is None:
                self._asked_at = self.now
        self._give_back_surplus(changes)
        return changes

    def _give_back_surplus(self, changes: Changes) -> None:
        preferred, fallbacks = self._by_choice()
        lacking = max(self.at_most - sum(one.node is not None for one in preferred), 0)
        if not (surplus := preferred[self.at_most :] + fallbacks[lacking:]):
            self._surplus_since = None
        elif self._surplus_since is None:
            self._surplus_since = self.now
        elif self.now - self._surplus_since >= _LINGER_S:
            changes.give_back += surplus
            self.reservations = [one for one in self.reservations if one not in surplus]

    def _by_choice(self) -> tuple[list[Reservation], list[Reservation]]:
        """Return the preferred reservations and the fallbacks, each with the most useful first. None is barred."""
        preferred: list[Reservation] = []
        fallbacks: list[Reservation] = []
        for one in sorted(self.reservations, key=lambda one: (not one.ready, one.node is None)):
            if one.node is None:
                (fallbacks if one.asked_as_fallback else preferred).append(one)
            elif one.node.id not in self.barred:
                (fallbacks if one.node.id in self.last_resort else preferred).append(one)
        return preferred, fallbacks

    def _may_come(self, one: Reservation) -> bool:
        return not one.ready and self.now - one.asked_at < (_FALLBACK_S if one.node is None else 3 * _ANSWER_S)

    @property
    def _settling(self) -> bool:
        quiet_s = self.now - self._granted_at
        if any(one.node is None for one in self.reservations) and quiet_s < _SETTLE_S:
            return True
        return any(one.node is not None and not one.ready for one in self.reservations) and quiet_s < 3 * _ANSWER_S
