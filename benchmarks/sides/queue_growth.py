"""How much the memory of the queue's processes grows over many rounds."""

import os
import sys

import psutil

from benchmarks.queue import SHARDS
from benchmarks.sides.queue_rounds import save
from benchmarks.sides.shoal_queue import resident_bytes
from shoal.cli._bench.queue_rounds import make_payload, run_rounds
from shoal.cli._bench.queue_sizes import Size
from shoal.queue import QueueClient, SampleQueue, connect

SIZE = Size(64, 16384, 4)
WARM_UP_ROUNDS, ROUNDS = 100, 1000


def memory(client: QueueClient) -> dict[str, int]:
    resident, stats = resident_bytes(client), client.stats()
    return {
        "controller": _private_bytes(stats.controller_pid),
        "shards": resident + sum(_private_bytes(shard.pid) for shard in stats.shards),
        "client": _private_bytes(os.getpid()),
    }


def _private_bytes(pid: int) -> int:
    info = psutil.Process(pid).memory_info()
    return info.rss - info.shared


def main() -> None:
    with SampleQueue.start(SHARDS, SIZE.capacity_bytes) as queue, connect(queue.address, sys.argv[1]) as client:
        for done, _ in enumerate(run_rounds(client, make_payload(SIZE), WARM_UP_ROUNDS + ROUNDS), 1):
            if done == WARM_UP_ROUNDS:
                before = memory(client)
            elif done == WARM_UP_ROUNDS + ROUNDS:
                save({part: (size - before[part]) / 1e6 for part, size in memory(client).items()})


if __name__ == "__main__":
    main()
