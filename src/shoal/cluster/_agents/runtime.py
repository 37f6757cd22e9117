"""The driver's side of the agents. It keeps one on each node in use, and gives up those that are idle or silent."""

import abc
import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from shoal._base import SilenceClock
from shoal.cluster import _messages as m
from shoal.cluster._agents.agent import AgentSettings
from shoal.cluster._agents.handle import AgentHandle
from shoal.cluster._environment import find_interface
from shoal.cluster._resources import Node, Resources
from shoal.cluster._runtime import CLOSED, Exited, Notify, ProcessSpec, Slot
from shoal.errors import ClusterError, ConfigError
from shoal.wire import Listener

_TICK_S = 0.1
_FIRST_HEARTBEAT_S = 20.0
_LOST_S = 60.0
_IDLE_S = 60.0  # An unused agent stays for this long. Until it goes, an autoscaler will not remove its node.
_RETRY_UNREACHABLE_S = 10.0
_LAUNCH_S = 600.0
_REMINDER_S = 30.0
_log = logging.getLogger("shoal")


def checked_network(cluster: str, interface: str | None, encrypt_bulk: bool) -> str | None:
    """Check a cluster's arguments about the network. Return the interface that the user has chosen, if any."""
    if interface is not None and not (isinstance(interface, str) and interface):
        raise ConfigError(f"{cluster}'s interface must be text, not {interface!r}.")
    if not isinstance(encrypt_bulk, bool):
        raise ConfigError(f"encrypt_bulk must be True or False, not {encrypt_bulk!r}.")
    return interface or os.environ.get("SHOAL_INTERFACE") or None


@dataclass
class _SlotRecord:
    agent: AgentHandle
    devices: tuple[str, ...]
    on_free: Callable[[Slot], None] | None


class AgentRuntime(abc.ABC):
    """The part of a `Runtime` that is the same under every scheduler.

    A subclass launches the agents, lists the nodes, and makes the claims. The lock `changed` guards all state.
    """

    spans_machines = True
    shares_cpus = False
    scheduler: str  # its name, for messages
    status_command: str  # what shows a user why the scheduler starts nothing

    def __init__(self, own_address: str, interface: str | None, encrypts_bulk: bool) -> None:
        """This starts a thread that calls the subclass's methods, so a subclass must call it last."""
        self.host, self.encrypts_bulk = find_interface(interface, own_address)[1], encrypts_bulk
        self.changed = threading.Condition()
        self._interface, self._pid = interface, os.getpid()
        self._listener: Listener[m.FromAgent] = Listener(m.FromAgent, self.host)
        self._agents: dict[str, AgentHandle] = {}  # by node
        self._slots: dict[Slot, _SlotRecord] = {}
        self._excluded: dict[str, tuple[str, float]] = {}  # for each node on which an agent failed: why, and until when
        self._preload: dict[str, None] = {}  # an ordered set
        self._now = 0.0
        self._closed = False
        self._thread = threading.Thread(target=self._watch, name="shoal-agents", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    @abc.abstractmethod
    def _own_node(self) -> Node: ...

    @abc.abstractmethod
    def _why_disconnected(self) -> str | None:
        """Explain why this process can no longer use the scheduler, or return None if it can."""

    @abc.abstractmethod
    def _launch(self, agent: AgentHandle, payload: bytes) -> None:
        """Have `run_agent(payload, ...)` called on the agent's node. Do not wait, but set `agent.launched` then."""

    @abc.abstractmethod
    def _on_removed(self, agent: AgentHandle, *, told_to_quit: bool) -> None:
        """Clean up after an agent. If it could not be told to quit, have the scheduler kill it."""

    @abc.abstractmethod
    def _on_tick(self, avoid: frozenset[str]) -> None:
        """Do the subclass's periodic work. No new slot should go to the nodes whose ids are in `avoid`."""

    @abc.abstractmethod
    def _on_closed(self) -> None:
        """Give everything back to the scheduler. The agents have already been removed."""

    def place(self, nodes: Sequence[Node | None]) -> list[Slot]:
        self.check_open()
        own = self._own_node()
        with self.changed:
            agents = [self._agent_on(node or own) for node in nodes]
            started = reminded = time.monotonic()
            while late := [agent.node for agent in agents if agent.heartbeat is None or agent.why_lost]:
                for agent in agents:
                    agent.idle_s = 0
                    if agent.why_lost:
                        why = self.why_excluded(agent.node) or f"Cannot start a process: {agent.why_lost}."
                        raise ClusterError(why)
                if (now := time.monotonic()) - started > _LAUNCH_S:
                    advice = f"See `{self.status_command}`."
                    raise ClusterError(f"{self.scheduler} started nothing on {late[0]} in {_LAUNCH_S:g} s. {advice}")
                if now - reminded > _REMINDER_S:
                    reminded = now
                    _log.warning("Waiting for %s to start Shoal's agent on %s.", self.scheduler, late[0])
                self.changed.wait(1)
            return [self.add_slot(agent.node, {}, (), None) for agent in agents]

    def start(self, slot: Slot, spec: ProcessSpec, notify: Notify) -> None:
        with self.changed:
            self.check_open()
            if (record := self._slots.get(slot)) is None:
                notify(Exited("node_lost", detail=f"{self.scheduler} took back its place on {slot.node}"))
            else:
                record.agent.start(slot, spec, record.devices, notify)

    def stop(self, slot: Slot, *, out_of_memory: bool = False) -> None:
        with self.changed:
            if slot in self._slots and not self._slots[slot].agent.stop(slot, out_of_memory=out_of_memory):
                self._free(slot)

    def unreserve(self, slot: Slot) -> None:
        with self.changed:
            if (record := self._slots.get(slot)) and (on_free := record.on_free):
                record.on_free = None
                on_free(slot)

    def threads(self, slot: Slot) -> int:
        """Other jobs share the node, so a slot gets only the CPUs that it reserves, or else its GPUs' share of them."""
        with self.changed:
            heartbeat = self._slots[slot].agent.heartbeat if slot in self._slots else None
        cores = 1 if heartbeat is None else heartbeat.cores
        share = slot.resources.get("CPU") or cores * slot.resources.get("GPU", 0) / max(slot.node.gpus, 1)
        return max(min(int(share), cores), 1)

    def warm_up(self, modules: tuple[str, ...]) -> None:
        with self.changed:
            self._preload.update(dict.fromkeys(modules))

    def close(self) -> None:
        if self._pid != os.getpid():  # a forked child must leave its parent's agents alone
            return
        with self.changed:
            if self._closed:
                return
            self._closed = True
        self.wake()
        self._thread.join()
        self._on_closed()
        atexit.unregister(self.close)

    def wake(self) -> None:
        """Bring the next tick forward."""
        self._listener.wake()

    def check_open(self) -> None:
        if why := (CLOSED if self._closed else self._why_disconnected()):
            raise ClusterError(why)

    # A claim calls the next four while it holds the lock.

    def why_excluded(self, node: Node) -> str | None:
        """Explain why Shoal cannot run on a node, if an agent has recently failed there."""
        reason, until = self._excluded.get(node.id, (None, 0))
        return reason if self._now < until else None

    def keep_agent(self, node: Node, *, preload: bool) -> bool:
        """Launch an agent on the node, or keep the present one from going idle. Return False if it takes no work."""
        agent = self._agent_on(node)
        if agent.takes_work:
            agent.idle_s = 0
            if preload and agent.heartbeat is not None:
                agent.preload(self._preload)
        return agent.takes_work

    def is_ready(self, node: Node) -> bool:
        agent = self._agents.get(node.id)
        return agent is not None and agent.takes_work and agent.heartbeat is not None

    def add_slot(
        self, node: Node, resources: Resources, devices: tuple[str, ...], on_free: Callable[[Slot], None] | None
    ) -> Slot:
        agent = self._agents[node.id]
        assert agent.heartbeat is not None
        slot = Slot(node, resources, host=agent.heartbeat.host)
        self._slots[slot] = _SlotRecord(agent, devices, on_free)
        return slot

    def _watch(self) -> None:
        clock = SilenceClock()
        with self._listener:
            while not (self._closed or self._why_disconnected()):
                messages = self._listener.receive(_TICK_S)
                with self.changed:
                    by_name = {agent.name: agent for agent in self._agents.values()}
                    for name, message in messages:
                        self._receive(name, message, by_name)
                    self._advance(clock.tick())
                    self.changed.notify_all()
            with self.changed:
                for agent in list(self._agents.values()):
                    self._remove(agent, "the cluster was closed")

    def _receive(self, name: str, message: m.FromAgent, agents: dict[str, AgentHandle]) -> None:
        """`agents` are the present ones, by name."""
        if name in agents:
            agents[name].on_message(message)

    def _advance(self, seconds: float) -> None:
        self._now += seconds
        busy = {record.agent for record in self._slots.values()}
        for agent in list(self._agents.values()):
            agent.advance(seconds)
            agent.idle_s = 0 if agent in busy or agent.silent else agent.idle_s + seconds
            if agent.heartbeat is None and agent.silent_s > _FIRST_HEARTBEAT_S:
                reason = (
                    f"It cannot reach the driver at {self._listener.address.endpoint}. Open the firewall between "
                    "nodes, or set interface= (--interface) to one that they share."
                )
                self._exclude(agent, reason, _RETRY_UNREACHABLE_S)
            elif agent.silent_s > _LOST_S:
                self._remove(agent, f"{agent.node} was silent for {_LOST_S:g} s")
            elif agent.idle_s > (_IDLE_S if agent.drain_deadline is None else 0):
                self._remove(agent, f"{agent.node} is no longer in use")
        silent = (node for node, agent in self._agents.items() if agent.heartbeat and agent.silent)
        excluded = (node for node, (_, until) in self._excluded.items() if self._now < until)
        self._on_tick(frozenset((*silent, *excluded)))

    def _agent_on(self, node: Node) -> AgentHandle:
        if (agent := self._agents.get(node.id)) is None:
            agent = self._agents[node.id] = AgentHandle(node, self._listener.send, self._free)
            settings = AgentSettings(self._listener.address, agent.name, self._interface)
            self._launch(agent, msgspec.msgpack.encode(settings))
        return agent

    def _exclude(self, agent: AgentHandle, reason: str, seconds: float) -> None:
        text = f"Shoal cannot run on {agent.node}. {reason}"
        self._excluded[agent.node.id] = text, self._now + seconds
        self._remove(agent, text)

    def _remove(self, agent: AgentHandle, why: str, *, out_of_memory: bool = False) -> None:
        if self._agents.get(agent.node.id) is not agent:
            return
        del self._agents[agent.node.id]
        if reachable := agent.heartbeat is not None and not agent.silent:
            agent.send(m.Quit())  # not through the scheduler, which an idle driver may leave at any moment
        agent.lose(why, out_of_memory=out_of_memory)
        self._on_removed(agent, told_to_quit=reachable)
        self.changed.notify_all()

    def _free(self, slot: Slot) -> None:
        if on_free := self._slots.pop(slot).on_free:
            on_free(slot)
