"""A worker's rows of a Ray Data dataset. They come from the driver's files, since a worker has not joined Ray."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from ray.data import DataContext, DataIterator, Schema
from ray.data._internal import batcher
from ray.data._internal.block_batching.block_batching import batch_blocks
from ray.data.block import _apply_batch_format
from ray.data.iterator import _IterableFromIterator

from shoal._base import counted
from shoal.errors import ConfigError
from shoal.train._messages import Placement, Warn

# A shuffle buffer asks for this only to warn of spilling. The question would start a Ray of its own in each worker.
batcher.get_total_obj_store_mem_on_node = lambda: math.inf


class DatasetShard(DataIterator):  # type: ignore[misc]
    """Ray's own code makes the batches, so each of its options means what it does under Ray."""

    def __init__(
        self,
        name: str,
        stored: Any,
        folder: Path,
        placement: Placement,
        device: torch.device,
        tell: Callable[[Warn], None],
    ) -> None:
        """`stored` is a `StoredDataset`, and `folder` is where this node has its files."""
        self._stored, self._folder, self._device, self._epochs = stored, folder, device, itertools.count()
        rank, workers = (placement.rank, placement.world_size) if stored.split else (0, 1)
        share, left = divmod(sum(stored.blocks.values()), workers)
        self._rows = range(rank * share, (rank + 1) * share)
        if left and rank == 0:
            text = f"Each epoch of {name!r} leaves out {counted(left, 'row')}, so that {workers} workers get as many."
            tell(Warn("rows_left_out", text))

    def iter_torch_batches(self, *, device: Any = "auto", **options: Any) -> Any:
        return super().iter_torch_batches(device=self._device if device == "auto" else device, **options)

    def schema(self) -> Any:
        return next((Schema(self._read(name).schema) for name in self._stored.blocks), None)

    def stats(self) -> str:
        return f"{counted(len(self._rows), 'row')} from {self._folder}"

    def get_context(self) -> Any:
        return DataContext.get_current()

    def _iter_batches(
        self,
        *,
        prefetch_batches: int = 1,  # The files are mapped, so there is nothing to fetch.
        batch_size: int | None = 256,
        batch_format: str | None = "default",
        drop_last: bool = False,
        local_shuffle_buffer_size: int | None = None,
        local_shuffle_seed: int | None = None,
        _collate_fn: Callable[[Any], Any] | None = None,
        _finalize_fn: Callable[[Any], Any] | None = None,
    ) -> Iterable[Any]:
        def epoch() -> Iterator[Any]:
            for batch in batch_blocks(
                self._blocks(),
                batch_size=batch_size,
                batch_format=_apply_batch_format(batch_format),
                drop_last=drop_last,
                collate_fn=_collate_fn,
                shuffle_buffer_min_size=local_shuffle_buffer_size,
                shuffle_seed=local_shuffle_seed,
            ):
                yield batch if _finalize_fn is None else _finalize_fn(batch).data

        batches: Iterable[Any] = _IterableFromIterator(epoch)
        return batches

    def _to_ref_bundle_iterator(self) -> Any:
        raise ConfigError("Shoal's shard does not support materialize. Use iter_batches or iter_rows.")

    def _blocks(self) -> Iterator[Any]:
        """A shuffled dataset has its blocks, and the rows of each, in a new order at every epoch after the first."""
        blocks, epoch = list(self._stored.blocks.items()), next(self._epochs)
        shuffler = random.Random(f"{self._stored.shuffle_seed} {epoch}")
        if reshuffles := self._stored.shuffle_seed is not None and epoch > 0:
            shuffler.shuffle(blocks)
        offset = 0
        for name, rows in blocks:
            start, stop = max(self._rows.start - offset, 0), min(self._rows.stop - offset, rows)
            offset += rows
            if start >= stop:
                continue
            if reshuffles:
                order = random.Random(f"{self._stored.shuffle_seed} {epoch} {name}").sample(range(rows), rows)
                yield self._read(name).take(order[start:stop])
            else:
                yield self._read(name).slice(start, stop - start)

    def _read(self, name: str) -> Any:
        return pa.ipc.open_stream(pa.memory_map(str(self._folder / name))).read_all()
