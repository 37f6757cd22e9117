"""Cuts a step's samples into micro-batches, in a way that does not depend on the workers, and loads them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import IterableDataset, default_collate

from shoal._step import split_by_tokens
from shoal.errors import ConfigError


class MicroBatcher:
    """It cuts by `tokens` if that is given, and otherwise by `size`."""

    def __init__(
        self, name: str, dataset: Any, collate: Callable[[list[Any]], Any] | None, size: int, tokens: int | None
    ) -> None:
        if isinstance(dataset, IterableDataset) or not all(hasattr(dataset, a) for a in ("__len__", "__getitem__")):
            raise ConfigError(
                f"{name} must have a length and be indexable, like a list or a map-style Dataset. "
                f"A {type(dataset).__name__} cannot be replayed after a failure."
            )
        if not len(dataset):
            raise ConfigError(f"{name} is empty.")
        if tokens is not None and len(getattr(dataset, "lengths", ())) != len(dataset):
            raise ConfigError(f"micro_batch_tokens needs {name}.lengths: the number of tokens in each sample.")
        self.name, self.dataset, self._collate = name, dataset, collate or default_collate
        self._size, self._tokens = size, tokens

    def split(self, samples: Sequence[int]) -> list[list[int]]:
        if self._tokens is None:
            return [list(samples[start : start + self._size]) for start in range(0, len(samples), self._size)]
        parts = split_by_tokens([int(self.dataset.lengths[sample]) for sample in samples], self._tokens)
        return [[samples[index] for index in part] for part in parts]

    def cost(self, samples: Sequence[int]) -> int:
        return len(samples) if self._tokens is None else sum(int(self.dataset.lengths[one]) for one in samples)

    def load(self, samples: list[int]) -> Any:
        fetch = getattr(self.dataset, "__getitems__", None)
        return self._collate(fetch(samples) if fetch else [self.dataset[sample] for sample in samples])
