"""What a cluster's autoscaler may add, and so whether a request could ever be met. It does no I/O.

Where the size of a node is not known, the answer errs toward room, so that nothing is refused which could be met.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from shoal.cluster._resources import Node, Resources, format_resources, room_on


@dataclass(frozen=True)
class NodeType:
    name: str
    resources: Resources  # those that its config declares
    min_nodes: int = 0
    max_nodes: float = math.inf

    def room(self, resources: Resources, living: Sequence[Node]) -> float:
        """Return how many slots one such node may have. `living` are the nodes of this type that are up."""
        if len(living) >= self.max_nodes:  # All are up, as on a fixed set of machines.
            return max((room_on([node], resources) for node in living), default=0)
        # A node finds its own CPUs and memory. One that starts whatever the demand may also bring anything else.
        is_open = "CPU" not in self.resources or (self.min_nodes and not living)
        unknown = (set(resources) if is_open else {"memory"}) - self.resources.keys()
        if not (known := {name: amount for name, amount in resources.items() if amount and name not in unknown}):
            return math.inf
        cpus, gpus = self.resources.get("CPU", 0), int(self.resources.get("GPU", 0))
        declared = Node(self.name, cpus, gpus, self.resources)
        return max(room_on([node], known) for node in (declared, *living))

    def __str__(self) -> str:
        shown = {name: amount for name, amount in self.resources.items() if name != "object_store_memory"}
        limit = f", max_workers {self.max_nodes:g}" if self.max_nodes < math.inf else ""
        return f"{self.name!r} ({format_resources(shown)}{limit})"


@dataclass(frozen=True)
class Autoscaler:
    node_types: tuple[NodeType, ...] | None = None  # None if they cannot be read
    max_nodes: float = math.inf  # of all types together
    type_of: Mapping[str, str] = field(default_factory=dict)  # for the nodes that it has added, by their ids
    drops_awaited_nodes: bool = False  # whether it removes an idle node even though a waiting group needs it
    note: str | None = None  # the `waiting_note`, where it is not Ray that adds the nodes

    def room(self, resources: Resources, nodes: Sequence[Node]) -> float:
        """Return the most slots that the cluster could ever have. `nodes` are those that it has now."""
        if self.node_types is None:
            return math.inf
        living: dict[str | None, list[Node]] = {kind.name: [] for kind in self.node_types}
        others: list[Node] = []  # the head, and nodes that were added by hand
        for node in nodes:
            living.get(self.type_of.get(node.id), others).append(node)
        total, nodes_left = float(room_on(others, resources)), self.max_nodes
        rooms = [(kind.room(resources, living[kind.name]), kind.max_nodes) for kind in self.node_types]
        for each, max_nodes in sorted(rooms, reverse=True):
            if each and (count := min(max_nodes, nodes_left)):
                if count == math.inf:
                    return math.inf
                total, nodes_left = total + each * count, nodes_left - count
        return max(total, room_on(nodes, resources))

    def why_never(self, resources: Resources, count: int, nodes: Sequence[Node]) -> str | None:
        """Explain why there will never be `count` such slots at once. Return None if there may be."""
        if (room := self.room(resources, nodes)) >= count:
            return None
        offer = " and ".join(map(str, self.node_types or ())) or "no node"
        if not room and self.node_types and self.max_nodes:
            return (
                f"No node has that much, and the autoscaler can add only {offer}. "
                "Ask for less, or add a node type with these resources to the autoscaler's config"
            )
        overall = f", and the cluster's max_workers is {self.max_nodes:g}" if self.max_nodes < math.inf else ""
        return (
            f"At its largest the cluster has room for {room:g}: the autoscaler can add {offer}{overall}. "
            "Ask for less, or raise max_workers in the autoscaler's config"
        )

    @property
    def fewest_gpus(self) -> int:
        """The GPUs of the smallest GPU node that it may add, or 0 if it is not known to add any."""
        counts = (int(kind.resources.get("GPU", 0)) for kind in self.node_types or ())
        return min(filter(None, counts), default=0) if self.max_nodes else 0

    @property
    def waiting_note(self) -> str:
        """What to tell a user whose request needs nodes that are not there yet."""
        if self.note is not None:
            return self.note
        asked = "The autoscaler has been asked for nodes, and `ray status` shows its progress"
        if self.node_types is None:
            return f"{asked}. Shoal cannot read its limits. If no node comes, check that it runs and may add them"
        return asked
