"""Helpers for training functions that have no `ElasticLoop`: the device, DDP, and a distributed sampler."""

import inspect
import os
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from shoal._base import copy_to_device, refuses
from shoal.errors import ConfigError
from shoal.train._worker.context import current_call, get_context


def get_device() -> torch.device:
    """This worker's GPU if it has a real one, else the CPU."""
    if (call := current_call()) is not None:
        return call.device
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def get_devices() -> list[torch.device]:
    """All of this worker's GPUs if it has real ones, else the CPU."""
    if (device := get_device()).type == "cpu":
        return [device]
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def enable_reproducibility(seed: int = 0) -> None:
    """Seed Python, NumPy and torch, and have torch use only deterministic kernels."""
    for seed_one in (random.seed, np.random.seed, torch.manual_seed):
        seed_one(seed)
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(True)


def prepare_model(
    model: nn.Module,
    move_to_device: bool | torch.device = True,
    parallel_strategy: str | None = "ddp",
    parallel_strategy_kwargs: Mapping[str, Any] | None = None,
    **ddp_options: Any,
) -> nn.Module:
    """Move a model to this worker's device and, if there are other workers, wrap it in DDP.

    Args:
        model: The model.
        move_to_device: Whether to move it, or the device to move it to.
        parallel_strategy: "ddp", or None to leave the model unwrapped.
        parallel_strategy_kwargs: Arguments for `DistributedDataParallel`. They may also be given as keywords.
    """
    if parallel_strategy not in ("ddp", None):
        raise ConfigError(
            f"Shoal's prepare_model does not support parallel_strategy={parallel_strategy!r}. Give None, and call "
            "torch's fully_shard on the model. For a language model, use shoal.engine.FSDPEngine."
        )
    if move_to_device:
        model = model.to(get_device() if move_to_device is True else move_to_device)
    call = current_call()
    if call is None or call.placement.world_size == 1 or parallel_strategy is None:
        return model
    call.group()
    return nn.parallel.DistributedDataParallel(model, **(parallel_strategy_kwargs or {}), **ddp_options)


@refuses(data_loader="Give the loader as the first argument, without its name.")
def prepare_data_loader(
    loader: DataLoader[Any], add_dist_sampler: bool = True, move_to_device: bool = True, auto_transfer: bool = True
) -> DataLoader[Any]:
    """A loader like this one that gives this worker its part of the data, on its device.

    Call `loader.sampler.set_epoch(epoch)` at each epoch to reshuffle. With one worker, a loader on which that is never
    called shuffles as the one that was given does.

    Args:
        loader: The loader. One over an `IterableDataset` is not divided.
        add_dist_sampler: Whether to divide the data. Give False if the loader's own sampler does that.
        move_to_device: Whether to move each batch to this worker's device.
        auto_transfer: Whether that move may overlap with the computation before it.
    """
    ordering = {"shuffle", "sampler", "batch_sampler"}
    names = inspect.signature(DataLoader.__init__).parameters.keys() - ordering - {"self", "dataset"}
    options = {name: getattr(loader, name) for name in names}
    if loader.batch_size is None and loader.batch_sampler is not None:
        if add_dist_sampler and get_context().get_world_size() > 1:
            raise _cannot_divide("batch_sampler")
        options |= {"batch_sampler": loader.batch_sampler, "batch_size": 1}
    elif not isinstance(loader.dataset, IterableDataset):
        options["sampler"] = _distributed_sampler(loader) if add_dist_sampler else loader.sampler
    prepared = _DeviceLoader(loader.dataset, **options)
    prepared.device, prepared.non_blocking = get_device() if move_to_device else torch.device("cpu"), auto_transfer
    return prepared


def to_device(batch: Any, device: torch.device, *, non_blocking: bool = True) -> Any:
    """A batch with its tensors moved, wherever they are in its tuples, lists and mappings."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return copy_to_device(leaf, device) if non_blocking else leaf.to(device)
        return leaf.to(device) if isinstance(leaf, Mapping) and hasattr(leaf, "to") else leaf

    return batch if device.type == "cpu" else tree_map(move, batch)


def _distributed_sampler(loader: DataLoader[Any]) -> Any:
    sampler, context = loader.sampler, get_context()
    if isinstance(sampler, DistributedSampler):
        return sampler
    shuffle = type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source)
    if not (shuffle or type(sampler) is SequentialSampler):
        if context.get_world_size() > 1:
            raise _cannot_divide(type(sampler).__name__)
        return sampler
    if context.get_world_size() == 1:
        return _LoneSampler(loader.dataset, sampler, shuffle=shuffle)
    return DistributedSampler(loader.dataset, context.get_world_size(), context.get_world_rank(), shuffle)


def _cannot_divide(what: str) -> ConfigError:
    return ConfigError(
        f"Shoal's prepare_data_loader does not support {what}, which it cannot divide among workers. Use shuffle=, or "
        "divide the data yourself by get_context().get_world_rank() and give add_dist_sampler=False."
    )


class _LoneSampler(DistributedSampler[int]):
    """Scripts call `set_epoch` only with several workers. Until it is called, the loader's own sampler is used."""

    def __init__(self, dataset: Any, original: Any, *, shuffle: bool) -> None:
        super().__init__(dataset, 1, 0, shuffle)
        self._original = original

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._original = None

    def __iter__(self) -> Iterator[int]:
        return super().__iter__() if self._original is None else iter(self._original)


class _DeviceLoader(DataLoader[Any]):
    device: torch.device
    non_blocking: bool

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return (to_device(batch, self.device, non_blocking=self.non_blocking) for batch in super().__iter__())
