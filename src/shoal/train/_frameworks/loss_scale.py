"""Finds out how a loss in transformers' `Trainer` is scaled, by watching its first micro-batch.

The `Trainer` passes `num_items_in_batch` to any model that takes keywords, and assumes that the loss is divided by it.
Many losses, such as those of classifiers, ignore it and are means.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

_NOT_ITS_VALUE = {"__get__", "__repr__", "dim", "size", "to"}


class LossScale:
    """What has been seen of one fit's loss.

    Attributes:
        uses_count: Whether it reads `num_items_in_batch`.
        grows_with_workers: Whether the `Trainer`'s own `compute_loss` has multiplied it by the number of workers.
    """

    def __init__(self) -> None:
        self.uses_count = self.grows_with_workers = self._is_known = False

    @contextlib.contextmanager
    def observing(self, trainer: Any, count: Any) -> Iterator[Any]:
        """Yields what to pass as `num_items_in_batch`."""
        if self._is_known or not isinstance(count, torch.Tensor):
            self.uses_count |= count is not None and not self._is_known
            yield count
            return
        self._is_known, scale, tp_size = True, self, trainer.get_tp_size

        class Watched(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                if func.__name__ in _NOT_ITS_VALUE:
                    return super().__torch_function__(func, types, args, kwargs)
                scale.uses_count = True
                with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001
                    return func(*args, **(kwargs or {}))

        def noting_tp_size() -> Any:  # `compute_loss` asks for it only to multiply the loss.
            self.grows_with_workers = True
            return tp_size()

        with mock.patch.object(trainer, "get_tp_size", noting_tp_size):
            yield count.as_subclass(Watched)
