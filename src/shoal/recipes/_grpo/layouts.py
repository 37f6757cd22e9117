"""The two ways for a request to be sampled: by the workers themselves, or by samplers that get their weights."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from shoal._step import make_offload_buffer
from shoal.queue import QueueClient
from shoal.recipes._grpo.board import Batch, Board, pause
from shoal.recipes._grpo.job import GRPOJob, Shared
from shoal.recipes._grpo.policy import Policy, WholePolicy
from shoal.recipes._grpo.sampling import SamplingStage, load_copy
from shoal.recipes._grpo.weights import WeightStore
from shoal.train import Turn, get_device

_WAIT_S = 0.02


class Colocated:
    """Workers take turns at sampling and training. One that has the whole model samples with that very model."""

    def __init__(self, job: GRPOJob, shared: Shared, board: Board, policy: Policy) -> None:
        self._board, self._policy, self._offloads = board, policy, bool(job.config.offload)
        own = policy.model if isinstance(policy, WholePolicy) else None
        model = own or load_copy(job)
        self._stage = SamplingStage(job, shared, board, model)
        copies = dict.fromkeys(one for one in (model, self._stage.reference) if one is not None and one is not own)
        self._copies: list[Tensor] = [parameter for copy in copies for parameter in copy.parameters()]
        self._offload_buffer = make_offload_buffer(get_device())
        self._rest()

    def share_weights(self, turn: Turn, era: int) -> None:
        pass

    def sample(self, turn: Turn, batch: Batch) -> None:
        # Rank 0 has made the request, and all must agree on whether to gather weights.
        if not turn.gather(turn.rank == 0 and self._board.lacking(batch, "samples") > 0)[0]:
            return
        with turn.offloaded() if self._offloads else contextlib.nullcontext(), self._awake():
            if not isinstance(self._policy, WholePolicy):
                self._stage.sampler.load(self._policy.weights(everywhere=True))
            while self._board.lacking(batch, "samples"):
                turn.check()
                if lease := self._stage.take(lambda: turn.world_size, _WAIT_S, batch):
                    self._stage.work(lease, turn.index, turn.check)
                else:
                    pause(batch, turn.check)

    @contextlib.contextmanager
    def _awake(self) -> Iterator[None]:
        if self._offload_buffer.offloaded:
            self._offload_buffer.onload()
        try:
            yield
        finally:
            self._rest()

    def _rest(self) -> None:
        if self._offloads and self._copies:
            self._offload_buffer.offload(self._copies, ())


class Separate:
    def __init__(self, job: GRPOJob, client: QueueClient, policy: Policy) -> None:
        self._store, self._policy = WeightStore(client), policy
        self._dtype = torch.float32 if job.config.lora else getattr(torch, job.dtype)

    def share_weights(self, turn: Turn, era: int) -> None:
        if turn.gather(turn.rank == 0 and self._store.has(era, turn.index))[0]:
            return
        weights = self._policy.weights(everywhere=False)
        if turn.rank == 0:
            narrow = ({name: one.detach().to(self._dtype) for name, one in chunk.items()} for chunk in weights)
            self._store.publish(era, turn.index, narrow)
        for _ in weights:
            pass

    def sample(self, turn: Turn, batch: Batch) -> None:
        pass
