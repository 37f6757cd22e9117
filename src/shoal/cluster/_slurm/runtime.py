"""The `Runtime` on Slurm. Its nodes are those whose agents have introduced themselves, from this job or another."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from shoal._base import counted
from shoal.cluster import _messages as m
from shoal.cluster._agents import AgentHandle, AgentRuntime
from shoal.cluster._autoscaler import Autoscaler
from shoal.cluster._environment import address_towards
from shoal.cluster._resources import Node, Resources, format_resources, room_on
from shoal.cluster._runtime import Slot
from shoal.cluster._slurm.claim import GROW, Machine, SlurmClaim
from shoal.cluster._slurm.job import PATIENCE_S, Job
from shoal.cluster._slurm.signals import JobSignals
from shoal.cluster._slurm.steps import AgentSteps
from shoal.errors import ClusterError
from shoal.wire import Address

_STRAGGLER_S = 30.0  # A run starts without the nodes that take this much longer than the others. They join later.
_REMINDER_S = 30.0
_LOOK_S = 30.0

_log = logging.getLogger("shoal")


class SlurmRuntime(AgentRuntime):
    scheduler, status_command = "Slurm", "squeue --steps"
    lag_s = 0.0

    def __init__(self, job: Job, own_node: str | None, interface: str | None, encrypts_bulk: bool) -> None:
        self.job, self._own_name = job, own_node
        self.expects_jobs = job.is_one_of_many
        """Whether the run is known to have other jobs. If so, what this job lacks is waited for and not refused."""
        self._steps: AgentSteps | None = None  # A process that only joins another's run never needs them.
        self._machines: dict[str, Machine] = {}
        self._seen: dict[str, bool] = {}
        self._has_gathered = self._is_inviting = False
        self._introduced_at = 0.0
        super().__init__(address_towards(job.controller), interface, encrypts_bulk)
        self.signals = JobSignals(job)

    def nodes(self) -> list[Node]:
        self._gather()
        return [machine.node for machine in self.machines()]

    def cards_without_bfloat16(self) -> list[str]:
        self._gather()
        return sorted({card for machine in self.machines() for card in machine.cards_without_bfloat16})

    def claim(self, resources: Resources) -> SlurmClaim:
        self._gather()
        return SlurmClaim(self, resources)

    def place(self, nodes: Sequence[Node | None]) -> list[Slot]:
        self._gather()
        return super().place(nodes)

    def autoscaler(self) -> Autoscaler | None:
        """While more nodes may come, from this job or from others, it acts as an autoscaler with unknown limits."""
        return Autoscaler(note=GROW) if self.expects_jobs or self.is_gathering() else None

    def threads(self, slot: Slot) -> int:
        """The job has its CPUs to itself, so a node's processes share all of them."""
        with self.changed:
            if slot not in self._slots or (heartbeat := self._slots[slot].agent.heartbeat) is None:
                return 1
            pool = self._machines[slot.node.id].pool
            weights = {one: max(one.resources.get("CPU", 0), 1) for one in pool.slots if one.resources}
            share = max(slot.resources.get("CPU", 0), 1) / sum(weights.values()) if slot.resources and weights else 0
            return max(int(min(heartbeat.cores, slot.node.cpus) * min(share, 1) + 0.01), 1)

    @contextlib.contextmanager
    def inviting(self) -> Iterator[Address]:
        """Take the nodes of other jobs until the block ends. Yields the address for their agents."""
        self._is_inviting = True
        try:
            yield self._listener.address
        finally:
            with self.changed:
                self._is_inviting = False
                for machine in [one for one in self._machines.values() if one.job != self.job.name]:
                    self._remove(self._agents[machine.node.id], "the run that its job had joined has ended")

    def lend_nodes(self, driver: Address) -> AgentSteps:
        """Start agents on this job's nodes for the driver at that address."""
        return AgentSteps(self.job, driver, self._interface, self.signals)

    def nodes_without(self, path: Path, content: bytes) -> list[str]:
        """Return those of this job's nodes on which the file does not have this content."""
        self._gather()
        with self.changed:
            self._seen.clear()
            asked = {one.node.id: self._agents[one.node.id] for one in self.machines() if one.job == self.job.name}
            for agent in asked.values():
                agent.send(m.Look(str(path), content))
            self.changed.wait_for(
                lambda: all(one.name in self._seen or one.why_lost for one in asked.values()), _LOOK_S
            )
            return [node for node, agent in asked.items() if self._seen.get(agent.name) is False]

    # The next four are for the claims.

    def machines(self) -> list[Machine]:
        """Those that take new work: this process's own, then the rest of its job's, then other jobs'."""
        with self.changed:
            self.check_open()
            ready = [machine for machine in self._machines.values() if self.is_ready(machine.node)]
        return sorted(ready, key=lambda one: (one.node.id != self._own_name, one.job != self.job.name, one.node.id))

    def take(self, machine: Machine, resources: Resources) -> Slot | None:
        """Reserve a slot there. Returns None if the machine has just gone or filled up."""
        with self.changed:
            if self._machines.get(machine.node.id) is not machine or not (got := machine.pool.reserve(resources, 1, 1)):
                return None
            devices = tuple(machine.devices[index] for index in got[0].gpu)
            return self.add_slot(machine.node, resources, devices, lambda _: machine.pool.release(got[0]))

    def is_gathering(self) -> bool:
        """Whether some of this job's nodes have yet to introduce themselves."""
        return self._steps is None or bool(self._steps.awaited)

    def check_can_hold(self, resources: Resources, minimum: int) -> None:
        """Raise if that many slots would not fit even on idle nodes."""
        nodes = [machine.node for machine in self.machines()]
        room = room_on(nodes, resources)
        if nodes and minimum > room and self.autoscaler() is None:
            names = {*resources, "CPU"}
            has = format_resources({name: sum(node.amount(name) for node in nodes) for name in sorted(names)})
            raise ClusterError(
                f"The run needs at least {minimum} x {format_resources(resources)}, and Slurm job "
                f"{self.job.name} has room for {room}: it has {has} on {counted(len(nodes), 'node')}. "
                "Ask for less, or give the job more with --nodes, --cpus-per-task or --gpus-per-node."
            )

    def _gather(self) -> None:
        """Start this job's agents, and wait until they have introduced themselves. Later calls return at once."""
        with self.changed:
            self.check_open()
            steps = self._steps = self._steps or self.lend_nodes(self._listener.address)
            started = reminded = time.monotonic()
            while not self._has_gathered:
                if steps.failure is not None:
                    raise ClusterError(steps.failure)
                now, late = time.monotonic(), ", ".join(sorted(steps.awaited.copy()))
                if self.machines() and (not late or now - self._introduced_at > _STRAGGLER_S):
                    self._has_gathered = all(agent.heartbeat for agent in self._agents.values())
                elif now - started > PATIENCE_S:
                    why = next(iter(steps.problems.values()), f"See `{self.status_command}`")
                    raise ClusterError(f"srun started nothing in job {self.job.name} in {PATIENCE_S:g} s. {why}.")
                if late and (self._has_gathered or now - reminded > _REMINDER_S):
                    reminded = now
                    _log.warning("Waiting for Slurm to start Shoal's agent on %s.", late)
                if not self._has_gathered:
                    self.changed.wait(0.02)

    def _receive(self, name: str, message: m.FromAgent, agents: dict[str, AgentHandle]) -> None:
        match message:
            case m.Introduction() if message.job == self.job.name or self._is_inviting:
                agents[name] = self._welcome(name, message)
            case m.Leaving(agent, seconds) if agent in agents:
                agents[agent].drain(seconds)
            case m.Lost(agent) if agent in agents:
                self._remove(handle := agents.pop(agent), f"{handle.node}, or its agent, has gone")
            case m.Seen(found):
                self._seen[name] = found
            case m.Introduction() | m.Heartbeat() if name not in agents:  # It is not wanted, or has been given up.
                self._listener.send(name, m.Quit())
            case _:
                super()._receive(name, message, agents)

    def _welcome(self, name: str, introduction: m.Introduction) -> AgentHandle:
        node, job = introduction.node, introduction.job
        if job != self.job.name:  # Two jobs may each have a part of one node.
            node = dataclasses.replace(node, id=f"{node.id}@{job}")
        if node.id in self._agents:
            self._remove(self._agents[node.id], f"the agent on {node} was replaced")
        agent = self._agents[node.id] = AgentHandle(node, self._listener.send, self._free, name)
        agent.launched, self._introduced_at = True, time.monotonic()
        agent.send(m.Preload(()))  # Any message tells it that it has been heard.
        self._machines[node.id] = Machine(node, job, introduction.devices, introduction.cards_without_bfloat16)
        return agent

    def _own_node(self) -> Node:
        """A driver on a login node, as under `salloc`, takes the job's first node for its own."""
        if not (machines := self.machines()):
            raise ClusterError(f"Slurm job {self.job.name} has no node left that takes work.")
        return machines[0].node

    def _why_disconnected(self) -> str | None:
        return None

    def _launch(self, agent: AgentHandle, payload: bytes) -> None:
        """Every node has its agent from the start, so this node has gone."""
        self._remove(agent, f"{agent.node} has gone")

    def _on_removed(self, agent: AgentHandle, *, told_to_quit: bool) -> None:
        self._machines.pop(agent.node.id, None)

    def _on_tick(self, avoid: frozenset[str]) -> None:
        for machine in self._machines.values():
            self.keep_agent(machine.node, preload=True)

    def _on_closed(self) -> None:
        if self._steps is not None:
            self._steps.close()
        self.signals.close()
