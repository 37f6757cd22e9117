"""Helpers for training functions that have no `ElasticLoop`: the device, DDP, and a distributed sampler."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from shoal.errors import ConfigError
from shoal.train._worker.context import current_call, get_context


def get_device() -> torch.device:
    """This worker's GPU if it has a real one, else the CPU."""
    if (call := current_call()) is not None:
        return call.device
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def prepare_model(model: nn.Module, *, move_to_device: bool = True, **ddp_options: Any) -> nn.Module:
    """Move a model to this worker's device and, if there are other workers, wrap it in DDP."""
    if move_to_device:
        model = model.to(get_device())
    call = current_call()
    if call is None or call.placement.world_size == 1:
        return model
    call.group()
    return nn.parallel.DistributedDataParallel(model, **ddp_options)


def prepare_data_loader(loader: DataLoader[Any], *, move_to_device: bool = True) -> DataLoader[Any]:
    """A loader like this one that gives this worker its part of the data, on its device.

    Call `loader.sampler.set_epoch(epoch)` at each epoch to reshuffle. An `IterableDataset` is not divided.
    """
    replaced = {"self", "dataset", "shuffle", "sampler", "batch_sampler"}
    options = {
        name: getattr(loader, name) for name in inspect.signature(DataLoader.__init__).parameters.keys() - replaced
    }
    if not isinstance(loader.dataset, IterableDataset):
        options["sampler"] = _distributed_sampler(loader)
    prepared = _DeviceLoader(loader.dataset, **options)
    prepared.device = get_device() if move_to_device else torch.device("cpu")
    return prepared


def to_device(batch: Any, device: torch.device) -> Any:
    """A batch with its tensors moved, wherever they are in its tuples, lists and mappings."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device, non_blocking=True)
        return leaf.to(device) if isinstance(leaf, Mapping) and hasattr(leaf, "to") else leaf

    return batch if device.type == "cpu" else tree_map(move, batch)


def _distributed_sampler(loader: DataLoader[Any]) -> DistributedSampler[Any]:
    if isinstance(loader.sampler, DistributedSampler):
        return loader.sampler
    batched_by_hand = loader.batch_size is None and loader.batch_sampler is not None
    if batched_by_hand or type(loader.sampler) not in (RandomSampler, SequentialSampler):
        raise ConfigError(
            "prepare_data_loader cannot divide a custom sampler or batch_sampler among workers. "
            "Use shuffle=, or divide the data yourself by get_context().get_world_rank()."
        )
    context = get_context()
    shuffle = isinstance(loader.sampler, RandomSampler)
    return DistributedSampler(loader.dataset, context.get_world_size(), context.get_world_rank(), shuffle)


class _DeviceLoader(DataLoader[Any]):
    device: torch.device

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return (to_device(batch, self.device) for batch in super().__iter__())
