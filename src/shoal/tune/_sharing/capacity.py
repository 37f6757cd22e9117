"""Whether a request would fit the cluster if it had that to itself."""

import enum
import functools
from collections.abc import Sequence

from shoal.cluster import Autoscaler, Node, Resources, format_resources, room_on, why_no_node_fits

Shape = tuple[tuple[str, float], ...]
"""What one slot reserves, sorted by name."""


def shape_of(resources: Resources) -> Shape:
    return tuple(sorted((name, float(amount)) for name, amount in resources.items() if amount))


def describe(shape: Shape) -> str:
    return format_resources(dict(shape)) or "a node"


def names_in(shape: Shape) -> set[str]:
    return {name for name, _ in shape}


def worth(shape: Shape, to: Shape) -> float:
    """About how many slots of `to` one slot of `shape` keeps out. 0 if they have no resource in common."""
    amounts = dict(shape)
    return min((amounts[name] / amount for name, amount in to if name in amounts), default=0)


class Fit(enum.Enum):
    NOW = enum.auto()
    ALONE = enum.auto()  # with more CPUs than there are, which this cluster allows
    LATER = enum.auto()  # when lost nodes come back, or the autoscaler adds some
    NEVER = enum.auto()


class Capacity:
    def __init__(self, *, shares_cpus: bool = False) -> None:
        self._shares_cpus = shares_cpus
        self.autoscaler: Autoscaler | None = None
        self._nodes: tuple[Node, ...] = ()
        self._earlier: list[tuple[Node, ...]] = []  # the cluster before each loss
        self.count = functools.cache(lambda shape: room_on(self._nodes, dict(shape)))
        self.most = functools.cache(self._most)
        self.fit = functools.cache(self._fit)

    def update(self, nodes: Sequence[Node], autoscaler: Autoscaler | None = None) -> None:
        if (tuple(nodes), autoscaler) != (self._nodes, self.autoscaler):
            if set(self._nodes) - set(nodes):
                self._earlier.append(self._nodes)
            self._nodes, self.autoscaler = tuple(nodes), autoscaler
            for cached in (self.count, self.most, self.fit):
                cached.cache_clear()

    def fits_outside(self, shape: Shape, nodes: frozenset[str]) -> bool:
        return room_on([node for node in self._nodes if node.id not in nodes], dict(shape)) > 0

    def shortage(self, shape: Shape, count: int) -> str:
        """Completes "It needs ...", for a request that does not fit now."""
        need = describe(shape) if count == 1 else f"{count} workers with {describe(shape)} each"
        if self.autoscaler is not None:
            why = self.autoscaler.why_never(dict(shape), count, self._nodes)
            return f"{need}. {why or self.autoscaler.waiting_note}"
        if why := why_no_node_fits(dict(shape), self._nodes):
            return f"{need}. {why}"
        return f"{need}, and the whole cluster has room for {self.count(shape)}. Ask for less, or add nodes"

    def _most(self, shape: Shape) -> float:
        """How many slots the cluster has once the autoscaler, if there is one, has added all that it may."""
        return self.count(shape) if self.autoscaler is None else self.autoscaler.room(dict(shape), self._nodes)

    def _fit(self, shape: Shape, count: int) -> Fit:
        if self.count(shape) >= count:
            return Fit.NOW
        least = dict(shape) | {"CPU": 0} if self._shares_cpus else dict(shape)
        if room_on(self._nodes, least) >= count:
            return Fit.ALONE
        not_up_yet = not (self._nodes or self._earlier)
        if self.most(shape) >= count or not_up_yet or any(room_on(nodes, least) >= count for nodes in self._earlier):
            return Fit.LATER
        return Fit.NEVER
