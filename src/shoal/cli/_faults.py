"""The faults in the events of a run or a sweep, each with its cause and its cost."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from shoal._base import JsonLines, counted
from shoal.cli._times import seconds

_OF_WORKERS = ("worker_lost", "worker_failed", "worker_evicted")
_OF_OTHERS = ("stage_lost", "trial_lost", "trial_failed")
_ALWAYS_FAULTS = (*_OF_WORKERS, *_OF_OTHERS, "group_failed")  # Earlier releases gave them no cause.
_STARTS = ("run_started", "sweep_started")
_ENDS = ("run_finished", "run_stopped", "run_failed", "sweep_ended")
_DRIVER_LOST = "driver_lost"


class Cost(msgspec.Struct):
    """None is unknown."""

    lost_s: float | None = None
    steps_replayed: int | None = None
    micro_batches_kept: int | None = None

    def __str__(self) -> str:
        parts = (
            self.lost_s is not None and f"{seconds(self.lost_s)} lost",
            self.steps_replayed and f"{counted(self.steps_replayed, 'step')} replayed",
            (kept := self.micro_batches_kept) and f"{kept:,} micro-batch{'' if kept == 1 else 'es'} kept",
        )
        return ", ".join(part for part in parts if part)


class Fault(msgspec.Struct, kw_only=True):
    time: float
    event: str
    cause: str
    message: str
    step: int | None = None
    worker: str | None = None
    rank: int | None = None
    node: str | None = None
    trial_id: str | None = None
    stack: str | None = None
    cost: Cost = msgspec.field(default_factory=Cost)
    """Faults that one recovery has ended share this very object."""

    @property
    def headline(self) -> str:
        return self.message.partition("\n")[0]

    @property
    def details(self) -> str:
        """The rest of the message, and the stack."""
        rest, stack = self.message.partition("\n")[2].strip("\n"), (self.stack or "").rstrip()
        return rest if stack in rest else f"{rest}\n{stack}".lstrip("\n")

    @property
    def place(self) -> str:
        """The innermost frame of the stack."""
        return ["", *re.findall(r'^\s*(File ".*)$', self.stack or "", re.MULTILINE)][-1]


class Faults:
    """An event is a fault if it has a `cause`. It costs its own `lost_s`, or else what the next recovery took."""

    def __init__(self, events: Iterable[dict[str, Any]] = ()) -> None:
        self.all: list[Fault] = []
        self._unrecovered: list[Fault] = []
        self._driver_runs = False
        for event in events:
            self.add(event)

    @classmethod
    def of_sweep(cls, folder: Path) -> "Faults":
        """Those of the trials, and of the trainers that keep their runs in the trials' folders."""
        faults = cls(JsonLines(folder / "events.jsonl").rows)
        for path in folder.glob("trials/*/run*/events.jsonl"):
            for fault in cls(JsonLines(path).rows).all:
                if fault.event != _DRIVER_LOST:  # That driver was the trial, whose loss the sweep has recorded.
                    faults.all.append(msgspec.structs.replace(fault, trial_id=path.parent.parent.name))
        faults.all.sort(key=lambda fault: fault.time)
        return faults

    def add(self, event: dict[str, Any]) -> None:
        kind, time, step = str(event.get("event")), _number(event, "time"), _count(event, "step")
        if time is None:
            return
        if kind in _STARTS:
            if self._driver_runs:
                text = f"The driver was killed, and the {kind.removesuffix('_started')} was resumed."
                self.all.append(Fault(time=time, event=_DRIVER_LOST, cause="killed", message=text))
            self._unrecovered, self._driver_runs = [], True
        elif kind in _ENDS:
            self._driver_runs = False
        elif kind == "regrouped" and step is not None:  # for a recovery that does not say what it has replayed
            for fault in self._unrecovered:
                fault.cost.steps_replayed = max((fault.step or 0) - step, 0)
        elif kind == "recovered":
            ended, self._unrecovered = self._unrecovered, []
            cost = _cost(event, "total_s")
            if cost.steps_replayed is None:
                cost.steps_replayed = max(_known(ended, "steps_replayed"), default=None)
            for fault in ended:
                fault.cost = cost
        elif event.get("cause") is not None or kind in _ALWAYS_FAULTS:
            self._add_fault(event, kind, time)

    @property
    def by_cause(self) -> dict[str, int]:
        return dict(Counter(fault.cause for fault in self.all).most_common())

    @property
    def total(self) -> Cost:
        """A recovery counts once, however many faults it has ended."""
        distinct = {id(fault.cost): fault for fault in self.all}.values()
        parts: list[Any] = [
            sum(known) if (known := _known(distinct, name)) else None for name in Cost.__struct_fields__
        ]
        return Cost(*parts)

    @property
    def share_recoveries(self) -> bool:
        return len({id(fault.cost) for fault in self.all}) < len(self.all)

    def __str__(self) -> str:
        causes = ", ".join(f"{count:,} {cause}" for cause, count in self.by_cause.items())
        return f"{counted(len(self.all), 'fault')} ({causes}){f': {total}' if (total := str(self.total)) else ''}"

    def _add_fault(self, event: dict[str, Any], kind: str, time: float) -> None:
        texts: dict[str, Any] = {
            name: str(event[name]) for name in ("worker", "node", "trial_id", "stack") if event.get(name)
        }
        fault = Fault(
            time=time,
            event=kind,
            cause=str(event.get("cause") or ("out_of_memory" if event.get("out_of_memory") else "unknown")),
            message=str(event.get("message") or kind),
            step=_count(event, "step"),
            rank=_count(event, "rank"),
            cost=_cost(event, "lost_s"),
            **texts,
        )
        if self._merge_hang(fault):
            return
        self.all.append(fault)
        is_in_no_group = kind in _OF_OTHERS or (kind in _OF_WORKERS and fault.rank is None)
        if fault.cost.lost_s is None and not is_in_no_group:  # A recovery is always the group's.
            self._unrecovered.append(fault)

    def _merge_hang(self, fault: Fault) -> bool:
        """A hang aborts the group, and then whoever does not answer is evicted. The eviction stands for both.

        Returns whether the fault is part of one that is already listed.
        """
        for index, earlier in enumerate(self._unrecovered):
            if {earlier.event, fault.event} == {"group_failed", "worker_evicted"} and earlier.cause == fault.cause:
                group, evicted = (earlier, fault) if fault.event == "worker_evicted" else (fault, earlier)
                evicted.message = f"{evicted.message.rstrip()}\n{group.message}"
                place = next(place for place in reversed(range(len(self.all))) if self.all[place] is earlier)
                self.all[place] = self._unrecovered[index] = evicted
                return True
        return False


def _cost(event: dict[str, Any], seconds_key: str) -> Cost:
    return Cost(_number(event, seconds_key), _count(event, "steps_replayed"), _count(event, "micro_batches_kept"))


def _known(faults: Iterable[Fault], name: str) -> list[Any]:
    """The values that are known of one part of the cost."""
    return [value for fault in faults if (value := getattr(fault.cost, name)) is not None]


def _number(event: dict[str, Any], key: str) -> float | None:
    value = event.get(key)
    return value if isinstance(value, int | float) and abs(value) < 1e11 else None  # a later time has no date


def _count(event: dict[str, Any], key: str) -> int | None:
    return None if (value := _number(event, key)) is None else int(value)
