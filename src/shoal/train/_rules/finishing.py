"""The rules of `ElasticLoop.finish`, which any one worker may call to end the loop on all of them."""

import math

from shoal.train import _messages as m
from shoal.train._rules.group_state import GroupState, Phase

# A member that has not asked, and is not at the end this long after the first, may have begun the next step.
# An abort at once could cut short the collectives of one that is still evaluating, or is in the loop's body.
_GRACE_S = 1.0


class FinishRules:
    def __init__(self, group: GroupState) -> None:
        self._group = group
        self._asked_in: int | None = None  # The members of every later generation are told before they begin.
        self._generation = 0  # the one that the rest describe
        self._waiting: dict[str, float] = {}  # the members that have come to the end, and when
        self._askers: set[str] = set()
        self._left: set[str] = set()

    def asked(self, name: str, steps: int) -> None:
        group = self._group
        self._follow_generation()
        self._askers.add(name)
        if group.ends_at is None or steps < group.ends_at:
            group.ends_at, self._asked_in = steps, group.generation
            group.tell_members(m.Finish(steps))

    def arrived(self, name: str) -> None:
        """The member waits at the end. Once all do, they may save."""
        group = self._group
        self._follow_generation()
        self._left.discard(name)
        self._waiting[name] = group.now
        if len(self._waiting) == len(group.table.members):
            self._waiting = {}
            group.tell_members(m.Commit())

    def left(self, name: str) -> None:
        """A `break` after `finish` ends the loop for the others when the function returns, so it needs no abort."""
        self._follow_generation()
        if self._group.ends_at is not None:
            self._left.add(name)

    def check(self) -> None:
        group = self._group
        self._follow_generation()
        if group.phase is not Phase.STEPPING or group.generation != self._asked_in or self._left:
            return
        is_overdue = group.now >= min(self._waiting.values(), default=math.inf) + _GRACE_S
        if is_overdue and group.table.members.keys() - self._askers - self._waiting.keys():
            group.abort()

    def _follow_generation(self) -> None:
        if self._generation != self._group.generation:
            self._generation, self._waiting, self._askers, self._left = self._group.generation, {}, set(), set()
