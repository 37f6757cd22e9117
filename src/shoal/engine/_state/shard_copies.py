"""Copies of each worker's shard in another worker's host memory, so that a lost worker takes no state with it.

A copy that was sent after each update would be a step behind for a while. So a shard is sent whole only once. After
that its owner sends each step's gradient before the step is committed, and the keeper makes the same update.
"""

import resource
import socket
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec
import torch
from torch import Tensor

from shoal._base import available_memory, fault_point
from shoal._step import WEIGHTS, Block, Gradients, OptimizerConfig, Region, Shard, current_platform, gather
from shoal.engine._state.block_exchange import exchange
from shoal.engine._state.copy_placement import Memory, choose_routes, lack_of_room
from shoal.engine._state.gradient_transfer import GradientTransfer
from shoal.engine._state.local_shards import LocalShards
from shoal.engine._state.shard_optimizer import ShardOptimizer

_STATE_BYTES = 12  # for each element: the weight and its two moments
_COPY_BYTES = 16  # those and the gradient
_CPU = torch.device("cpu")


class NoRoom(Exception):
    """A machine is too short of memory for the copies. Every worker raises it."""


class _Parameter(msgspec.Struct, array_like=True):
    """What a keeper must know of the owner's part of one parameter."""

    numel: int
    regions: list[Region]
    is_matrix: bool


class _Copy:
    """One worker's weights and moments. Its gradients arrive in `gradient`."""

    def __init__(
        self, parameters: Sequence[_Parameter], gradient: Tensor, settings: OptimizerConfig, updates: int
    ) -> None:
        sizes = [parameter.numel for parameter in parameters]
        weights, self._gradients = torch.zeros_like(gradient), gradient.split(sizes)
        self._shards = [
            Shard(master, parameter.regions, trained=True, duplicate=False, is_matrix=parameter.is_matrix)
            for master, parameter in zip(weights.split(sizes), parameters, strict=True)
        ]
        self._optimizer = ShardOptimizer(self._shards, settings, _CPU)
        self._optimizer.counts.fill_(updates)
        self.blocks = [block for shard in self._shards for block in shard.blocks(WEIGHTS, shard.master)]
        self.blocks += [block for _, blocks in self._optimizer.blocks for block in blocks]
        self.unused: set[int] = set()
        """The parameters that have no gradient in this step, and that AdamW therefore leaves alone."""

    def update(self, lr: float) -> None:
        for index, (shard, gradient) in enumerate(zip(self._shards, self._gradients, strict=True)):
            shard.master.grad = None if index in self.unused else gradient
        self._optimizer.at_rate(lr).step()


class ShardCopies:
    """The copies that this worker keeps, for one group of workers. Every worker makes it, and sends its gradients.

    Args:
        updates: AdamW's count, which must be that of all the parameters: none has been updated on this group yet.
        node: The same for the workers that may be lost together.

    Raises:
        NoRoom: Nothing has been allocated.
    """

    def __init__(self, local: LocalShards, settings: OptimizerConfig, updates: int, node: int) -> None:
        self._local, self._link, self._max_grad_norm = local, local.mesh.link, settings.max_grad_norm
        self._own = [shard for shard in local.backend.shards if shard.trained and not shard.duplicate]
        link, shard = self._link, local.mesh.state_shard
        mine = [_Parameter(one.master.numel(), one.regions, one.is_matrix) for one in self._own]
        gathered = gather(link, (shard, node, mine, _memory()), tuple[int, int, list[_Parameter], Memory])
        shards, nodes, parameters, memories = zip(*gathered, strict=True)
        self._routes = routes = choose_routes(shards, nodes)
        sizes = [sum(parameter.numel for parameter in theirs) for theirs in parameters]
        # A checkpoint, an offload or a reshard holds a worker's own state a second time, and that must still fit.
        added, self._host = [_STATE_BYTES * size for size in sizes], memories[link.rank].host
        self._least_available = sum(n for n, one in zip(added, memories, strict=True) if one.host == self._host) // 2
        for route in routes:
            added[route.keeper] += _COPY_BYTES * sizes[route.owner]
        if routes and (why := lack_of_room(memories, added)):
            raise NoRoom(why)
        self._transfer = GradientTransfer(link, routes, sizes, nodes)
        self._copies = {
            route: _Copy(parameters[route.owner], gradient, settings, updates)
            for route, gradient in self._transfer.received.items()
        }
        self._thread, self._update = ThreadPoolExecutor(1, "shoal-copies"), Future[None]()
        self._update.set_result(None)
        if routes:
            fault_point("copying")
            wanted = (block for copy in self._copies.values() for block in copy.blocks)
            exchange(link, {shard: local.blocks(trained=True)}, wanted)

    def blocks(self) -> dict[int, list[Block]]:
        """The copies as of the last committed step, by the numbers of their shards."""
        if self._update.exception() is not None:  # They may be half updated. The next step raises the error.
            return {}
        return {route.shard: copy.blocks for route, copy in self._copies.items()}

    def send_gradients(self) -> None:
        """Call this before the step is committed. It changes no copy.

        Raises:
            NoRoom: Memory has become so short that the copies should be dropped.
        """
        link, pending = self._link, self._local.pending
        if not self._routes or pending is None or not pending.usable:
            return
        self._update.result()  # After the gather below, no keeper is still reading the last step's gradients.
        unused = [index for index, shard in enumerate(self._own) if shard.master.grad is None]
        left = available_memory()
        why = f"{self._host} has only {left / 1e9:.2f} GB of memory left" if left < self._least_available else ""
        gathered = gather(link, (unused, why), tuple[list[int], str])
        if reasons := [why for _, why in gathered if why]:
            raise NoRoom(reasons[0])
        for route, copy in self._copies.items():
            copy.unused = set(gathered[route.owner][0])
        # A parameter with no gradient sends its weights to fill the place, and the keeper ignores them.
        tensors = (shard.master if shard.master.grad is None else shard.master.grad for shard in self._own)
        self._transfer.send([tensor.reshape(-1) for tensor in tensors], _factor(pending, self._max_grad_norm))

    def update(self, lr: float) -> None:
        """Apply the gradients that were sent last. A thread does that while the next step is computed."""

        def update() -> None:
            for copy in self._copies.values():
                copy.update(lr)

        self._update = self._thread.submit(update)


def _factor(gradients: Gradients, max_norm: float | None) -> float:
    """What averaging and clipping multiply the gradients by."""
    one = torch.ones(1, device=_CPU)
    gradients.average_and_clip([one], max_norm)
    return float(one)


def _memory() -> Memory:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return Memory(socket.gethostname(), available_memory(), current_platform.device_memory_used(_CPU), peak)
