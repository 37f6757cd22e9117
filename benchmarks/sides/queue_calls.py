"""The cost of each call in a full queue, over that in a nearly empty one."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median
from typing import Any

import torch

from benchmarks.queue import SHARDS
from benchmarks.sides.queue_rounds import save
from shoal.queue import MaxStaleness, QueueClient, SampleQueue, TokenBalanced, WholeGroups, connect

FEW, MANY = 10_000, 1_000_000
BATCH, GROUP, CYCLES = 64, 8, 200
HELD, BESIDE = "held", "beside"
SAMPLERS = {
    "WholeGroups": WholeGroups(GROUP),
    "MaxStaleness": MaxStaleness(version=0),
    "TokenBalanced": TokenBalanced(2, "tokens"),
    "own sampler": lambda ready, count: range(count),
}


class Table:
    """A queue that holds a steady number of rows, and the times of the calls made on it."""

    def __init__(self, client: QueueClient, rows: int) -> None:
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)
        self._client, self._made = client, 0
        for _ in range(rows // FEW):
            keys, data, tags = self._new_rows(FEW)
            client.kv_put(keys, data, HELD, tags=tags)

    def cycle(self) -> None:
        self._add_newest()
        self._take_oldest()
        self._use_keys()
        self._use_small_partition()
        self._time("task_status", self._client.task_status, HELD)
        self._time("list_partitions", self._client.list_partitions)
        self._time("stats", self._client.stats)

    def _add_newest(self) -> None:
        client, (_, data, tags) = self._client, self._new_rows(BATCH)
        meta = self._time("put", client.put, data, HELD, tags=tags)
        self._time("put, new columns", client.put, {"reward": torch.zeros(BATCH)}, metadata=meta)
        client.ack(self._time("get_meta, only the newest rows ready", client.get_meta, ["reward"], BATCH, HELD, "late"))

    def _take_oldest(self) -> None:
        client = self._client
        for name, sampler in SAMPLERS.items():
            client.ack(self._time(f"get_meta, {name}", client.get_meta, ["tokens"], BATCH, HELD, name, sampler=sampler))
        self._time("release", client.release, client.get_meta(["tokens"], BATCH, HELD))
        meta = self._time("get_meta", client.get_meta, ["tokens"], BATCH, HELD)
        self._time("get_data", client.get_data, meta)
        self._time("ack", client.ack, meta)
        self._time("clear_samples", client.clear_samples, meta)

    def _use_keys(self) -> None:
        client, (keys, data, tags) = self._client, self._new_rows(BATCH)
        self._time("kv_put", client.kv_put, keys, data, HELD, tags=tags)
        self._time("kv_get", client.kv_get, keys, HELD)
        self._time("kv_delete", client.kv_delete, keys, HELD)

    def _use_small_partition(self) -> None:
        client, (keys, data, tags) = self._client, self._new_rows(BATCH)
        client.kv_put(keys, data, BESIDE, tags=tags)
        client.ack(client.get_meta(["tokens"], BATCH, BESIDE))
        for call in (client.kv_list, client.seal, client.reset_task, client.clear_partition):
            self._time(call.__name__, call, BESIDE)

    def _new_rows(self, count: int) -> tuple[list[str], dict[str, torch.Tensor], list[dict[str, int]]]:
        numbers = range(self._made, self._made + count)
        self._made += count
        tags = [{"group": number // GROUP, "version": 0} for number in numbers]
        return [*map(str, numbers)], {"tokens": torch.zeros(count, 16, dtype=torch.int32)}, tags

    def _time(self, name: str, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        started = time.perf_counter()
        result = call(*arguments, **options)
        self.seconds[name].append(time.perf_counter() - started)
        return result


def main() -> None:
    with ExitStack() as stack:
        queues = [stack.enter_context(SampleQueue.start(SHARDS)) for _ in range(2)]
        clients = [stack.enter_context(connect(queue.address)) for queue in queues]
        few, many = map(Table, clients, (FEW, MANY))
        for _ in range(CYCLES):
            few.cycle()
            many.cycle()
    save({call: median(many.seconds[call]) / median(few.seconds[call]) for call in few.seconds})


if __name__ == "__main__":
    main()
