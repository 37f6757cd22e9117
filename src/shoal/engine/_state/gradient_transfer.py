"""Moves each step's gradient from the owners of shards to the keepers of their copies."""

import contextlib
import itertools
import mmap
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from shoal._base import fault_point
from shoal._step import EngineGroup, gather
from shoal.engine._state.copy_placement import Route

_CHUNK = 1 << 21  # the elements that are sent at once
_Address = tuple[str, str]  # the path of a file in memory, and the random name by which it is recognised


class GradientTransfer:
    """An owner writes straight into its keeper's memory if they are on one node. Otherwise the host's group carries it.

    Args:
        sizes: The elements of each rank's gradient.
        nodes: The node of each rank.

    Attributes:
        received: Where the gradients arrive, for the routes that end at this worker.
    """

    def __init__(self, link: EngineGroup, routes: Sequence[Route], sizes: Sequence[int], nodes: Sequence[int]) -> None:
        self._link, self._sizes = link, sizes
        self.received: dict[Route, Tensor] = {}
        with contextlib.ExitStack() as files:
            offered: dict[int, _Address] = {}
            for route in (route for route in routes if route.keeper == link.rank):
                if nodes[route.owner] == nodes[link.rank] and (shared := _share(sizes[route.owner], files)):
                    self.received[route], offered[route.owner] = shared
                else:
                    self.received[route] = torch.zeros(sizes[route.owner], device="cpu")
            self._keepers_memory = _open(gather(link, offered, dict[int, _Address]), link.rank)
            writes = gather(link, self._keepers_memory is not None, bool)
        self._waves = _in_waves(route for route in routes if not writes[route.owner])

    def send(self, gradients: Sequence[Tensor], factor: float) -> None:
        """Send the vectors end to end, times `factor`. Once every worker has returned, they have all arrived."""
        if self._keepers_memory is not None:
            slots = self._keepers_memory.split([len(gradient) for gradient in gradients])
            for gradient, slot in zip(gradients, slots, strict=True):
                if gradient.is_cpu:
                    torch.mul(gradient, factor, out=slot)
                else:
                    slot.copy_(gradient * factor)
                fault_point("sending_gradients")
        for wave in self._waves:
            self._send_wave(wave, (torch.cat(parts).mul_(factor).cpu() for parts in _in_chunks(gradients)))

    def _send_wave(self, wave: list[Route], chunks: Iterator[Tensor]) -> None:
        """A collective carries the chunks, since a send or a receive of gloo's cannot be abandoned."""
        link, nothing = self._link, torch.empty(0, device="cpu")
        keeper = next((route.keeper for route in wave if route.owner == link.rank), None)
        owner, buffer = next(((one.owner, self.received[one]) for one in wave if one in self.received), (None, nothing))
        works: list[dist.Work | None] = []
        for start in range(0, max(self._sizes[route.owner] for route in wave), _CHUNK):
            sent, received = nothing if keeper is None else next(chunks, nothing), buffer[start : start + _CHUNK]
            out_sizes = [len(sent) if rank == keeper else 0 for rank in range(link.size)]
            in_sizes = [len(received) if rank == owner else 0 for rank in range(link.size)]
            works.append(dist.all_to_all_single(received, sent, in_sizes, out_sizes, link.host, async_op=True))
            fault_point("sending_gradients")
            if len(works) > 1:  # One chunk travels while the next is prepared.
                link.finish(works.pop(0))
        for work in works:
            link.finish(work)


def _share(size: int, files: contextlib.ExitStack) -> tuple[Tensor, _Address] | None:
    """Memory that this user's other processes can open until `files` closes. Nothing is left of it after a kill."""
    name = f"shoal-{uuid.uuid4().hex}"
    try:
        files.callback(os.close, descriptor := os.memfd_create(name))
        os.posix_fallocate(descriptor, 0, size * 4)
        return _mapped(descriptor), (f"/proc/{os.getpid()}/fd/{descriptor}", name)
    except OSError:
        return None


def _open(offers: Sequence[Mapping[int, _Address]], rank: int) -> Tensor | None:
    """The memory that is offered to this rank, if it can be reached. In another container, it cannot."""
    for path, name in (offer[rank] for offer in offers if rank in offer):
        with contextlib.suppress(OSError):
            if name in str(Path(path).readlink()):
                with Path(path).open("r+b") as file:
                    return _mapped(file.fileno())
    return None


def _mapped(descriptor: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.float32)


def _in_chunks(vectors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Parts of the vectors, in groups of exactly `_CHUNK` elements but for the last."""
    parts: list[Tensor] = []
    room = _CHUNK
    for rest in vectors:
        while len(rest) >= room:
            yield [*parts, rest[:room]]
            parts, rest, room = [], rest[room:], _CHUNK
        parts.append(rest)
        room -= len(rest)
    if room < _CHUNK:
        yield parts


def _in_waves(routes: Iterable[Route]) -> list[list[Route]]:
    """The routes in groups, in each of which a keeper has only one."""
    by_keeper: dict[int, list[Route]] = {}
    for route in routes:
        by_keeper.setdefault(route.keeper, []).append(route)
    return [list(filter(None, wave)) for wave in itertools.zip_longest(*by_keeper.values())]
