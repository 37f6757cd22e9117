"""How peers that finish together come to hold the same weights: all copy those of the one that got furthest.

One more average would do only if every peer were in the same group, and nothing were compressed.
"""

import functools
import logging
import time
from typing import Any

import torch
from hivemind.compression import deserialize_torch_tensor
from hivemind.optim.state_averager import TrainingStateAverager
from hivemind.p2p import P2PDaemonError, P2PHandlerError, PeerID
from hivemind.proto import averaging_pb2, runtime_pb2
from hivemind.utils.asyncio import aiter_with_timeout
from hivemind.utils.streaming import combine_from_streaming

from shoal.swarm._lightning.optimizer import SwarmOptimizer
from shoal.swarm._lightning.peer_registry import PeerRegistry

_POLL_S, _ATTEMPTS = 0.1, 3
_GRACE_S = 3.0  # for peers that stop early, as this one may have, and so cannot say when

_log = logging.getLogger("shoal")


def finish_together(optimizer: SwarmOptimizer, registry: PeerRegistry) -> None:
    registry.own.state, registry.own.left_s = "settling", 0
    optimizer.finish_rounds()
    registry.own.epoch, registry.own.state = optimizer.local_epoch, "finished"
    _await_nearly_finished_peers(registry, optimizer.averaging_timeout)
    finished = registry.in_state("finished") | {registry.name: registry.own}
    leader = max(finished, key=lambda name: (finished[name].epoch, name))
    averager = optimizer.state_averager
    parameters = [parameter for group in optimizer.opt.param_groups for parameter in group["params"]]
    if leader != registry.name:
        if (tensors := _fetch(optimizer, leader, len(parameters))) is None:
            return
        averager.local_epoch = finished[leader].epoch
    elif len(finished) > 1:
        _await_followers(registry, optimizer.load_state_timeout)
        # As the others got them, which is not as they are if `load_state_compression` is lossy.
        _, values, infos = averager.get_current_state()
        tensors = list(map(averager.state_compression.compress, values[: len(parameters)], infos))
    else:
        return
    with torch.no_grad():
        for own, main, tensor in zip(parameters, averager.main_parameters, tensors, strict=True):
            main.copy_(own.copy_(deserialize_torch_tensor(tensor)))


def _await_nearly_finished_peers(registry: PeerRegistry, timeout_s: float) -> None:
    """Those with less than a round's timeout of computing left, unless they stand still for two such rounds."""
    started = moved = time.monotonic()
    before = None
    while True:
        registry.refresh()
        now, left = time.monotonic(), [entry.left_s for entry in registry.in_state("training", "settling").values()]
        if (near := sorted(one for one in left if one < timeout_s)) != before:
            moved, before = now, near
        if not (left and now - started < _GRACE_S) and not (near and now - moved < 2 * timeout_s):
            return
        time.sleep(_POLL_S)


def _await_followers(registry: PeerRegistry, patience_s: float) -> None:
    started, told = time.monotonic(), False
    while (followers := registry.in_state("finished")) and (waited := time.monotonic() - started) < patience_s:
        if waited > 10 and not told:
            told = True
            _log.warning("Waiting for %s to fetch the final weights.", ", ".join(followers))
        time.sleep(_POLL_S)
        registry.refresh()


def _fetch(optimizer: SwarmOptimizer, leader: str, count: int) -> list[runtime_pb2.Tensor] | None:
    prefix, problem = optimizer.state_averager.prefix, ""
    download = functools.partial(_download, leader, prefix, count, optimizer.averaging_timeout)
    for _ in range(_ATTEMPTS):
        try:
            found = optimizer.dht.run_coroutine(download, return_future=True).result(optimizer.load_state_timeout)
            return list(map(runtime_pb2.Tensor.FromString, found))
        except (P2PDaemonError, P2PHandlerError, OSError, EOFError) as error:
            problem = repr(error)
    _log.warning("This peer keeps its own weights, since it cannot fetch those of %s: %s", leader, problem)
    return None


async def _download(peer: str, prefix: str, count: int, timeout: float, dht: Any, node: Any) -> list[bytes]:
    """The first tensors of a peer's state, which are its parameters. This runs in the DHT's process."""
    stub = TrainingStateAverager.get_stub(node.p2p, PeerID.from_base58(peer), namespace=prefix)
    parts: list[list[runtime_pb2.Tensor]] = []
    async for message in aiter_with_timeout(await stub.rpc_download_state(averaging_pb2.DownloadRequest()), timeout):
        if message.tensor_part.dtype:  # the first part of a tensor
            if len(parts) == count:
                break
            parts.append([])
        parts[-1].append(message.tensor_part)
    if len(parts) < count:
        raise EOFError("its state was cut short")
    return [combine_from_streaming(one).SerializeToString() for one in parts]
