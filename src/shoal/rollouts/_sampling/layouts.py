"""Who samples: the trainer's workers themselves, or separate processes. In both, weights go to `Sampler.load`."""

import contextlib
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor, nn

from shoal._step import make_offload_buffer
from shoal.queue import QueueClient
from shoal.rollouts._episodes import Weights
from shoal.rollouts._sampling.stage import SamplingStage, make_models
from shoal.rollouts._sampling.weight_store import WeightStore
from shoal.rollouts._settings import RolloutSettings
from shoal.rollouts._store import Batch, RolloutStore, pause
from shoal.train import Turn, get_device

_WAIT_S = 0.02


class Policy(Protocol):
    """The model in training."""

    @property
    def model(self) -> nn.Module | None:
        """None if it is sharded."""

    def weights(self, *, everywhere: bool) -> Weights:
        """Every worker must read to the end, even if only rank 0 gets any tensors."""


class Colocated:
    """Workers take turns at sampling and training. One that holds the whole model samples with that very model."""

    def __init__(self, settings: RolloutSettings, store: RolloutStore, policy: Policy) -> None:
        self._store, self._policy, self._offloads = store, policy, settings.offload
        self._copies: list[Tensor] = []  # the parameters that only sampling needs

        def load(adapted: bool) -> nn.Module:
            if adapted and policy.model is not None:
                return policy.model
            copy = settings.load_model(adapted)
            self._copies += copy.parameters()
            return copy

        self._sampler, reference = make_models(settings, load)
        self._stage = SamplingStage(settings, store, self._sampler, reference)
        self._offload_buffer = make_offload_buffer(get_device())
        self._offload_copies()

    def send_weights(self, turn: Turn, restart_count: int) -> None:
        """They are sent in `sample`, once the sampler's model is back on the device."""

    def sample(self, turn: Turn, batch: Batch) -> None:
        # Only rank 0 knows what is missing, and all must agree on whether to gather the weights.
        if not turn.gather(turn.rank == 0 and self._store.count_missing(batch, "episodes") > 0)[0]:
            return
        with turn.offloaded() if self._offloads else contextlib.nullcontext(), self._copies_on_device():
            self._sampler.load(self._policy.weights(everywhere=True))
            while self._store.count_missing(batch, "episodes"):
                turn.check()
                if lease := self._stage.take(lambda: turn.world_size, _WAIT_S, batch):
                    self._stage.work(lease, turn.index, turn.check)
                else:
                    pause(batch, turn.check)

    @contextlib.contextmanager
    def _copies_on_device(self) -> Iterator[None]:
        if self._offload_buffer.offloaded:
            self._offload_buffer.onload()
        try:
            yield
        finally:
            self._offload_copies()

    def _offload_copies(self) -> None:
        if self._offloads and self._copies:
            self._offload_buffer.offload(self._copies, ())


class Separate:
    """Other processes sample. The workers only publish their weights."""

    def __init__(self, settings: RolloutSettings, client: QueueClient, policy: Policy) -> None:
        self._store, self._policy = WeightStore(client), policy
        self._dtype = torch.float32 if settings.lora else getattr(torch, settings.dtype)

    def send_weights(self, turn: Turn, restart_count: int) -> None:
        if turn.gather(turn.rank == 0 and self._store.has(restart_count, turn.index))[0]:
            return
        weights = self._policy.weights(everywhere=False)
        if turn.rank == 0:
            converted = ({name: one.detach().to(self._dtype) for name, one in chunk.items()} for chunk in weights)
            self._store.publish(restart_count, turn.index, converted)
        for _ in weights:  # The other ranks take part in gathering them.
            pass

    def sample(self, turn: Turn, batch: Batch) -> None:
        """The samplers find the requests in the store."""
