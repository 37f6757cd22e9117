"""What `QueueClient.stats` and `QueueClient.task_status` return."""

from dataclasses import dataclass, field, fields
from typing import Any


@dataclass(frozen=True)
class TaskStatus:
    """How far a task has got with the rows that are now in a partition.

    Attributes:
        partition_id: The partition.
        task_name: The task.
        rows: How many rows the partition has.
        waiting: How many are neither leased nor finished, whether or not their fields are ready.
        leased: How many are held by consumers.
        acked: How many have been acknowledged.
        stale: How many `MaxStaleness` has dropped.
        set_aside: The ids of the rows that the task has given up on, each with the reason.
        sealed: Whether the partition is sealed.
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
        """Whether the partition is sealed, and no row is waiting or leased."""
        return self.sealed and not self.waiting and not self.leased


@dataclass(frozen=True)
class ShardStats:
    """The state of one shard.

    Attributes:
        pid: Its process id, on its own node.
        alive: False from its loss until it is replaced.
        bytes: The memory that holds values, including replicas and values that only a reader still uses.
        resident_bytes: All its memory, including what is kept for reuse. This figure may be a second old.
        node: The id of its node.
    """

    pid: int
    alive: bool
    bytes: int
    resident_bytes: int
    node: str


def _metric(text: str) -> Any:
    return field(default=0, metadata={"help": text})


@dataclass
class QueueStats:
    """The queue's counters. Those that end in `_total` only rise. Each has its meaning in its `metadata["help"]`.

    Attributes:
        controller_pid: The controller's process id.
        shards: The state of each shard.
        tasks: The status of every task in every partition.
    """

    rows: int = _metric("Rows held.")
    bytes: int = _metric("Bytes that count against the capacity.")
    capacity_bytes: int = _metric("The capacity.")
    table_bytes: int = _metric("An estimate of the controller's memory for the rows. `bytes` has what counts of it.")
    spilled_bytes: int = _metric("Bytes held on disk.")
    lent_bytes: int = _metric("Bytes that readers' tensors have mapped.")
    values_lacking_copies: int = _metric("Values, each one field of one row, with a copy that is not rebuilt yet.")
    clients: int = _metric("Clients connected.")
    waiting_puts: int = _metric("Puts that wait for room.")
    waiting_gets: int = _metric("Calls that wait for rows.")
    oldest_lease_seconds: float = _metric("The age of the oldest lease.")
    rows_put_total: int = _metric("New rows.")
    bytes_put_total: int = _metric("Bytes put.")
    bytes_read_total: int = _metric("Bytes read.")
    rows_acked_total: int = _metric("Rows acknowledged, over all tasks.")
    rows_returned_total: int = _metric("Rows that came back from a lease.")
    put_waits_total: int = _metric("Puts that had to wait.")
    put_wait_seconds_total: float = _metric("The time that puts have waited.")
    get_waits_total: int = _metric("Calls that had to wait for rows.")
    get_wait_seconds_total: float = _metric("The time that calls have waited for rows.")
    shard_restarts_total: int = _metric("Shard processes that died or froze, and were replaced with no value lost.")
    shards_lost_total: int = _metric("Shards that were lost with their memory.")
    shards_replaced_total: int = _metric("Empty shards that took the place of lost ones.")
    rows_lost_total: int = _metric("Rows that lost every copy of a value.")
    bytes_rebuilt_total: int = _metric("Bytes that were copied to make up for lost copies.")
    controller_pid: int = 0
    shards: list[ShardStats] = field(default_factory=list)
    tasks: list[TaskStatus] = field(default_factory=list)

    def prometheus(self) -> str:
        """Return the counters in Prometheus's text format."""
        lines: list[str] = []

        def add(name: str, text: str, samples: list[tuple[dict[str, object], float]]) -> None:
            kind = "counter" if name.endswith("_total") else "gauge"
            lines.extend([f"# HELP shoal_queue_{name} {text}", f"# TYPE shoal_queue_{name} {kind}"])
            lines.extend(f"shoal_queue_{name}{_labels(labels)} {value}" for labels, value in samples)

        for one in fields(self):
            if one.metadata:
                add(one.name, one.metadata["help"], [({}, getattr(self, one.name))])
        for name, text in _SHARD_METRICS.items():
            add(f"shard_{name}", text, [({"shard": n}, int(getattr(s, name))) for n, s in enumerate(self.shards)])
        states: list[tuple[dict[str, object], float]] = []
        for task in self.tasks:
            for state in ("waiting", "leased", "acked", "stale", "set_aside"):
                count = len(task.set_aside) if state == "set_aside" else getattr(task, state)
                states.append(({"partition": task.partition_id, "task": task.task_name, "state": state}, count))
        add("task_rows", "Rows held, by where a task stands with them.", states)
        return "\n".join(lines) + "\n"


_SHARD_METRICS = {"alive": "0 while it is lost.", "bytes": "Its memory in use.", "resident_bytes": "All of its memory."}


def _labels(labels: dict[str, object]) -> str:
    escapes = {ord("\\"): "\\\\", ord('"'): '\\"', ord("\n"): "\\n"}
    inside = ",".join(f'{name}="{str(value).translate(escapes)}"' for name, value in labels.items())
    return inside and f"{{{inside}}}"
