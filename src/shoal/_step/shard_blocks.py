"""Describing a worker's shards as rectangles of the Hugging Face model's tensors.

Whatever an engine does to a weight (split it, fuse it with others, flatten it), what a worker holds of it is some
rectangles of the original. Loading, saving, exporting and resharding all just copy where rectangles overlap.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

WEIGHTS = "weights"


class Region(msgspec.Struct, frozen=True, array_like=True):
    """A rectangle in the tensor with this `name` and `whole` shape. `start` and `size` are per dimension."""

    name: str
    whole: tuple[int, ...]
    start: tuple[int, ...]
    size: tuple[int, ...]

    @classmethod
    def all_of(cls, name: str, shape: Iterable[int]) -> "Region":
        whole = tuple(shape) or (1,)  # a scalar has no dimension to split
        return cls(name, whole, (0,) * len(whole), whole)

    @property
    def numel(self) -> int:
        return math.prod(self.size)

    def narrow(self, dim: int, start: int, length: int) -> "Region":
        """As `Tensor.narrow`, but clipped to what there is."""
        start = min(start, self.size[dim])
        starts, sizes = list(self.start), list(self.size)
        starts[dim], sizes[dim] = starts[dim] + start, min(length, sizes[dim] - start)
        return Region(self.name, self.whole, tuple(starts), tuple(sizes))

    def chunk(self, dim: int, index: int, count: int) -> "Region":
        """As `Tensor.chunk`: the last ones may be short, or empty."""
        length = -(-self.size[dim] // count)
        return self.narrow(dim, index * length, length)

    def overlap(self, other: "Region") -> "Region | None":
        start = tuple(map(max, self.start, other.start))
        stop = (min(a + m, b + n) for a, m, b, n in zip(self.start, self.size, other.start, other.size, strict=True))
        size = tuple(end - begin for begin, end in zip(start, stop, strict=True))
        return Region(self.name, self.whole, start, size) if min(size) > 0 else None


def flat_range(regions: Iterable[Region], begin: int, end: int) -> Iterator[Region]:
    """Rectangles that hold elements `begin` to `end` of these vectors or matrices, when they are laid end to end."""
    for region in regions:
        at, stop, width = max(begin, 0), min(end, region.numel), region.size[-1]
        while at < stop:
            row, column = divmod(at, width)
            if len(region.size) == 1:
                part = region.narrow(0, at, stop - at)
            elif column or stop - at < width:
                part = region.narrow(0, row, 1).narrow(1, column, stop - at)
            else:
                part = region.narrow(0, row, (stop - at) // width)
            yield part
            at += part.numel
        begin, end = begin - region.numel, end - region.numel


class Block(NamedTuple):
    """A region, and a tensor that holds its values."""

    region: Region
    tensor: Tensor

    @classmethod
    def empty(cls, region: Region, dtype: torch.dtype = torch.float32) -> "Block":
        return cls(region, torch.empty(region.size, dtype=dtype, device="cpu"))

    def part(self, inner: Region) -> Tensor:
        """A view of a region that lies within this one."""
        spans = zip(inner.start, inner.size, self.region.start, strict=True)
        return self.tensor[tuple(slice(start - origin, start - origin + size) for start, size, origin in spans)]

    def fill_from(self, whole: Tensor) -> None:
        self.tensor.copy_(Block(Region.all_of("", whole.shape), torch.atleast_1d(whole)).part(self.region))


@dataclass(frozen=True)
class Shard:
    """What a worker holds of one of its model's parameters.

    Attributes:
        master: The values, contiguous. If they are trained, this is what the optimizer steps.
        regions: What they are, end to end. Anything after the last is padding.
        duplicate: A worker of another tensor rank or stage has the same values, and saves and counts them.
        is_matrix: Whether the parameter has several dimensions, and so is decayed.
    """

    master: Tensor
    regions: list[Region]
    trained: bool
    duplicate: bool
    is_matrix: bool

    def blocks(self, kind: str, values: Tensor) -> Iterator[Block]:
        """Views of a tensor that is laid out as `master` is. Their names begin with `kind`."""
        flat, offset = values.detach().view(-1), 0
        for region in self.regions:
            if region.numel:
                named = msgspec.structs.replace(region, name=f"{kind}.{region.name}")
                yield Block(named, flat[offset : offset + region.numel].view(region.size))
            offset += region.numel


def by_name(blocks: Iterable[Block]) -> dict[str, list[Block]]:
    found: dict[str, list[Block]] = {}
    for block in blocks:
        found.setdefault(block.region.name, []).append(block)
    return found
