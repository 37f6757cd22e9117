"""Sends large float32 matrix products to oneDNN, on the processors where torch's default library is slow.

torch multiplies with Intel's MKL, which uses AVX-512 only on Intel's processors. oneDNN is part of torch too, and uses
it wherever it exists. On an AMD EPYC that more than doubles the rate. Only the rounding of the sums changes.
"""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_MIN_MULTIPLICATIONS = 1 << 22  # A call to oneDNN has a fixed cost, which a smaller product does not repay.
_BLOCK_ELEMENTS = 1 << 20  # A product that is added to a matrix is made this much at a time, and so stays in the cache.

Kernel = Callable[..., Tensor | None]
"""It returns None to leave the call to torch's own."""


@functools.cache
def speed_up_matmul() -> torch.library.Library | None:
    """Call it only in Shoal's own workers, since it changes the whole process. The cache keeps the change alive."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if has_both and torch.backends.cpu.get_cpu_capability() == "AVX512" and _is_amd():
        return use_onednn()
    return None


def use_onednn() -> torch.library.Library:
    """Replaces torch's kernels for as long as the result is referred to. Compiled code calls the `out=` forms."""
    library = torch.library.Library("aten", "IMPL")
    kernels: dict[str, Kernel] = {"mm": _mm, "mm.out": _mm, "addmm": _addmm, "addmm.out": _addmm, "addmm_": _addmm_}
    with warnings.catch_warnings(action="ignore"):  # torch warns that its kernels are replaced.
        for name, kernel in kernels.items():
            original = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, functools.partial(_call, kernel, original), "CPU", with_keyset=True)
    return library


def _is_amd() -> bool:
    with Path("/proc/cpuinfo").open() as file:
        return "AuthenticAMD" in file.read(1024)


def _call(kernel: Kernel, original: Any, keys: Any, *tensors: Tensor, **options: Any) -> Any:
    out = options.get("out")
    result = kernel(*tensors, **{name: value for name, value in options.items() if name != "out"})
    if result is None or (out is not None and (out.shape, out.dtype) != (result.shape, result.dtype)):
        return original.call_boxed(keys, *tensors, **options)
    return result if out is None else out.copy_(result)


def _mm(left: Tensor, right: Tensor) -> Tensor | None:
    return _product(left, right) if _would_gain(left, right) else None


def _addmm(addend: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor | None:
    if beta == alpha == 1 and addend.dtype == left.dtype and _would_gain(left, right):
        return _product(left, right).add_(addend)
    return None


def _addmm_(total: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor | None:
    if beta != 1 or total.dtype != left.dtype or not _would_gain(left, right) or len(total) != len(left):
        return None
    rows = max(_BLOCK_ELEMENTS // right.shape[1], 256)
    for block, part in zip(total.split(rows), left.split(rows), strict=True):
        block.add_(_product(part, right), alpha=alpha)
    return total


def _would_gain(left: Tensor, right: Tensor) -> bool:
    return (
        left.dtype == right.dtype == torch.float32
        and left.ndim == right.ndim == 2
        and left.shape[1] == len(right)
        and left.numel() * right.shape[1] >= _MIN_MULTIPLICATIONS
    )


def _product(left: Tensor, right: Tensor) -> Tensor:
    """oneDNN reads the right side in either dense order, and has only a slow kernel for any other."""
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], "")  # noqa: SLF001
    return product
