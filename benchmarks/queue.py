"""The sample queue beside TransferQueue, its memory, and the cost of a call as it fills.

Speed. Both have two shards and one client, which runs the code of `shoal bench queue`: each round puts the
whole payload, gets it and clears it. A get is `get_meta`, `get_data` and a sum of all the bytes as int64, on every
core. Contents are checked in the first and last rounds, outside the timing. Nested fields are jagged, the layout
that TransferQueue returns. One queue serves the sizes in rising order. A run's figure is the median of its warm
rounds; the first round of each size is cold, and is shown apart. A GB is 10^9 bytes.

TransferQueue has its default storage, and a Ray with logical CPUs to spare. It runs with and without the
allocator settings that Shoal gives its own processes, and the better is the baseline. It always sends over TCP, so
Shoal's TCP side is the like for like. `large` runs on one host, if there is the memory for it.

The machine's limit is what every core can do with no queue: for a put, copy into shared memory that is already
mapped; for a get, map that memory anew and read it.

Memory. What is held is the shards' `resident_bytes` after one more put that follows the rounds, over the payload.
Growth is from round 100 to round 1,100 of a 25 MB payload, which is large enough to be mapped. It counts each
process's private pages, and for the shards their `resident_bytes` too. Level is taken to mean 1 MB or less, which
is 1 kB a round.

Cost of a call. Two queues hold 10,000 and 1,000,000 rows, with keys and tags, in the one partition that is
called. They take turns at a cycle of calls on 64 rows that leaves as many rows as it found. The figure is the
ratio of the median times. Calls that concern a whole partition are made on a small one beside it.
"""

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.experiment import Comparison, Experiment, Figures, Setup, Side, Target
from benchmarks.processes import run_trial
from shoal._base.process_limits import available_memory
from shoal.cli._bench.queue_sizes import SIZES
from shoal.cluster._environment import MALLOC_TUNABLES

SHARDS = 2

ONE_HOST = "Shoal, one host"
TCP = "Shoal, TCP"
PEER = "TransferQueue"
PEER_TUNED = "TransferQueue, Shoal's allocator"
LIMIT = "The machine's limit"
LARGE = "Shoal, one host, large"
LEVEL = ("Shoal, one host, 25 MB", "Shoal, TCP, 25 MB")
FULL = "Shoal, 1,000,000 rows over 10,000"

# How many times as fast as the peer: on one host, and over TCP.
SPEEDUPS = {
    ("tiny", "put"): (10, 4),
    ("tiny", "get"): (10, 4),
    ("small", "put"): (4, 1.2),
    ("small", "get"): (6, 2),
    ("medium", "put"): (4, 1.2),
    ("medium", "get"): (6, 2),
}
CALLS = (
    "put",
    "put, new columns",
    "get_meta",
    "get_meta, only the newest rows ready",
    "get_meta, WholeGroups",
    "get_meta, MaxStaleness",
    "get_meta, TokenBalanced",
    "get_meta, own sampler",
    "get_data",
    "release",
    "ack",
    "clear_samples",
    "task_status",
    "list_partitions",
    "stats",
    "kv_put",
    "kv_get",
    "kv_delete",
    "kv_list",
    "seal",
    "reset_task",
    "clear_partition",
)


def experiment(setup: Setup) -> Experiment:
    shoal, peer = partial(partial, measure, setup.shoal_python), partial(partial, measure, setup.peer_python)
    sizes = ("tiny", "small", "medium")
    sides = [
        Side(ONE_HOST, shoal("shoal_queue", "auto", *sizes)),
        Side(PEER, peer("peer_queue", *sizes)),
        Side(TCP, shoal("shoal_queue", "tcp", *sizes)),
        Side(PEER_TUNED, peer("peer_queue", *sizes, GLIBC_TUNABLES=MALLOC_TUNABLES)),
        Side(LIMIT, shoal("memory_limit", "small", "medium"), once=True),
        Side(LEVEL[0], shoal("queue_growth", "auto"), once=True),
        Side(LEVEL[1], shoal("queue_growth", "tcp"), once=True),
        Side(FULL, shoal("queue_calls"), once=True),
    ]
    comparisons = [*_speeds(), _held("medium", [ONE_HOST, TCP])]
    if (needed := SIZES["large"].memory_needed(SHARDS, "auto")) <= available_memory():
        sides.append(Side(LARGE, shoal("shoal_queue", "auto", "large"), once=True))
        for figure in ("large put", "large get", "large put, cold", "large get, cold"):
            comparisons.append(Comparison(f"Queue, {figure} (GB/s)", figure, [LARGE]))
        comparisons.append(_held("large", [LARGE]))
    else:
        print(f"Skipping the queue's large size, which needs {needed / 1e9:.1f} GB of memory.", file=sys.stderr)
    for part in ("controller", "shards", "client"):
        title = f"Growth of the {part} over 1,000 rounds (MB)"
        comparisons.append(Comparison(title, part, LEVEL, targets=dict.fromkeys(LEVEL, Target(1))))
    comparisons += [Comparison(f"Cost of {call}", call, [FULL], targets={FULL: Target(2)}) for call in CALLS]
    return Experiment(sides, comparisons, repeats=3)


def measure(python: Path, side: str, *arguments: str, **environment: str) -> Figures:
    with run_trial([python, "-m", f"benchmarks.sides.{side}", *arguments], environment) as trial:
        return json.loads((trial.directory / "figures.json").read_text())


def _speeds() -> Iterator[Comparison]:
    sides = [ONE_HOST, TCP, PEER, PEER_TUNED]
    for (size, call), (one_host, tcp) in SPEEDUPS.items():
        targets = {ONE_HOST: Target(one_host, at_least=True), TCP: Target(tcp, at_least=True)}
        shown = sides if size == "tiny" else [*sides, LIMIT]
        yield Comparison(f"Queue, {size} {call} (GB/s)", f"{size} {call}", shown, [PEER, PEER_TUNED], targets)
    for size, call in SPEEDUPS:
        yield Comparison(f"Queue, {size} {call}, cold (GB/s)", f"{size} {call}, cold", sides, [PEER, PEER_TUNED])


def _held(size: str, sides: list[str]) -> Comparison:
    targets = dict.fromkeys(sides, Target(1.15))
    return Comparison(f"Memory held over the payload, {size}", f"{size} held", sides, targets=targets)
