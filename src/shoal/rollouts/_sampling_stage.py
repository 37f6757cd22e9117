"""The sampling stage: takes requests from the store to a sampler. It runs in its own process, or in a worker."""

import contextlib
import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from shoal._base import this_process
from shoal._lm import Precision, TargetLoss, pack
from shoal._step import make_offload_buffer
from shoal.queue import connect
from shoal.rollouts._episodes import Episode, Request, Sampler, Weights
from shoal.rollouts._model_sampler import ModelSampler
from shoal.rollouts._rows import split_group, with_prompt
from shoal.rollouts._settings import RolloutSettings
from shoal.rollouts._store import Batch, Lease, RolloutStore, Tags, most_urgent
from shoal.rollouts._weight_store import WeightStore
from shoal.train import Turn, deterministic_kernels, fixed_threads, get_device, report, stage_size

_WAIT_S, _WORKER_WAIT_S = 10.0, 0.02


def serve(settings: RolloutSettings) -> None:
    """A sampler's process. The trainer publishes weights before it asks for anything that needs them."""
    with connect(settings.queue) as client, contextlib.ExitStack() as stack:
        if settings.config.deterministic:
            stack.enter_context(fixed_threads(1))
            stack.enter_context(deterministic_kernels(get_device()))
        stage, weights = _SamplingStage(settings, RolloutStore(client), settings.load_model), WeightStore(client)
        while True:
            if lease := stage.take(stage_size, _WAIT_S):
                with this_process.known_work():
                    stage.work(lease, weights.update(stage.sampler), this_process.mark_progress)
                report({})


class ColocatedSampler:
    """Workers take turns at sampling and training. One that holds the `whole` model samples with that very model."""

    def __init__(self, settings: RolloutSettings, store: RolloutStore, whole: nn.Module | None) -> None:
        self._store, self._offloads = store, settings.config.offload
        self._copies: list[Tensor] = []  # the parameters that only sampling needs

        def load(adapted: bool) -> nn.Module:
            if adapted and whole is not None:
                return whole
            copy = settings.load_model(adapted)
            self._copies += copy.parameters()
            return copy

        self._stage = _SamplingStage(settings, store, load)
        self._offload_buffer = make_offload_buffer(get_device())
        self._offload_copies()

    def sample(self, turn: Turn, batch: Batch, get_weights: Callable[[], Weights]) -> None:
        # Only rank 0 knows what is missing, and all must agree on whether to gather the weights.
        if not turn.gather(turn.rank == 0 and self._store.count_missing(batch, "episodes") > 0)[0]:
            return
        with turn.offloaded() if self._offloads else contextlib.nullcontext():
            if self._offload_buffer.offloaded:
                self._offload_buffer.onload()
            try:
                self._stage.sampler.load(get_weights())
                while self._store.count_missing(batch, "episodes"):
                    turn.check()
                    if lease := self._stage.take(lambda: turn.world_size, _WORKER_WAIT_S, batch):
                        self._stage.work(lease, turn.index, turn.check)
                    else:
                        batch.pause(turn.check)
            finally:
                self._offload_copies()

    def _offload_copies(self) -> None:
        if self._offloads and self._copies:
            self._offload_buffer.offload(self._copies, ())


class _SamplingStage:
    def __init__(self, settings: RolloutSettings, store: RolloutStore, load: Callable[[bool], nn.Module]) -> None:
        """`load` is like `RolloutSettings.load_model`."""
        self._config, self._store = settings.config, store
        policy, dtype, budget = functools.cache(lambda: load(True)), settings.dtype, self._config.micro_batch_tokens
        if settings.make_sampler is None:
            self.sampler: Sampler = ModelSampler(policy(), dtype, settings.stop_ids, self._config.sampler_rows, budget)
        else:
            self.sampler = settings.make_sampler(settings, policy)
        self._reference = None
        if settings.reference:
            model = policy() if self._config.lora else load(False)
            self._reference = FrozenModel(model, dtype, self._config.temperature, budget)

    def take(self, processes: Callable[[], int], timeout: float, within: Batch | None = None) -> Lease | None:
        """Leases an even share of a batch. A deterministic run takes fixed parts, whatever the number of processes."""

        def count(tags: Tags) -> int:
            if self._config.deterministic:
                return max(int(self._config.sampler_rows) // int(tags["group"]), 1)
            return math.ceil(int(tags["size"]) / processes())

        choose = most_urgent(count, aligned=self._config.deterministic, within=within)
        return self._store.lease("sample", "request", choose, timeout)

    def work(self, lease: Lease, version: int, check: Callable[[], None]) -> None:
        """Samples the leased requests, with weights that have had `version` steps."""
        with lease.working():
            requests: list[Request] = lease.read("request")
            rows = [n for n in range(len(requests)) if self._config.deterministic or not lease.has(n, "episodes")]

            def deliver(index: int, episodes: list[Episode]) -> None:
                request = requests[rows[index]]
                scorer = None if request.held_out else self._reference
                references = scorer.logprobs(request.prompt, episodes) if scorer else [[] for _ in episodes]
                for episode, reference in zip(episodes, references, strict=True):
                    episode.version, episode.reference = version, reference
                lease.write("episodes", [episodes], rows[index])
                this_process.mark_progress()

            if rows:
                self.sampler.sample([requests[row] for row in rows], deliver, check)


class FrozenModel:
    """Scores episodes under a model that is not trained. Any LoRA adapters are off meanwhile, so it can be shared."""

    def __init__(self, model: nn.Module, dtype: Precision, temperature: float, micro_batch_tokens: int) -> None:
        self._model, self._budget = model, micro_batch_tokens
        self._loss = TargetLoss(model, dtype, temperature=temperature)

    @torch.no_grad()
    def logprobs(self, prompt: list[int], episodes: list[Episode]) -> list[list[float]]:
        """For each episode, the log-probabilities of the tokens in its loss mask."""
        found: dict[int, list[float]] = {}
        with getattr(self._model, "disable_adapter", contextlib.nullcontext)():
            for indices in split_group(prompt, episodes, self._budget):
                batch = pack([with_prompt(prompt, episodes[index]) for index in indices]).to(get_device())
                rows = self._loss.score(self._model, batch, summed=False).split(batch.counts)
                found |= {index: row.tolist() for index, row in zip(indices, rows, strict=True)}
        return [found[index] for index in range(len(episodes))]
