"""Nodes, and amounts of their resources."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from shoal.errors import ConfigError

Resources = Mapping[str, float]
"""Amounts by name: "CPU", "GPU" and any custom resources."""


@dataclass(frozen=True)
class Node:
    """One machine of a cluster, or one logical node of a `LocalCluster`.

    Attributes:
        id: The name that the cluster gives it.
        cpus: How many CPUs it has in all, whether or not they are in use.
        gpus: How many GPUs it has in all.
        resources: The amount of each of its custom resources.
        address: The IP address by which the cluster knows it.
    """

    id: str
    cpus: float
    gpus: int
    resources: Mapping[str, float] = field(default_factory=dict, hash=False)
    address: str = "127.0.0.1"

    def __str__(self) -> str:
        return self.id if len(self.id) < 16 else f"node {self.id[:8]} at {self.address}"

    def amount(self, name: str) -> float:
        """Return how much the node has of "CPU", "GPU" or a custom resource. An unknown name gives 0."""
        return {"CPU": self.cpus, "GPU": self.gpus, **self.resources}.get(name, 0)


def check_resources(resources: Resources, where: str) -> None:
    for name, amount in resources.items():
        if isinstance(amount, bool) or not isinstance(amount, int | float) or not 0 <= amount < math.inf:
            raise ConfigError(f"{where}: the amount of {name!r} must be 0 or more, not {amount!r}.")


def format_resources(resources: Resources) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in resources.items())


def room_on(nodes: Sequence[Node], resources: Resources) -> int:
    """Return how many slots with these resources the nodes have when they are idle."""

    def room(node: Node, name: str, amount: float) -> int:
        if name == "GPU" and amount < 1:  # a fraction cannot span two GPUs
            return node.gpus * int(1 / amount + 1e-6)
        return int(node.amount(name) / amount + 1e-6)

    needs = [(name, amount) for name, amount in resources.items() if amount]
    return sum(min((room(node, *need) for need in needs), default=1 << 20) for node in nodes)


def why_no_node_fits(resources: Resources, nodes: Sequence[Node]) -> str | None:
    """Explain why every node is too small for these resources, even when idle. Return None if one is large enough."""
    if not nodes or any(all(node.amount(name) >= amount for name, amount in resources.items()) for node in nodes):
        return None
    most = {name: max(node.amount(name) for node in nodes) for name in resources}
    if short := {name: amount for name, amount in most.items() if amount < resources[name]}:
        return f"No node has that much: the most on one is {format_resources(short)}. Ask for less, or add such a node"
    return "No one node has all of these together. Ask for less, or add such a node"
