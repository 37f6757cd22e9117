"""Seeds, and the kernels that give the same bits twice."""

import contextlib
import os
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash


def derive_seed(*parts: object) -> int:
    return xxhash.xxh32_intdigest("/".join(map(str, parts)).encode())


def seed_everything(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)  # torch.manual_seed is slow, since it seeds every backend
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def host_randomness() -> tuple[Any, ...]:
    """Where the random streams are, apart from a GPU's. It is quick to pickle."""
    return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()


def set_host_randomness(streams: tuple[Any, ...]) -> None:
    random.setstate(streams[0])
    np.random.set_state(streams[1])
    torch.set_rng_state(torch.tensor(streams[2]))


@contextlib.contextmanager
def preserved_randomness(device: torch.device) -> Iterator[None]:
    """Leave the caller's random streams where they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def fixed_threads(count: int) -> Iterator[None]:
    """Have torch use this many threads, unless `OMP_NUM_THREADS` is set."""
    before = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def deterministic_kernels(device: torch.device) -> Iterator[None]:
    """Have torch avoid kernels whose sums race, and refuse an operation that has no other."""
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    enabled = torch.are_deterministic_algorithms_enabled()
    lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark = torch.backends.cudnn.benchmark
    torch.use_deterministic_algorithms(True, warn_only=enabled and lenient)
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=lenient)
        torch.backends.cudnn.benchmark = benchmark
