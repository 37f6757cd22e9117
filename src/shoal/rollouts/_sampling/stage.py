"""The sampling stage: takes requests from the store to a sampler. It runs in its own process, or in a worker."""

import contextlib
import functools
import math
from collections.abc import Callable

from torch import nn

from shoal.queue import connect
from shoal.rollouts._episodes import Episode, Request, Sampler
from shoal.rollouts._sampling.frozen_model import FrozenModel
from shoal.rollouts._sampling.model_sampler import ModelSampler
from shoal.rollouts._sampling.weight_store import WeightStore
from shoal.rollouts._settings import RolloutSettings
from shoal.rollouts._store import Batch, Lease, RolloutStore, Tags, most_urgent
from shoal.train import deterministic_kernels, fixed_threads, get_device, report, stage_size

_WAIT_S = 10.0


def serve(settings: RolloutSettings) -> None:
    """A sampler's process. The trainer publishes weights before it asks for anything that needs them."""
    with connect(settings.queue) as client, contextlib.ExitStack() as stack:
        if settings.deterministic:
            stack.enter_context(fixed_threads(1))
            stack.enter_context(deterministic_kernels(get_device()))
        sampler, reference = make_models(settings, settings.load_model)
        stage, weights = SamplingStage(settings, RolloutStore(client), sampler, reference), WeightStore(client)
        while True:
            if lease := stage.take(stage_size, _WAIT_S):
                stage.work(lease, weights.update(sampler), lambda: None)
                report({})


def make_models(settings: RolloutSettings, load: Callable[[bool], nn.Module]) -> tuple[Sampler, FrozenModel | None]:
    """The sampler, and the reference model if there is one. `load` is like `RolloutSettings.load_model`."""
    policy, budget = functools.cache(lambda: load(True)), settings.micro_batch_tokens
    if settings.make_sampler is None:
        sampler: Sampler = ModelSampler(policy(), settings.dtype, settings.stop_ids, settings.sampler_rows, budget)
    else:
        sampler = settings.make_sampler(settings, policy)
    if not settings.reference:
        return sampler, None
    return sampler, FrozenModel(
        policy() if settings.lora else load(False), settings.dtype, settings.temperature, budget
    )


class SamplingStage:
    def __init__(
        self, settings: RolloutSettings, store: RolloutStore, sampler: Sampler, reference: FrozenModel | None
    ) -> None:
        self._settings, self._store, self._sampler, self._reference = settings, store, sampler, reference

    def take(self, processes: Callable[[], int], timeout: float, within: Batch | None = None) -> Lease | None:
        """Leases an even share of a batch. A deterministic run takes fixed parts, whatever the number of processes."""
        settings = self._settings

        def count(tags: Tags) -> int:
            if settings.deterministic:
                return max(settings.sampler_rows // int(tags["group"]), 1)
            return math.ceil(int(tags["size"]) / processes())

        choose = most_urgent(count, aligned=settings.deterministic, within=within)
        return self._store.lease("sample", "request", choose, timeout)

    def work(self, lease: Lease, version: int, check: Callable[[], None]) -> None:
        """Samples the leased requests, with weights that have had `version` steps."""
        with lease.working():
            requests: list[Request] = lease.read("request")
            rows = [n for n in range(len(requests)) if self._settings.deterministic or not lease.has(n, "episodes")]

            def deliver(index: int, episodes: list[Episode]) -> None:
                request = requests[rows[index]]
                scorer = None if request.held_out else self._reference
                references = scorer.logprobs(request.prompt, episodes) if scorer else [[] for _ in episodes]
                for episode, reference in zip(episodes, references, strict=True):
                    episode.version, episode.reference = version, reference
                lease.write(rows[index], "episodes", episodes)

            if rows:
                self._sampler.sample([requests[row] for row in rows], deliver, check)
