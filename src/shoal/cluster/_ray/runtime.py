"""The `Runtime` on Ray. It launches the agents as actors, advances the claims, and watches for draining nodes."""

import functools
import math
import time
from collections import Counter
from collections.abc import Container

from shoal.cluster._agents import AgentHandle, AgentRuntime
from shoal.cluster._autoscaler import Autoscaler
from shoal.cluster._gpus import labelled_cards_without_bfloat16
from shoal.cluster._ray.autoscaler import AutoscalerWatch
from shoal.cluster._ray.calls import MAX_EARLY_DEATHS, Actor, ActorExit, RayCalls
from shoal.cluster._ray.claim import RayClaim
from shoal.cluster._resources import Node, Resources

_POLL_DRAINS_S = 0.5
_LIST_NODES_S = 2.0
_RETRY_FAILED_NODE_S = 300.0
_IDLE_UNDER_AUTOSCALER_S = 10.0  # an autoscaler counts a node as idle only once its agent has gone
_LEFT_RAY = "This process has left Ray. Call ray.shutdown() only after the run has ended."


class RayRuntime(AgentRuntime):
    scheduler, status_command = "Ray", "ray status"
    lag_s = 10.0

    def __init__(self, interface: str | None, encrypts_bulk: bool) -> None:
        self._calls = RayCalls()
        self._autoscaler = AutoscalerWatch(self._calls)
        self._claims: set[RayClaim] = set()
        self._actors: dict[AgentHandle, Actor] = {}
        self._early_deaths: Counter[str] = Counter()  # for each node, agents in a row that died before a heartbeat
        self._polled_at = self._listed_at = -math.inf
        self._polling = False
        super().__init__(self._calls.own_address, interface, encrypts_bulk)

    def nodes(self) -> list[Node]:
        self.check_open()
        return self._nodes_except(self._calls.draining())

    def cards_without_bfloat16(self) -> list[str]:
        present = [node.resources for node in self.nodes() if node.gpus]
        kinds = (autoscaler := self.autoscaler()) and autoscaler.node_types
        return labelled_cards_without_bfloat16([*present, *(kind.resources for kind in kinds or ())])

    def claim(self, resources: Resources) -> RayClaim:
        nodes = self.nodes()
        with self.changed:
            self.check_open()
            self._excluded.clear()  # The user may have fixed those nodes. If not, the new run must get the error too.
            self._autoscaler.expire()
            self._claims.add(claim := RayClaim(self, self._calls, self._autoscaler, resources))
            claim.nodes = nodes
            return claim

    def autoscaler(self) -> Autoscaler | None:
        return self._autoscaler.latest(wait=True)

    def _on_closed(self) -> None:
        for claim in self._claims:
            claim.close()
        self._autoscaler.close()
        self._calls.close()

    def _own_node(self) -> Node:
        return self._calls.nodes()[self._calls.own_node]

    def _why_disconnected(self) -> str | None:
        return None if self._calls.connected else _LEFT_RAY

    def _launch(self, agent: AgentHandle, payload: bytes) -> None:
        on_launch = functools.partial(setattr, agent, "launched", True)
        on_exit = functools.partial(self._on_agent_exit, agent)
        self._actors[agent] = self._calls.start_agent(agent.node, payload, on_launch, on_exit)

    def _on_removed(self, agent: AgentHandle, *, told_to_quit: bool) -> None:
        actor = self._actors.pop(agent)
        actor.wanted = False
        if not told_to_quit:
            actor.kill()
        for claim in self._claims:
            claim.forget(agent.node)

    def _on_tick(self, avoid: frozenset[str]) -> None:
        self._claims = {claim for claim in self._claims if not claim.closed}
        for claim in self._claims:
            claim.advance(self._now, avoid)
        for agent in [agent for agent in self._agents.values() if agent.idle_s > _IDLE_UNDER_AUTOSCALER_S]:
            if self._autoscaler.latest() is not None and self._autoscaler.is_current:
                self._remove(agent, f"{agent.node} is no longer in use")
        is_due = not self._polling and time.monotonic() - self._polled_at >= _POLL_DRAINS_S
        if is_due and (self._claims or self._slots):
            self._polling, self._polled_at = True, time.monotonic()
            self._calls.later(self._poll)

    def _poll(self) -> None:
        nodes = None
        try:
            draining = self._calls.draining()
            if self._claims and self._now - self._listed_at >= _LIST_NODES_S:
                nodes, self._listed_at = self._nodes_except(draining), self._now
        finally:
            self._polling = False
        with self.changed:
            if nodes is not None:
                for claim in self._claims:
                    claim.nodes = nodes
            for node in draining.keys() & self._agents.keys():
                self._agents[node].drain(draining[node])

    def _nodes_except(self, draining: Container[str]) -> list[Node]:
        nodes = [node for node in self._calls.nodes().values() if node.id not in draining]
        return sorted(nodes, key=lambda node: (node.id != self._calls.own_node, node.address, node.id))

    def _on_agent_exit(self, agent: AgentHandle, ended: ActorExit) -> None:
        with self.changed:
            node, fatal = agent.node, ended.cause == "fatal"
            self._early_deaths[node.id] = 0 if agent.heartbeat else self._early_deaths[node.id] + 1
            if agent.heartbeat is None and (fatal or self._early_deaths[node.id] >= MAX_EARLY_DEATHS):
                self._exclude(agent, ended.text, _RETRY_FAILED_NODE_S)
            why = f"its agent failed: {ended.text}" if fatal else f"{node}, or its agent, has gone"
            self._remove(agent, why, out_of_memory=ended.cause == "out_of_memory")
