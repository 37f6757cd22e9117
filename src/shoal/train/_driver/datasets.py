"""Computes a trainer's Ray Data datasets in the driver, into files that its workers can read."""

import secrets
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shoal._base import listed
from shoal.errors import ConfigError
from shoal.train._config import DataConfig
from shoal.train._worker import StoredDataset


def check_datasets(datasets: Mapping[str, Any], config: DataConfig) -> None:
    for name, dataset in datasets.items():
        if not callable(dataset):
            _check_kind(name, dataset)
    if config.datasets_to_split != "all" and (unknown := set(config.datasets_to_split) - datasets.keys()):
        raise ConfigError(
            f"datasets_to_split has {listed(sorted(unknown))}, but datasets has {listed(list(datasets))}."
        )


def store_datasets(datasets: Mapping[str, Any], config: DataConfig, staging: Path) -> dict[str, StoredDataset]:
    stored = {}
    for number, (name, given) in enumerate(datasets.items()):
        _check_kind(name, dataset := given() if callable(given) else given)
        (folder := staging / f"dataset-{number}").mkdir()
        split = config.datasets_to_split == "all" or name in config.datasets_to_split
        stored[name] = StoredDataset(folder, _write_blocks(dataset, folder), split, _shuffle_seed(dataset))
    return stored


def _check_kind(name: str, dataset: object) -> None:
    if not isinstance(dataset, getattr(sys.modules.get("ray.data"), "Dataset", ())):
        raise ConfigError(
            f"Shoal's trainer does not support datasets of the type {type(dataset).__name__}, as {name!r} is. "
            "Give a ray.data.Dataset, or load the data in the function."
        )


def _shuffle_seed(dataset: Any) -> int | None:
    """None if Ray would give each epoch the same order, as it does after `random_shuffle(seed=42)`."""
    seed = None
    for operator in dataset._logical_plan.dag.post_order_iter():  # noqa: SLF001
        if (name := type(operator).__name__) == "Sort":
            seed = None
        elif name in ("RandomShuffle", "RandomizeBlocks"):
            if (given := operator.seed_config).seed is None:
                seed = secrets.randbits(32)
            elif given.reseed_after_execution:
                seed = given.seed
    return seed


def _write_blocks(dataset: Any, folder: Path) -> dict[str, int]:
    import pyarrow as pa

    blocks: dict[str, int] = {}
    for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
        blocks[name := f"{len(blocks)}.arrow"] = len(block)
        with pa.ipc.new_stream(str(folder / name), block.schema) as writer:
            writer.write_table(block)
    return blocks
