"""What makes an `ElasticLoop` part of a swarm. Between steps, its workers do what their driver's `Peer` says.

The peer holds all that a round needs, and its orders follow from what the workers say they have. So workers may be lost
at any point of a round, and their replacements simply ask again.
"""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import msgspec
import numpy as np
import torch
from torch import Tensor

from shoal.errors import ClusterError
from shoal.swarm._diloco import worker_messages as m
from shoal.swarm._diloco.rounds import Version
from shoal.train import LoopHook, StepBoundary
from shoal.wire import Address, Connection

_CHECK_S = 0.2


class Learner(Protocol):
    """The weights that are trained. Every worker makes the same calls."""

    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """In an order that is the same on every peer."""

    def weights(self, *, everywhere: bool) -> Iterable[Mapping[str, Tensor]]:
        """Whole, in that order, and some at a time."""

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None: ...

    def reschedule(self, index: int) -> None:
        """Take the learning rate of this step."""


class _Outdated(Exception):
    """The swarm has moved on in the middle of a transfer."""


class SwarmHook(LoopHook):
    """The loop's steps are numbered as the swarm's, so it leaves out those that this peer was too late or slow for."""

    def __init__(self, peer: Address, learner: Learner) -> None:
        self._connection: Connection[m.Reply] = Connection(peer, m.Reply)
        self._learner, self._progress, self._numbers = learner, m.Progress(), itertools.count()
        self._figures: dict[str, Any] = {}
        self._seconds = 0.0

    def take_figures(self) -> dict[str, Any]:
        """The swarm's entries for a line of metrics."""
        seconds, self._seconds = self._seconds, 0.0
        return {**self._figures, "swarm_seconds": round(seconds, 6)}

    def before_step(self, boundary: StepBoundary) -> None:
        boundary.await_state()
        boundary.next_index = self._follow_orders(boundary, to_train=True)
        self._learner.reschedule(boundary.next_index)

    def updated(self, weight: float) -> None:
        self._progress = msgspec.structs.replace(self._progress, tokens=self._progress.tokens + math.ceil(weight))

    def before_evaluation(self, boundary: StepBoundary) -> None:
        """If the step ends a round, it is the swarm's weights that are evaluated."""
        self._follow_orders(boundary, to_train=False)

    def state_dict(self) -> dict[str, Any]:
        return {"swarm": msgspec.to_builtins(self._progress)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._progress = msgspec.convert(state["swarm"], m.Progress)

    def _follow_orders(self, boundary: StepBoundary, *, to_train: bool) -> int:
        """Do what the peer says until it lets the workers go on. Returns the step that they go on from."""
        started = time.perf_counter()
        try:
            while True:
                if len(set(boundary.gather(self._progress, m.Progress))) > 1:  # a load was cut short
                    self._progress = m.Progress(base_tokens=self._progress.base_tokens)
                request = m.AskForOrder(boundary.index, self._progress, self._size, to_train)
                match boundary.gather(self._call(boundary, request) if boundary.rank == 0 else None, m.Order | None)[0]:
                    case m.Train(step, figures):
                        self._figures = figures
                        return int(step)
                    case m.SendWeights():
                        self._send_weights(boundary)
                    case m.LoadWeights(version):
                        self._load_weights(boundary, version)
                    case m.Failed(text):
                        raise ClusterError(text)
        finally:
            self._seconds += time.perf_counter() - started

    @functools.cached_property
    def _size(self) -> int:
        return sum(map(math.prod, self._learner.shapes().values()))

    def _send_weights(self, boundary: StepBoundary) -> None:
        """Every worker goes through all the weights, since gathering sharded ones needs them all. Rank 0 sends."""
        offset, wanted = 0, boundary.rank == 0
        for tensors in self._learner.weights(everywhere=False):
            for tensor in tensors.values() if wanted else ():
                for part in tensor.detach().reshape(-1).split(m.CHUNK):
                    if wanted:
                        data: Any = part.to("cpu", torch.float32).numpy().data
                        wanted = isinstance(self._call(boundary, m.PutChunk(offset, data)), m.Done)
                    offset += len(part)

    def _load_weights(self, boundary: StepBoundary, version: Version) -> None:
        boundary.before_changing_weights()
        self._progress = m.Progress(base_tokens=self._progress.base_tokens)
        with contextlib.suppress(_Outdated):
            self._learner.load(self._fetch_weights(boundary, version.digest))
            boundary.gather(None)  # after this barrier, every worker has loaded them
            self._progress = m.Progress(version.digest, version.tokens)

    def _fetch_weights(self, boundary: StepBoundary, digest: str) -> Iterator[tuple[str, Tensor]]:
        offset = 0
        for name, shape in self._learner.shapes().items():
            tensor, current = torch.empty(math.prod(shape), dtype=torch.float32, device="cpu"), True
            for part in tensor.split(m.CHUNK):
                if boundary.rank == 0 and current:
                    reply = self._call(boundary, m.GetChunk(digest, offset, len(part)))
                    if current := isinstance(reply, m.Done):
                        part.numpy()[:] = np.frombuffer(reply.weights, np.float32)
                offset += len(part)
            if not boundary.gather(current)[0]:
                raise _Outdated
            boundary.group.broadcast(tensor, 0)
            boundary.group.wait()
            yield name, tensor.view(shape)

    def _call(self, boundary: StepBoundary, request: m.Request) -> Any:
        request.number = next(self._numbers)
        self._connection.send(request)
        while True:
            boundary.check()
            for reply in self._connection.receive(_CHECK_S):
                if reply.number == request.number:  # the others are for a group that broke
                    return reply
