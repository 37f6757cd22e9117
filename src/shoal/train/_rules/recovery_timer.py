"""Times each phase from a failure or a resize to the next progress, for the "recovered" event."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import msgspec

from shoal.train import _messages as m

FAILURES = ("worker_lost", "worker_failed", "worker_evicted", "group_failed")


class Recovery(msgspec.Struct):
    cause: Literal["failure", "resize"]
    steps_replayed: int
    micro_batches_kept: int
    detect_s: float
    regroup_s: float
    hand_over_s: float
    first_step_s: float
    total_s: float

    def __str__(self) -> str:
        return (
            f"Going on {self.total_s:.2f} s after a {self.cause}: detect {self.detect_s:.2f}, regroup "
            f"{self.regroup_s:.2f}, hand over {self.hand_over_s:.2f}, first step {self.first_step_s:.2f}."
        )


class RecoveryTimer:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._heard: dict[str, float] = {}  # each member's last sign of life
        self._marks: list[float] = []  # the start, and the end of each phase so far
        self._failed = False
        self._replayed = self._kept = 0

    def heard(self, worker: str, message: m.Message, all_joined: bool) -> None:
        if worker in self._heard:
            self._heard[worker] = self._clock()
        if isinstance(message, m.Joined) and all_joined and len(self._marks) == 3:
            self._marks.append(self._clock())
        elif isinstance(message, m.Vote):
            self._kept = message.kept
        elif isinstance(message, m.Finishing) and not self._failed:  # A group that only ends the loop is no resize.
            self._marks = []

    def rewound(self, steps: int) -> None:
        """The run has gone back by this many steps."""
        self._replayed += steps

    def sent(self, message: m.Message) -> None:
        """A resize starts with the message that ends the generation."""
        if message.regroup if isinstance(message, m.Commit) else isinstance(message, m.Abort | m.Interrupt):
            self._marks = self._marks[:2] or [self._clock()] * 2

    def logged(self, event: str, fields: Mapping[str, Any]) -> None:
        is_failure, worker = event in FAILURES or fields.get("cause") in ("corrupt", "notice"), fields.get("worker")
        if is_failure and (worker is None or worker in self._heard):
            now = self._clock()
            since = min(now if worker is None else self._heard.pop(worker), now - fields.get("hung_s", 0))
            # A second failure on the way prolongs the regrouping.
            self._marks = [min([since, *self._marks[:1]]), self._marks[1] if self._failed else now]
            self._failed = True

    def regrouped(self, members: Iterable[str]) -> None:
        self._heard = dict.fromkeys(members, self._clock())
        if self._marks:
            self._marks[2:] = [self._clock()]

    def progressed(self) -> Recovery | None:
        """After a committed step or a plain function's report: the recovery that this ends, if any."""
        if len(self._marks) < 3:
            return None
        start, detected, regrouped, joined = [*self._marks, self._marks[-1]][:4]
        now, failed, self._marks, self._failed = self._clock(), self._failed, [], False
        spans = detected - start, regrouped - detected, joined - regrouped, now - joined, now - start
        replayed, self._replayed = self._replayed, 0
        return Recovery("failure" if failed else "resize", replayed, self._kept, *(round(one, 4) for one in spans))
