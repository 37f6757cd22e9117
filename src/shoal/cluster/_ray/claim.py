"""A `Claim` on Ray. It starts and kills the actors that hold slots, as its `Demand` decides."""

import functools
import logging
import random

from shoal.cluster._agents import AgentRuntime
from shoal.cluster._ray.autoscaler import AutoscalerWatch
from shoal.cluster._ray.calls import MAX_EARLY_DEATHS, Actor, ActorExit, RayCalls
from shoal.cluster._ray.claim_rules import MAX_PENDING, Demand, Reservation
from shoal.cluster._resources import Node, Resources, format_resources, room_on, why_no_node_fits
from shoal.cluster._runtime import Slot
from shoal.errors import ClusterError

_PATIENCE_S = (4.0, 8.0)
_log = logging.getLogger("shoal")


class RayClaim:
    """The runtime's lock guards all of its state."""

    def __init__(self, runtime: AgentRuntime, calls: RayCalls, watch: AutoscalerWatch, resources: Resources) -> None:
        self.nodes: list[Node] = []  # the cluster's nodes, as the runtime last listed them
        self._runtime, self._calls, self._watch, self._resources = runtime, calls, watch, dict(resources)
        self._minimum = 0
        self._demand = Demand(random.SystemRandom().uniform(*_PATIENCE_S))
        self._actors: dict[Reservation, Actor] = {}
        self._in_use: dict[Slot, Reservation] = {}
        self._group: Actor | None = None
        self._passed_over: set[str] = set()  # the nodes that had no slot for it when it began to wait for its group
        self._wish = self._avoided = frozenset[str](), frozenset[str]()  # the caller's sets, and those that Ray has
        self._problem: str | None = None
        self._early_deaths: set[int] = set()  # when pending actors died, in whole seconds, so that a burst counts once
        self._begun = self.closed = False

    def want(self, at_least: int, at_most: int, *, minimum: int = 0, unit: int = 1) -> None:
        with self._runtime.changed:
            changed = (at_least, at_most) != (self._demand.at_least, self._demand.at_most)
            self._demand.want(at_least, at_most)
            self._minimum = minimum
        if changed:
            self._runtime.wake()

    def avoid(self, barred: frozenset[str], last_resort: frozenset[str]) -> None:
        if (barred, last_resort) != self._wish:
            with self._runtime.changed:
                self._wish = barred, last_resort
                self._apply_wish(barred)
            self._runtime.wake()

    def room(self) -> int:
        with self._runtime.changed:
            self._check()
            return len(self._demand.offered())

    def reserve(self, at_least: int, at_most: int) -> list[Slot]:
        with self._runtime.changed:
            self._check()
            slots = []
            for one in self._demand.take(at_least, at_most):
                assert one.node is not None
                slots.append(slot := self._runtime.add_slot(one.node, self._resources, one.devices, self._freed))
                self._in_use[slot], self._begun, self._problem = one, True, None
            return slots

    def arriving(self) -> bool:
        with self._runtime.changed:
            return self._demand.arriving

    def obstacle(self) -> str | None:
        with self._runtime.changed:
            if problem := self._problem or self._why_never():
                return problem
            if self._lacks_nodes and (autoscaler := self._watch.latest()) is not None:
                if self._watch.is_current:
                    return autoscaler.waiting_note
                return None  # it is not known yet whether there is one
            return why_no_node_fits(self._resources, self.nodes)

    def close(self) -> None:
        with self._runtime.changed:
            self.closed = True
            for one in list(self._demand.reservations):
                self._give_back(one)
            self._forget_group()
        self._calls.flush()  # the caller may go on to `ray.shutdown()`

    def advance(self, now: float, avoid: frozenset[str]) -> None:
        """Bring the reservations up to date with the agents, and then carry out what the demand decides."""
        demand = self._demand
        demand.now = now
        is_new = self._minimum and not (self._begun or demand.reservations or self._group)
        if is_new and self._lacks_nodes and (self._why_never() or not self._watch.is_current):
            return  # the autoscaler must not start machines for a run that is about to be refused
        avoid |= demand.barred
        self._apply_wish(avoid)
        avoided = avoid, demand.last_resort
        for one in list(demand.reservations):
            if one.node is None:
                if avoided != self._avoided:  # it may be stuck on a bad node, or barred from one that has recovered
                    self._give_back(one)
            elif self._runtime.why_excluded(one.node) is not None:
                self.forget(one.node)
            elif one.node.id in demand.barred:
                self._give_back(one)
            # A slot that was used before already has its modules preloaded, and more would only delay its next process.
            elif self._runtime.keep_agent(one.node, preload=not one.used):
                one.ready = self._runtime.is_ready(one.node)
            else:
                self._give_back(one)
        if avoided != self._avoided:
            self._avoided = avoided
            self._forget_group()
        if demand.last_resort:
            demand.max_fallbacks = room_on([one for one in self.nodes if one.id in demand.last_resort], self._resources)
        changes = demand.advance()
        for one in changes.give_back:
            self._give_back(one)
        if changes.forget_group and self._group is not None:
            self._group.kill()
        if changes.await_group:
            wanted = demand.at_least, min(demand.at_most, demand.at_least + MAX_PENDING)
            self._group = self._calls.await_group(self._resources, *wanted, avoid, self._on_group)
            had_slots = {one.node.id for one in changes.give_back if one.node is not None}
            self._passed_over = {node.id for node in self.nodes} - had_slots
        if self._group is not None:
            self._keep_awaited_nodes(avoid)
        for one in changes.ask:
            granted, on_exit = functools.partial(self._on_grant, one), functools.partial(self._on_end, one)
            only = demand.last_resort if one.asked_as_fallback else ()
            self._actors[one] = self._calls.reserve(self._resources, only, avoid | demand.last_resort, granted, on_exit)

    def forget(self, node: Node) -> None:
        """Give back the unused slots on a node whose agent has gone or could not start."""
        for one in [one for one in self._demand.reservations if one.node == node]:
            self._give_back(one)
            if (reason := self._runtime.why_excluded(node)) is not None:
                self._fail(reason)

    @property
    def _lacks_nodes(self) -> bool:
        """Whether the present nodes would be too few or too small even if they were idle."""
        return room_on(self.nodes, self._resources) < max(self._minimum, 1)

    def _why_never(self) -> str | None:
        """Explain why the minimum is beyond all that the autoscaler may add, if it is."""
        if not (self._minimum and self._lacks_nodes) or (autoscaler := self._watch.latest()) is None:
            return None
        return autoscaler.why_never(self._resources, self._minimum, self.nodes)

    def _keep_awaited_nodes(self, avoid: frozenset[str]) -> None:
        """Keep an agent on the free nodes, or the autoscaler may remove each before the rest of the group has come."""
        if (autoscaler := self._watch.latest()) is not None and autoscaler.drops_awaited_nodes:
            for node in self.nodes:
                if node.id not in self._passed_over and node.id not in avoid and room_on([node], self._resources):
                    self._runtime.keep_agent(node, preload=False)

    def _apply_wish(self, unusable: frozenset[str]) -> None:
        """The nodes of last resort are like any other if no other node is large enough, so nothing waits for one."""
        self._demand.barred, last_resort = self._wish
        if last_resort:
            nodes = (node for node in self.nodes if node.id not in unusable)
            fitting = frozenset(node.id for node in nodes if why_no_node_fits(self._resources, [node]) is None)
            last_resort = last_resort & fitting if fitting - last_resort else frozenset()
        self._demand.last_resort = last_resort

    def _on_grant(self, reservation: Reservation, node: Node, devices: list[str]) -> None:
        with self._runtime.changed:
            self._demand.granted(reservation, node, tuple(devices))
            self._early_deaths.clear()
        self._runtime.wake()

    def _on_end(self, reservation: Reservation, ended: ActorExit) -> None:
        with self._runtime.changed:
            self._give_back(reservation)
            for slot in [slot for slot, one in self._in_use.items() if one is reservation]:
                # Ray may now give the slot's resources to another job, so its process must go.
                self._runtime.stop(slot, out_of_memory=ended.cause == "out_of_memory")
            if reservation.node is None and not reservation.asked_as_fallback:  # whose node may just have gone
                self._early_deaths.add(int(self._demand.now))
            if ended.cause == "fatal" or len(self._early_deaths) >= MAX_EARLY_DEATHS:
                self._fail(f"Ray cannot reserve {format_resources(self._resources)}: {ended.text}")

    def _on_group(self, ended: ActorExit) -> None:
        with self._runtime.changed:
            self._forget_group()
            if ended.cause == "fatal":
                self._fail(f"Ray cannot reserve a group of {format_resources(self._resources)} each: {ended.text}")

    def _freed(self, slot: Slot) -> None:
        reservation = self._in_use.pop(slot)
        if self.closed or reservation not in self._actors or not self._runtime.is_ready(slot.node):
            self._give_back(reservation)
        else:
            self._demand.freed(reservation)

    def _give_back(self, reservation: Reservation) -> None:
        self._demand.lost(reservation)
        if (actor := self._actors.pop(reservation, None)) is not None:
            actor.kill()

    def _forget_group(self) -> None:
        self._demand.group_ended()
        if self._group is not None:
            self._group.kill()
            self._group = None

    def _fail(self, problem: str) -> None:
        """Record a problem. It ends a run that has had no slot yet. Any other run warns and goes on."""
        if self._begun and self._problem is None:
            _log.warning("%s", problem)
        self._problem = problem

    def _check(self) -> None:
        self._runtime.check_open()
        if self._problem is not None and not self._begun:
            raise ClusterError(self._problem)
        if not self._begun and (why := self._why_never()):
            each = format_resources(self._resources)
            need = f"a process with {each}" if self._minimum == 1 else f"{self._minimum} workers with {each} each"
            raise ClusterError(f"The run can never start: it needs {need}. {why}.")
