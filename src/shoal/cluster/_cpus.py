"""How many CPUs and cores this process may use."""

import functools
import math
import os
from pathlib import Path

import psutil


def usable_cpus() -> int:
    """Return how many CPUs this process may use, given its affinity and its container's quota."""
    cpus = len(os.sched_getaffinity(0))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cpus, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no cgroup, or a quota of "max"
        return cpus


@functools.cache
def usable_cores() -> int:
    """Return how many compute threads are worth running. A core's second hardware thread would only slow them."""
    return min(usable_cpus(), psutil.cpu_count(logical=False) or 1 << 20)
