"""The sampling stage: takes requests from the store to a sampler. It runs in its own process, or in a worker."""

import contextlib
import functools
import math
import time
from collections.abc import Callable

from torch import Tensor, nn

from shoal._base import this_process
from shoal._lm import speed_up_matmul
from shoal._step import make_offload_buffer
from shoal.errors import UsageError
from shoal.queue import connect
from shoal.rollouts import _vllm
from shoal.rollouts._episodes import Episode, GroupRequest
from shoal.rollouts._frozen_model import FrozenModel
from shoal.rollouts._model_sampler import ModelSampler
from shoal.rollouts._player import EpisodePlayer
from shoal.rollouts._running_episodes import RunningEpisodes
from shoal.rollouts._sampler import Sampler, SamplerLost, Weights
from shoal.rollouts._settings import RolloutSettings
from shoal.rollouts._store import Batch, Lease, RolloutStore, Tags, most_urgent
from shoal.rollouts._weight_store import WeightStore
from shoal.train import (
    Turn,
    Warn,
    deterministic_kernels,
    fixed_threads,
    get_device,
    report,
    send_to_controller,
    stage_size,
)

_WAIT_S, _WORKER_WAIT_S = 10.0, 0.02


def serve(settings: RolloutSettings) -> None:
    """A sampler's process. The trainer publishes weights before it asks for anything that needs them."""
    with connect(settings.queue) as client, contextlib.ExitStack() as stack:
        if settings.config.deterministic:
            stack.enter_context(fixed_threads(1))
            stack.enter_context(deterministic_kernels(get_device()))
        stage, weights = _SamplingStage(settings, RolloutStore(client)), WeightStore(client)
        stack.callback(stage.close)
        while True:
            stage.sampler.prepare(this_process.mark_progress)
            if lease := stage.take(stage_size, _WAIT_S):
                with this_process.known_work():
                    stage.work(lease, weights.update(stage.load), this_process.mark_progress)
                report({})


class ColocatedSampler:
    """Workers take turns at sampling and training. One that holds the `whole` model samples with that very model."""

    def __init__(self, settings: RolloutSettings, store: RolloutStore, whole: nn.Module | None) -> None:
        self._store, self._offloads = store, settings.config.offload
        self._copies: list[Tensor] = []  # the parameters that only sampling needs

        def own_copy(model: nn.Module) -> nn.Module:
            self._copies += model.parameters()
            return model

        self._stage = _SamplingStage(settings, store, whole, own_copy)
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
                self._stage.load(get_weights())
                while self._store.count_missing(batch, "episodes"):
                    turn.check()
                    self._stage.sampler.prepare(turn.check)
                    if lease := self._stage.take(lambda: turn.world_size, _WORKER_WAIT_S, batch):
                        self._stage.work(lease, turn.index, turn.check)
                    else:
                        batch.pause(turn.check)
            finally:
                self._stage.sampler.sleep()
                self._offload_copies()

    def close(self) -> None:
        self._stage.close()

    def _offload_copies(self) -> None:
        if self._offloads and self._copies:
            self._offload_buffer.offload(self._copies, ())


class _SamplingStage:
    def __init__(
        self,
        settings: RolloutSettings,
        store: RolloutStore,
        in_training: nn.Module | None = None,
        on_load: Callable[[nn.Module], nn.Module] = lambda model: model,
    ) -> None:
        """Any model but the one `in_training` is loaded when it is first needed, and passed through `on_load`."""
        self._config, self._store, self._has_teacher = settings.config, store, settings.load_teacher is not None
        speed_up_matmul()
        self._player = EpisodePlayer(settings)
        self._load_seconds = 0.0

        @functools.cache
        def policy() -> nn.Module:
            return on_load(settings.load_model(True)) if in_training is None else in_training

        self._reference = None
        if settings.reference:
            load = settings.load_teacher or functools.partial(settings.load_model, False)
            has_only_adapters = self._config.lora and not settings.scope.modules
            model = policy() if has_only_adapters and not self._has_teacher else on_load(load())
            budget = self._config.micro_batch_tokens
            self._reference = FrozenModel(model, settings.dtype, self._config.temperature, budget)
        self.sampler = (settings.make_sampler or _named_sampler)(settings, policy)

    def close(self) -> None:
        with contextlib.closing(self._player):
            self.sampler.close()

    def load(self, weights: Weights) -> None:
        started = time.perf_counter()
        self.sampler.load(weights)
        self._load_seconds = time.perf_counter() - started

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
        try:
            with lease.working():
                self._sample(lease, version, check)
        except SamplerLost as error:
            send_to_controller(Warn("sampler_lost", f"{error} The prompts that it had not finished are sampled again."))

    def _sample(self, lease: Lease, version: int, check: Callable[[], None]) -> None:
        groups: list[GroupRequest] = lease.read("request")
        rows = [n for n in range(len(groups)) if self._config.deterministic or not lease.has(n, "episodes")]

        def deliver(index: int, episodes: list[Episode]) -> None:
            if self._reference is not None and (self._has_teacher or not groups[rows[index]].held_out):
                for episode, reference in zip(episodes, self._reference.logprobs(episodes), strict=True):
                    episode.reference = reference
            for episode in episodes:
                episode.versions, episode.weights_seconds = [version] * len(episode.logprobs), self._load_seconds
            lease.write("episodes", [episodes], rows[index])
            this_process.mark_progress()

        with contextlib.closing(
            RunningEpisodes(self._player, [groups[row] for row in rows], deliver, check)
        ) as running:
            self.sampler.sample(running)
            if running.unfinished:
                raise UsageError("A sampler's `sample` must go on until `requests.unfinished` is 0.")


def _named_sampler(settings: RolloutSettings, get_model: Callable[[], nn.Module]) -> Sampler:
    config = settings.config
    if config.sampler == "vllm":
        return _vllm.VllmSampler(settings)
    return ModelSampler(get_model(), settings.dtype, config.sampler_rows, config.micro_batch_tokens)
