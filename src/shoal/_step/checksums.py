"""Figures by which two replicas can tell whether their tensors are the same, with one quick pass over them."""

from collections.abc import Iterable, Iterator

import torch
import xxhash
from torch import Tensor

_WORDS = (torch.int64, torch.int32, torch.int16, torch.int8)
_ROUNDING_ULPS, _ROUNDING_SHARE = 100, 0.01
_CHUNK = 1 << 22


def checksum_of(tensors: Iterable[Tensor]) -> int:
    """Any flipped bit changes it. It adds up each tensor's bytes as integers, so no device or order affects it."""
    sums: dict[torch.device, list[Tensor]] = {}
    for flat in _flattened(tensors):
        start = flat.storage_offset() * flat.element_size()
        # The width depends on the size alone, since replicas may have their tensors at other offsets.
        word = next(word for word in _WORDS if flat.nbytes % word.itemsize == 0)
        sums.setdefault(flat.device, []).append((flat.clone() if start % word.itemsize else flat).view(word).sum())
    return xxhash.xxh3_64_intdigest(repr([torch.stack(part).tolist() for part in sums.values()]).encode())


def measure(tensors: Iterable[Tensor], *, exact: bool) -> tuple[int, list[tuple[float, float]]]:
    """How many values are not finite; and each tensor's sum, with how far rounding alone could move that."""
    not_finite, sums = 0, []
    for flat in filter(Tensor.is_floating_point, _flattened(tensors)):
        total = squares = 0.0
        for part in flat.split(_CHUNK):
            wide = part.to(torch.float64, copy=True)
            not_finite += len(wide) - int(wide.isfinite().sum())
            wide.nan_to_num_(0.0, 0.0, 0.0)
            total, squares = total + float(wide.sum()), squares + float(wide.dot(wide))
        share = 0.0 if exact else min(_ROUNDING_ULPS * torch.finfo(flat.dtype).eps, _ROUNDING_SHARE)
        sums.append((total, share * squares**0.5))
    return not_finite, sums


def _flattened(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Sparse tensors and subclasses, such as quantized weights, have no plain bytes, and are left out."""
    for tensor in map(Tensor.detach, tensors):
        if type(tensor) is Tensor and tensor.layout is torch.strided and tensor.numel() and not tensor.is_meta:
            yield tensor.reshape(-1).contiguous()
