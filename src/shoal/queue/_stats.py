"""What a queue says about itself."""

from dataclasses import dataclass, field, fields
from typing import Any


@dataclass(frozen=True)
class TaskStatus:
    """Where a task stands with the rows that are now in a partition.

    Attributes:
        waiting: Rows that are not leased or finished, whether or not their fields are ready.
        stale: Rows that a bound on staleness has dropped.
        set_aside: Rows that the task has given up on, each with the reason.
    """

    partition_id: str
    task_name: str
    rows: int
    waiting: int
    leased: int
    acked: int
    stale: int
    set_aside: dict[int, str]
    sealed: bool

    @property
    def finished(self) -> bool:
        return self.sealed and not self.waiting and not self.leased


@dataclass(frozen=True)
class ShardStats:
    """`bytes` are in use. `resident_bytes` also counts memory kept for reuse, and may be a second old."""

    pid: int
    alive: bool
    bytes: int
    resident_bytes: int
    node: str


def _about(text: str) -> Any:
    return field(default=0, metadata={"help": text})


@dataclass
class QueueStats:
    """The queue's counters. Those that end in `_total` only rise."""

    rows: int = _about("Rows held.")
    bytes: int = _about("Bytes that count against the capacity.")
    capacity_bytes: int = _about("The capacity.")
    spilled_bytes: int = _about("Bytes held on disk.")
    lent_bytes: int = _about("Bytes that readers' tensors have mapped.")
    clients: int = _about("Clients connected.")
    waiting_puts: int = _about("Puts that wait for room.")
    waiting_gets: int = _about("Calls that wait for rows.")
    oldest_lease_seconds: float = _about("The age of the oldest lease.")
    rows_put_total: int = _about("New rows.")
    bytes_put_total: int = _about("Bytes put.")
    bytes_read_total: int = _about("Bytes read.")
    rows_acked_total: int = _about("Rows acknowledged, over all tasks.")
    rows_returned_total: int = _about("Rows that came back from a lease.")
    put_waits_total: int = _about("Puts that had to wait.")
    put_wait_seconds_total: float = _about("The time that puts have waited.")
    get_waits_total: int = _about("Calls that had to wait for rows.")
    get_wait_seconds_total: float = _about("The time that calls have waited for rows.")
    controller_pid: int = 0
    shards: list[ShardStats] = field(default_factory=list)
    tasks: list[TaskStatus] = field(default_factory=list)

    def prometheus(self) -> str:
        """In Prometheus's text format."""
        lines: list[str] = []

        def add(name: str, text: str, samples: list[tuple[dict[str, object], float]]) -> None:
            kind = "counter" if name.endswith("_total") else "gauge"
            lines.extend([f"# HELP shoal_queue_{name} {text}", f"# TYPE shoal_queue_{name} {kind}"])
            lines.extend(f"shoal_queue_{name}{_labels(labels)} {value}" for labels, value in samples)

        for one in fields(self):
            if one.metadata:
                add(one.name, one.metadata["help"], [({}, getattr(self, one.name))])
        for name, text in _OF_SHARDS.items():
            add(f"shard_{name}", text, [({"shard": n}, int(getattr(s, name))) for n, s in enumerate(self.shards)])
        states: list[tuple[dict[str, object], float]] = [
            ({"partition": task.partition_id, "task": task.task_name, "state": state}, count)
            for task in self.tasks
            for state, count in _states(task).items()
        ]
        add("task_rows", "Rows held, by where a task stands with them.", states)
        return "\n".join(lines) + "\n"


_OF_SHARDS = {"alive": "1 until it is lost.", "bytes": "Its memory in use.", "resident_bytes": "All of its memory."}


def _states(task: TaskStatus) -> dict[str, int]:
    counts = {state: getattr(task, state) for state in ("waiting", "leased", "acked", "stale")}
    return {**counts, "set_aside": len(task.set_aside)}


def _labels(labels: dict[str, object]) -> str:
    escapes = {ord("\\"): "\\\\", ord('"'): '\\"', ord("\n"): "\\n"}
    inside = ",".join(f'{name}="{str(value).translate(escapes)}"' for name, value in labels.items())
    return inside and f"{{{inside}}}"
