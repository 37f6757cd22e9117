"""How fast this machine moves bytes through shared memory, with no queue."""

import mmap
import os
import sys
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np

from benchmarks.sides.queue_rounds import ROUNDS, save
from shoal.cli._bench.queue_sizes import SIZES
from shoal.cluster._cpus import usable_cores


def limits(name: str, threads: int) -> dict[str, float]:
    """In GB/s. Each thread has a share of its own."""
    share = SIZES[name].bytes // threads // mmap.PAGESIZE * mmap.PAGESIZE
    with os.fdopen(os.memfd_create("limit"), "r+b") as file, ThreadPoolExecutor(threads) as pool:
        file.truncate(share * threads)
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8).reshape(threads, share)
        source = np.ones_like(mapped)
        mappings = []  # kept, since a get is not timed while its result is unmapped

        def copy(thread: int) -> None:
            mapped[thread] = source[thread]

        def map_and_read(thread: int) -> None:
            flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
            mappings.append(pages := mmap.mmap(file.fileno(), share, flags, mmap.PROT_READ, offset=thread * share))
            np.frombuffer(pages, np.int64).sum()

        def rate(work: Callable[[int], None]) -> float:
            _, *warm = timeit.repeat(lambda: list(pool.map(work, range(threads))), number=1, repeat=ROUNDS[name])
            return share * threads / 1e9 / median(warm)

        return {f"{name} put": rate(copy), f"{name} get": rate(map_and_read)}


def main() -> None:
    figures = {}
    for name in sys.argv[1:]:
        figures |= limits(name, usable_cores())
    save(figures)


if __name__ == "__main__":
    main()
