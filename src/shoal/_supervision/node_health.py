"""Which nodes to keep new processes away from, and for how long. The time is passed in, so no clock is here."""

import math
from dataclasses import dataclass
from typing import Any

from shoal._supervision.failure_budget import Failure

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 300.0


def pause_after(failures_in_a_row: int) -> float:
    """How long to wait before the next attempt: not at all after the first failure, and then ever longer."""
    if failures_in_a_row < 2:
        return 0.0
    return min(_FIRST_PAUSE_S * 2.0 ** min(failures_in_a_row - 2, 30), _LONGEST_PAUSE_S)


def bad_node_fields(node: str) -> dict[str, Any]:
    """The fields of a `node_avoided` event. It costs nothing beyond the failures that have led to it."""
    return {"cause": "bad_node", "node": node, "lost_s": 0}


@dataclass
class _Record:
    in_a_row: int = 0
    failed_at: float = -math.inf
    barred_until: float = -math.inf
    is_sick: bool = False  # A process has hung on it, or computed wrongly. That may not show again for long.


class NodeHealth:
    """One killed process says nothing about its node. If its replacement fails too, the node is the likely cause."""

    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}

    def failed(self, node: str, failure: Failure, now: float, started_at: float) -> str | None:
        """Note the loss of a process that was started at that time. If the node is now barred, this says so."""
        record = self._records.setdefault(node, _Record())
        record.is_sick |= failure.kind in ("hung", "corrupt")
        if self.has_failed_since(node, started_at) or failure.kind == "node_lost":
            return None
        record.in_a_row, record.failed_at = record.in_a_row + 1, now
        if not (pause_s := pause_after(record.in_a_row)):
            return None
        record.barred_until = now + pause_s
        return (
            f"{record.in_a_row} processes in a row have failed on node {node}. It gets no new one for {pause_s:g} s, "
            "unless the run cannot go on without, and then only if no other node has room."
        )

    def has_failed_since(self, node: str, started_at: float) -> bool:
        """A node's processes may all go at once, so those that were running at its last failure add nothing to it."""
        return node in self._records and started_at < self._records[node].failed_at

    def worked(self, node: str, started_at: float) -> None:
        """A process that was started at that time has got something done."""
        if (record := self._records.get(node)) is not None and started_at >= record.failed_at:
            record.in_a_row, record.barred_until = 0, -math.inf

    def barred(self, now: float) -> frozenset[str]:
        return frozenset(node for node, record in self._records.items() if now < record.barred_until)

    def last_resort(self) -> frozenset[str]:
        return frozenset(node for node, record in self._records.items() if record.is_sick or record.in_a_row > 1)
