"""The `Runtime` on Ray: an agent on each node in use, and the slots and processes that are there."""

import atexit
import functools
import logging
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

import msgspec

from shoal._base import LoopClock
from shoal.cluster._agents import AgentHandle, Boot, Quit, ToDriver
from shoal.cluster._gpus import ray_cards_without_bfloat16
from shoal.cluster._network import find_interface
from shoal.cluster._ray.calls import DEATHS, Actor, Ending, RayCalls
from shoal.cluster._ray.claim import RayClaim
from shoal.cluster._runtime import CLOSED, Exited, Node, ProcessEvent, ProcessSpec, Resources, Slot
from shoal.errors import ClusterError
from shoal.wire import Listener

_TICK_S = 0.1
_POLL_S = 0.5
_NODES_S = 2.0
_FIRST_BEAT_S = 20.0
_LOST_S = 60.0
_IDLE_S = 60.0  # an agent stays warm for this long. Until it goes, the autoscaler keeps its node.
_UNFIT_S, _UNREACHABLE_S = 300.0, 10.0  # until such a node is tried again
_PLACE_S = 600.0
_REMINDER_S = 30.0
_log = logging.getLogger("shoal")


@dataclass
class _Tenancy:
    outpost: AgentHandle
    devices: tuple[str, ...]
    on_free: Callable[[Slot], None]


class RayRuntime:
    spans_machines = True
    shares_cpus = False
    lag_s = 10.0

    def __init__(self, interface: str | None, encrypts_bulk: bool) -> None:
        self.calls = RayCalls()
        self.host = find_interface(interface, self.calls.own_address).address
        self.encrypts_bulk = encrypts_bulk
        self.changed = threading.Condition()
        self.claims: set[RayClaim] = set()
        self.recent_nodes: list[Node] = []
        self._listed_at = -math.inf
        self._deaths: Counter[str] = Counter()
        self._interface, self._pid = interface, os.getpid()
        self._listener: Listener[ToDriver] = Listener(ToDriver, self.host)
        self._outposts: dict[str, AgentHandle] = {}  # by node
        self._agents: dict[str, tuple[AgentHandle, Actor]] = {}  # by name
        self._slots: dict[Slot, _Tenancy] = {}
        self._refused: dict[str, tuple[str, float]] = {}
        self._warm: dict[str, None] = {}
        self._now = 0.0
        self._polling = self._closed = False
        self._thread = threading.Thread(target=self._watch, name="shoal-ray", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def nodes(self) -> list[Node]:
        self.check_open()
        return self._open_nodes(self.calls.draining())

    def cards_without_bfloat16(self) -> list[str]:
        present = [node.resources for node in self.nodes() if node.gpus]
        return ray_cards_without_bfloat16([*present, self.calls.autoscaler_limits() or {}])

    def _open_nodes(self, draining: Container[str]) -> list[Node]:
        nodes = [node for node in self.calls.nodes().values() if node.id not in draining]
        return sorted(nodes, key=lambda node: (node.id != self.calls.own_node, node.address, node.id))

    def claim(self, resources: Resources) -> RayClaim:
        with self.changed:
            self.check_open()
            self._refused.clear()  # the user may have put it right, or else must hear of it again
            self.recent_nodes, self._listed_at = [], -math.inf
            self.claims.add(claim := RayClaim(self, resources))
            return claim

    def place(self, nodes: Sequence[Node | None]) -> list[Slot]:
        self.check_open()
        own = self.calls.nodes()[self.calls.own_node]
        with self.changed:
            outposts = [self._outpost(node or own) for node in nodes]
            started = reminded = time.monotonic()
            while late := [outpost for outpost in outposts if outpost.beat is None or outpost.gone]:
                for outpost in outposts:
                    outpost.idle_s = 0
                    if outpost.gone:
                        raise ClusterError(self.refusal(outpost.node) or f"Cannot start a process: {outpost.gone}.")
                if (now := time.monotonic()) - started > _PLACE_S:
                    raise ClusterError(f"Ray started nothing on {late[0].node} in {_PLACE_S:g} s. See `ray status`.")
                if now - reminded > _REMINDER_S:
                    reminded = now
                    _log.warning("Waiting for Ray to start Shoal's agent on %s.", late[0].node)
                self.changed.wait(1)
            return [self.occupy(outpost.node, {}, (), lambda slot: None) for outpost in outposts]

    def start(self, slot: Slot, spec: ProcessSpec, notify: Callable[[ProcessEvent], None]) -> None:
        with self.changed:
            self.check_open()
            if (tenancy := self._slots.get(slot)) is None:
                notify(Exited("node_lost", detail=f"Ray took back its place on {slot.node}"))
            else:
                tenancy.outpost.start(slot, spec, tenancy.devices, notify)

    def stop(self, slot: Slot, *, out_of_memory: bool = False) -> None:
        with self.changed:
            if slot in self._slots and not self._slots[slot].outpost.stop(slot, out_of_memory=out_of_memory):
                self._free(slot)

    def autoscales(self) -> bool:
        return self.calls.autoscaler_limits() is not None

    def unreserve(self, slot: Slot) -> None:
        with self.changed:
            if (tenancy := self._slots.get(slot)) is not None:
                on_free, tenancy.on_free = tenancy.on_free, lambda slot: None
                on_free(slot)

    def threads(self, slot: Slot) -> int:
        """Others share the node, so this is what the slot reserves: its CPUs, or else its GPUs' part of them."""
        with self.changed:
            beat = self._slots[slot].outpost.beat if slot in self._slots else None
        cores = 1 if beat is None else beat.cores
        share = slot.resources.get("CPU") or cores * slot.resources.get("GPU", 0) / max(slot.node.gpus, 1)
        return max(min(int(share), cores), 1)

    def warm_up(self, modules: tuple[str, ...]) -> None:
        with self.changed:
            self._warm.update(dict.fromkeys(modules))

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        with self.changed:
            if self._closed:
                return
            self._closed, claims = True, list(self.claims)
        self.wake()
        self._thread.join()
        for claim in claims:
            claim.close()
        self.calls.close()
        atexit.unregister(self.close)

    # For claims, which hold the lock.

    def wake(self) -> None:
        self._listener.wake()

    def check_open(self) -> None:
        if self._closed:
            raise ClusterError(CLOSED)
        if not self.calls.connected:
            raise ClusterError("This process has left Ray. Call ray.shutdown() only after the run has ended.")

    def refusal(self, node: Node) -> str | None:
        """Why Shoal cannot run on a node, if it has tried and failed."""
        reason, until = self._refused.get(node.id, (None, 0))
        return reason if self._now < until else None

    def prepare(self, node: Node, *, warm: bool) -> bool | None:
        """Keep an agent on the node. Returns whether it is ready, or None if it will not be."""
        outpost = self._outpost(node)
        if not outpost.takes_work:
            return None
        outpost.idle_s = 0
        if warm and outpost.beat is not None:
            outpost.warm(self._warm)
        return outpost.beat is not None

    def is_ready(self, node: Node) -> bool:
        outpost = self._outposts.get(node.id)
        return outpost is not None and outpost.takes_work and outpost.beat is not None

    def occupy(
        self, node: Node, resources: Resources, devices: tuple[str, ...], on_free: Callable[[Slot], None]
    ) -> Slot:
        outpost = self._outposts[node.id]
        assert outpost.beat is not None
        slot = Slot(node, resources, host=outpost.beat.host)
        self._slots[slot] = _Tenancy(outpost, devices, on_free)
        return slot

    # The watching thread.

    def _watch(self) -> None:
        clock, polled = LoopClock(), 0.0
        with self._listener:
            while not self._closed and self.calls.connected:
                messages = self._listener.receive(_TICK_S)
                with self.changed:
                    for name, message in messages:
                        if name in self._agents:
                            self._agents[name][0].heard(message)
                    moment = time.monotonic()
                    self._advance(clock.tick())
                    if (self.claims or self._slots) and not self._polling and moment - polled >= _POLL_S:
                        self._polling, polled = True, moment
                        self.calls.later(self._poll)
                    self.changed.notify_all()
            with self.changed:
                for outpost in list(self._outposts.values()):
                    self._dismiss(outpost, "the cluster was closed")

    def _advance(self, seconds: float) -> None:
        self._now += seconds
        busy = {tenancy.outpost for tenancy in self._slots.values()}
        for outpost in list(self._outposts.values()):
            outpost.wait(seconds)
            outpost.idle_s = 0 if outpost in busy or outpost.silent else outpost.idle_s + seconds
            if outpost.beat is None and outpost.silent_s > _FIRST_BEAT_S:
                reason = (
                    f"It cannot reach the driver at {self._listener.address.endpoint}. Open the firewall between "
                    "nodes, or set interface= (--interface) to one that they share."
                )
                self._refuse(outpost, reason, _UNREACHABLE_S)
            elif outpost.silent_s > _LOST_S:
                self._dismiss(outpost, f"{outpost.node} was silent for {_LOST_S:g} s")
            elif outpost.idle_s > (_IDLE_S if outpost.leaves_at is None else 0):
                self._dismiss(outpost, f"{outpost.node} is no longer in use")
        silent = (node for node, outpost in self._outposts.items() if outpost.beat and outpost.silent)
        refused = (node for node, (_, until) in self._refused.items() if self._now < until)
        avoid = frozenset((*silent, *refused))
        for claim in list(self.claims):
            claim.advance(self._now, avoid)

    def _poll(self) -> None:
        try:
            draining = self.calls.draining()
            if self.claims and self._now - self._listed_at >= _NODES_S:
                self.recent_nodes, self._listed_at = self._open_nodes(draining), self._now
        finally:
            self._polling = False
        with self.changed:
            for node in draining.keys() & self._outposts.keys():
                self._outposts[node].drain(draining[node])

    def _outpost(self, node: Node) -> AgentHandle:
        if node.id not in self._outposts:
            outpost = self._outposts[node.id] = AgentHandle(node, self._listener.send, self._free)
            boot = msgspec.msgpack.encode(Boot(self._listener.address, outpost.name, self._interface))
            ended = functools.partial(self._on_agent_end, outpost)
            actor = self.calls.start_agent(node, boot, lambda: setattr(outpost, "running", True), ended)
            self._agents[outpost.name] = outpost, actor
        return self._outposts[node.id]

    def _on_agent_end(self, outpost: AgentHandle, ending: Ending) -> None:
        with self.changed:
            node = outpost.node
            self._deaths[node.id] = 0 if outpost.beat else self._deaths[node.id] + 1
            if outpost.beat is None and (ending.cause == "unfit" or self._deaths[node.id] >= DEATHS):
                self._refuse(outpost, ending.text, _UNFIT_S)
            why = f"its agent failed: {ending.text}" if ending.cause == "unfit" else f"{node}, or its agent, has gone"
            self._dismiss(outpost, why, out_of_memory=ending.cause == "out_of_memory")

    def _refuse(self, outpost: AgentHandle, reason: str, seconds: float) -> None:
        text = f"Shoal cannot run on {outpost.node}. {reason}"
        self._refused[outpost.node.id] = text, self._now + seconds
        self._dismiss(outpost, text)

    def _dismiss(self, outpost: AgentHandle, why: str, *, out_of_memory: bool = False) -> None:
        if outpost.name not in self._agents:
            return
        _, actor = self._agents.pop(outpost.name)
        del self._outposts[outpost.node.id]
        if outpost.beat is not None and not outpost.silent:
            actor.wanted = False
            outpost.send(Quit())  # not through Ray: an idle driver may be leaving that at any moment
        else:
            self.calls.kill(actor)
        outpost.lose(why, out_of_memory=out_of_memory)
        for claim in self.claims:
            claim.forget(outpost.node)
        self.changed.notify_all()

    def _free(self, slot: Slot) -> None:
        self._slots.pop(slot).on_free(slot)
