"""`ElasticLoop` as part of a swarm. Between steps, its workers do as their driver's `Peer` says.

The peer holds all that a round needs, and its orders follow from what the workers say they have. So workers may be lost
at any point of a round, and those that come after them just ask again.
"""

import itertools
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import msgspec
import numpy as np
import torch
from torch import Tensor

from shoal._step import Gradients, Group, GroupBroken
from shoal.errors import ClusterError
from shoal.swarm._diloco import messages as m
from shoal.swarm._diloco.rounds import Version
from shoal.train import ElasticLoop, State, Turn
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


class SwarmLoop(ElasticLoop):
    """Its steps are the swarm's, so it leaves out those that it was too late or too slow for."""

    def __init__(self, peer: Address, learner: Learner, *arguments: Any, **options: Any) -> None:
        self._link: Connection[m.Reply] = Connection(peer, m.Reply)
        self._learner, self._progress, self._numbers = learner, m.Progress(), itertools.count()
        self._figures: dict[str, Any] = {}
        self._seconds = 0.0
        super().__init__(*arguments, **options)
        self._size = sum(map(math.prod, learner.shapes().values()))

    def take_figures(self) -> dict[str, Any]:
        """For a line of metrics."""
        seconds, self._seconds = self._seconds, 0.0
        return {**self._figures, "swarm_seconds": round(seconds, 6)}

    def _next_index(self, group: Group) -> int:
        index = self._meet(group, to_train=True)
        self._learner.reschedule(index)
        return index

    def _applied(self, gradients: Gradients) -> None:
        tokens = self._progress.tokens + math.ceil(gradients.weight)
        self._progress = msgspec.structs.replace(self._progress, tokens=tokens)

    def _evaluate_committed(self, group: Group) -> float | None:
        """If the step ends a round, it is the swarm's weights that are evaluated."""
        try:
            self._meet(group, to_train=False)
        except GroupBroken:
            return None
        return super()._evaluate_committed(group)

    def _get_position(self) -> State:
        return {**super()._get_position(), "swarm": msgspec.to_builtins(self._progress)}

    def _set_position(self, state: State) -> None:
        super()._set_position(state)
        self._progress = msgspec.convert(state["swarm"], m.Progress)

    def _meet(self, group: Group, *, to_train: bool) -> int:
        started, turn = time.perf_counter(), Turn(self._position, group, self._peers, self._engine)
        try:
            while True:
                if len(set(turn.gather(self._progress, m.Progress))) > 1:  # a load was cut short
                    self._progress = m.Progress(base_tokens=self._progress.base_tokens)
                ask = m.Ask(self._position, self._progress, self._size, to_train)
                match turn.gather(self._call(turn, ask) if turn.rank == 0 else None, m.Order | None)[0]:
                    case m.Go(step, figures):
                        self._figures = figures
                        return int(step)
                    case m.Give():
                        self._give(turn)
                    case m.Take(version):
                        self._take(turn, group, version)
                    case m.Failed(text):
                        self._peers.halt(ClusterError(text))
        finally:
            self._seconds += time.perf_counter() - started

    def _give(self, turn: Turn) -> None:
        offset, wanted = 0, turn.rank == 0
        for tensors in self._learner.weights(everywhere=False):
            for tensor in tensors.values() if wanted else ():
                for part in tensor.detach().reshape(-1).split(m.CHUNK):
                    if wanted:
                        data: Any = part.to("cpu", torch.float32).numpy().data
                        wanted = isinstance(self._call(turn, m.Put(offset, data)), m.Done)
                    offset += len(part)

    def _take(self, turn: Turn, group: Group, version: Version) -> None:
        self._peers.secure_snapshot()
        self._progress = m.Progress(base_tokens=self._progress.base_tokens)
        try:
            self._learner.load(self._fetched(turn, group, version.digest))
        except _Outdated:
            return
        turn.gather(None)  # a worker that has passed this may speak for all
        self._progress = m.Progress(version.digest, version.tokens)

    def _fetched(self, turn: Turn, group: Group, digest: str) -> Iterator[tuple[str, Tensor]]:
        offset = 0
        for name, shape in self._learner.shapes().items():
            tensor, current = torch.empty(math.prod(shape), dtype=torch.float32, device="cpu"), True
            for part in tensor.split(m.CHUNK):
                if turn.rank == 0 and current:
                    reply = self._call(turn, m.Get(digest, offset, len(part)))
                    if current := isinstance(reply, m.Done):
                        part.numpy()[:] = np.frombuffer(reply.weights, np.float32)
                offset += len(part)
            if not turn.gather(current)[0]:
                raise _Outdated
            group.broadcast(tensor, 0)
            group.wait()
            yield name, tensor.view(shape)

    def _call(self, turn: Turn, body: m.Ask | m.Put | m.Get) -> Any:
        self._link.send(m.Request(number := next(self._numbers), body))
        while True:
            turn.check()
            for reply in self._link.receive(_CHECK_S):
                if reply.number == number:  # the others are for a group that broke
                    return reply.body
