"""Rounds of put and get under Shoal."""

import argparse
import time

from benchmarks.queue import SHARDS
from benchmarks.sides.queue_rounds import save, speeds
from shoal.cli._bench.queue_rounds import make_payload
from shoal.cli._bench.queue_sizes import SIZES
from shoal.queue import QueueClient, SampleQueue, connect


def resident_bytes(client: QueueClient) -> int:
    time.sleep(2)  # the shards report once a second
    return sum(shard.resident_bytes for shard in client.stats().shards)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("transport")
    parser.add_argument("sizes", nargs="+")
    arguments = parser.parse_args()

    figures, largest = {}, SIZES[arguments.sizes[-1]]
    with (
        SampleQueue.start(SHARDS, largest.capacity_bytes) as queue,
        connect(queue.address, arguments.transport) as client,
    ):
        for name in arguments.sizes:
            payload = make_payload(SIZES[name])
            figures |= speeds(client, name, payload)
        client.put(payload, "held")
        figures[f"{name} held"] = resident_bytes(client) / largest.bytes
    save(figures)


if __name__ == "__main__":
    main()
