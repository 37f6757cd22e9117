"""A step's share of the matrix limit: the operations that it needs, over those that its devices could do."""

import time
from collections.abc import Sequence
from pathlib import Path

import torch

from shoal._lm import ModelSize, files_to_load, measure_model, pack
from shoal.recipes._run.job import Job
from shoal.recipes._run.lora_scope import named_scope
from shoal.recipes._run.loss import Row
from shoal.train import get_device

_LEAST_BYTES = 50_000_000  # of the model's files. A smaller model's time goes to other things than products.
# The side of matrices that keep the device busy, and how many products hide the time of waiting for them.
_PRODUCTS = {"cpu": (1024, 1), "cuda": (4096, 16)}
_TRIES, _MOST_S = 8, 0.3  # in one measurement
_MEASUREMENTS = 3


class MatrixShare:
    """Rank 0 keeps one, and takes every worker's device to be as fast as its own."""

    def __init__(self, job: Job, model_folder: Path) -> None:
        self._job, self._folder = job, model_folder
        self.applies = sum((model_folder / name).stat().st_size for name in files_to_load(model_folder)) >= _LEAST_BYTES
        self._size: ModelSize | None = None
        self._limits: dict[int, list[float]] = {}  # by the number of threads, which changes with the workers

    def of_step(self, rows: Sequence[Row], seconds: float, workers: int) -> float:
        self._size = self._size or measure_model(self._folder, named_scope(self._job.config))
        rate = operations(self._size, rows, trains_all=not self._job.config.lora) / seconds / workers
        limits = self._limits.setdefault(torch.get_num_threads(), [])
        # A limit that a step exceeds may have been measured while the device was busy.
        if not limits or (rate > max(limits) and len(limits) < _MEASUREMENTS):
            limits.append(matrix_limit(get_device(), getattr(torch, self._job.dtype)))
        return round(rate / max(limits), 4)


def operations(size: ModelSize, rows: Sequence[Row], *, trains_all: bool) -> int:
    """The multiplications and additions of a forward and a backward pass. What is computed twice counts once.

    A prefix that rows share counts once, and the output head only for target tokens. A frozen weight needs no gradient
    of its own, which saves one of three products.
    """
    packed, products = pack([(row.input_ids, row.loss_mask) for row in rows]), 3 if trains_all else 2
    of_weights = size.active * len(packed.input_ids) + size.width * size.vocabulary * len(packed.labels)
    keys_seen = int(packed.position_ids.sum()) + len(packed.input_ids)
    return 2 * products * of_weights + 2 * 3 * 2 * size.layers * size.query_width * keys_seen


def matrix_limit(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second, in the fastest of a few products of large matrices."""
    side, burst = _PRODUCTS[device.type]
    matrix = torch.randn(side, side, generator=torch.Generator()).to(device, dtype)
    seconds = []
    for _ in range(_TRIES):
        started = time.perf_counter()
        for _ in range(burst):
            product = torch.mm(matrix, matrix.T)
        float(product[0, 0])  # which waits for a GPU
        seconds.append(time.perf_counter() - started)
        if sum(seconds) > _MOST_S:  # as where bfloat16 is emulated
            break
    return 2 * side**3 * burst / min(seconds)
