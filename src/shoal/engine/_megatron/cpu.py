"""Lets megatron-core, which assumes CUDA, run on a CPU. It is in force only during a CPU engine's own calls."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor


@contextlib.contextmanager
def cuda_as_cpu() -> Iterator[None]:
    with (
        mock.patch.multiple(torch.cuda, current_device=lambda: torch.device("cpu"), synchronize=lambda *_, **__: None),
        mock.patch.multiple(Tensor, cuda=lambda tensor, *_, **__: tensor, type=_type_as_on_cuda),
        mock.patch.multiple(torch, tensor=_on_cpu(torch.tensor), zeros=_on_cpu(torch.zeros)),
    ):
        yield


def _on_cpu(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(factory)
    def make(*args: Any, **options: Any) -> Tensor:
        return factory(*args, **{**options, "device": "cpu"} if options.get("device") == "cuda" else options)

    return make


def _type_as_on_cuda(tensor: Tensor, *args: Any, **options: Any) -> Any:
    result = torch._C.TensorBase.type(tensor, *args, **options)  # noqa: SLF001
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result
