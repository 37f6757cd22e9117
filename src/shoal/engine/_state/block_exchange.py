"""Moves blocks between workers: each says what it holds and what it wants, and gets it from whoever has it."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from shoal._base import fault_point
from shoal._step import Block, EngineGroup, Region, by_name, gather

_ROUND_BYTES = 64 << 20  # what a worker sends, and what it receives, at once
_Request = tuple[int, int, Region]  # a shard, a block's index in it, and a region of that block


@torch.no_grad()
def exchange(link: EngineGroup, held: Mapping[int, Sequence[Block]], wanted: Iterable[Block]) -> None:
    """Fill the wanted blocks. `held` is by shard: shards do not overlap, and several workers may hold the same one."""
    table = {shard: [block.region for block in blocks] for shard, blocks in held.items()}
    tables = gather(link, table, dict[int, list[Region]])
    requests: list[list[_Request]] = [[] for _ in range(link.size)]
    incoming: list[list[Tensor]] = [[] for _ in range(link.size)]
    missing, targets = 0, by_name(wanted)
    for shard in sorted({shard for table in tables for shard in table}):
        holders = [rank for rank, table in enumerate(tables) if shard in table]
        source = link.rank if shard in held else holders[link.rank % len(holders)]
        for index, region in enumerate(tables[source][shard]):
            for target in targets.get(region.name, ()):
                if (common := target.region.overlap(region)) is None:
                    continue
                missing -= common.numel
                if source == link.rank:
                    target.part(common).copy_(held[shard][index].part(common))
                else:
                    requests[source].append((shard, index, common))
                    incoming[source].append(target.part(common))
    missing += sum(block.region.numel for blocks in targets.values() for block in blocks)
    assert not missing, f"the workers' blocks are {missing} elements short of those wanted"
    if link.size > 1:
        asked = [of_peer[link.rank] for of_peer in gather(link, requests, list[list[_Request]])]
        outgoing = [[held[shard][index].part(region) for shard, index, region in of_peer] for of_peer in asked]
        _transfer(link, outgoing, incoming)


def _transfer(link: EngineGroup, outgoing: list[list[Tensor]], incoming: list[list[Tensor]]) -> None:
    """Send and receive the views that are listed for each rank. They go through host memory, in bounded rounds."""
    limit = _ROUND_BYTES // link.size
    sends, receives = ([list(_rounds(views, limit)) for views in side] for side in (outgoing, incoming))
    fault_point("resharding")
    for number in range(max(gather(link, max(map(len, sends)), int))):
        out, into = ([groups[number] if number < len(groups) else [] for groups in side] for side in (sends, receives))
        out_sizes, in_sizes = ([sum(map(_padded_bytes, group)) for group in side] for side in (out, into))
        sent, received = (torch.empty(sum(sizes), dtype=torch.uint8) for sizes in (out_sizes, in_sizes))
        for view, slot in _slots(out, sent):
            slot.copy_(view)
        link.finish(dist.all_to_all_single(received, sent, in_sizes, out_sizes, link.host, async_op=True))
        for view, slot in _slots(into, received):
            view.copy_(slot)


def _rounds(views: list[Tensor], limit: int) -> Iterator[list[Tensor]]:
    """The views, cut by rows, in groups of about `limit` bytes. It depends on shapes alone, so both ends agree."""
    group: list[Tensor] = []
    filled = 0
    for view in views:
        for rows in view.split(max(limit // view[0].nbytes, 1)):
            if group and filled + rows.nbytes > limit:
                yield group
                group, filled = [], 0
            group.append(rows)
            filled += rows.nbytes
    if group:
        yield group


def _slots(groups: list[list[Tensor]], buffer: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    offset = 0
    for view in itertools.chain.from_iterable(groups):
        yield view, buffer[offset : offset + view.nbytes].view(view.dtype).view(view.shape)
        offset += _padded_bytes(view)


def _padded_bytes(view: Tensor) -> int:
    return -(-view.nbytes // 8) * 8  # so that the next is aligned, whatever its dtype
