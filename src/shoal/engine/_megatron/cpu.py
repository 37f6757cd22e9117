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
    replacements: list[tuple[Any, str, Any]] = [
        (torch.cuda, "current_device", lambda: torch.device("cpu")),
        (torch.cuda, "synchronize", lambda device=None: None),
        (Tensor, "cuda", lambda tensor, *args, **options: tensor),
        (Tensor, "type", _type_as_on_cuda),
        *((torch, name, _on_cpu(getattr(torch, name))) for name in ("tensor", "zeros")),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield


def _on_cpu(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(factory)
    def make(*args: Any, **options: Any) -> Tensor:
        return factory(*args, **{**options, "device": "cpu"} if options.get("device") == "cuda" else options)

    return make


def _type_as_on_cuda(tensor: Tensor, *args: Any, **options: Any) -> Any:
    result = torch._C.TensorBase.type(tensor, *args, **options)  # noqa: SLF001
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result
