"""In a trainer's worker: asks the other stages for groups, and gets them back sampled and scored.

Rank 0 speaks to the queue for all the workers. Whatever it does may be done again, by it or by the next rank 0.
"""

import time
import uuid
from typing import Any

from shoal._data import Prompts
from shoal.queue import QueueClient
from shoal.rollouts._episodes import Group, GroupRequest
from shoal.rollouts._sampling_stage import ColocatedSampler
from shoal.rollouts._settings import RolloutSettings
from shoal.rollouts._store import Batch, Lease, RolloutStore, decode_groups
from shoal.rollouts._weight_store import WeightStore
from shoal.train import SampleOrder, Turn, fetch_input_folder

_WAIT_S = 0.1
_REMINDER_S = 60.0


class Collector:
    def __init__(self, settings: RolloutSettings, client: QueueClient, learner: Any) -> None:
        self._settings, self._learner = settings, learner
        self._config = config = settings.config
        self._store, self._weights = RolloutStore(client), WeightStore(client)
        self._own_sampler = None if config.samplers else ColocatedSampler(settings, self._store, learner.model)
        self._prompts = settings.prompts.at(fetch_input_folder(settings.prompts.folder))
        self._held_out = settings.held_out and settings.held_out.at(fetch_input_folder(settings.held_out.folder))
        self._order = SampleOrder(len(self._prompts), config.batch_size, settings.seed, shuffle=config.shuffle)
        self._lease: Lease | None = None
        self.publish_seconds = 0.0  # how long it took to hand this step's weights to separate samplers
        self._evaluation_task = f"evaluate-{uuid.uuid4().hex}"  # After a failure, each survivor may evaluate alone.

    def close(self) -> None:
        if self._own_sampler is not None:
            self._own_sampler.close()

    def collect(self, turn: Turn) -> list[Group]:
        """The groups of this step. One that is staler than the limit is sampled again."""
        self._release()
        iterations, limit = self._config.iterations, self._config.max_staleness
        current, last = turn.index // iterations, (self._settings.steps - 1) // iterations
        batches = [self._batch(number * iterations) for number in range(current, min(current + limit, last) + 1)]
        while True:
            self._lease, groups = self._request_and_wait(turn, batches, "train")
            stale = [n for n, group in enumerate(groups) if not 0 <= self.staleness(turn, group) <= limit]
            if not stale:
                return groups
            self._release()
            if turn.rank == 0:
                self._store.drop(batches[0], stale)

    def collect_held_out(self, turn: Turn) -> list[Group]:
        if not self._held_out:
            return []
        lease, groups = self._request_and_wait(turn, [self._batch(turn.index, self._held_out)], self._evaluation_task)
        if lease is not None:
            lease.release()
        return groups

    def staleness(self, turn: Turn, group: Group) -> int:
        """By how many batches the oldest weights that drew a token of the group are behind."""
        iterations: int = self._config.iterations
        oldest = min((min(one.versions) for one in group.episodes if one.versions), default=turn.index)
        return turn.index // iterations - oldest // iterations

    def keep_proximal(self, logprobs: dict[tuple[int, int], list[float]]) -> None:
        """Stores the log-probabilities of a batch's first step with its groups. Later calls change nothing."""
        if self._lease is not None:
            groups: list[dict[int, list[float]]] = [{} for _ in self._lease.tags]
            for (group, episode), values in logprobs.items():
                groups[group][episode] = values
            self._lease.write("proximal", groups)

    def acknowledge(self, step: int) -> None:
        """The step has committed. Rows are deleted, not marked as done, so that a replay can ask for them again."""
        if self._lease is not None:
            self._store.drop_until(step)
        self._release()

    def _batch(self, step: int, held_out: Prompts | None = None) -> Batch:
        """The batch whose training begins after this many steps, or else the `held_out` prompts at that point."""
        config, prompts, is_held_out = self._config, held_out or self._prompts, held_out is not None
        count, number = (1, 0) if held_out else (config.group_size, step // config.iterations)
        indices = range(len(held_out)) if held_out else self._order.samples(number)

        def make_request(position: int) -> GroupRequest:
            index, seed = indices[position], [*divmod(self._settings.seed, 1 << 32), int(is_held_out), number, position]
            return GroupRequest(index, prompts.row(index), prompts.tokens(index), count, seed, step, is_held_out)

        name = f"eval-{step:08d}" if held_out else f"step-{number:08d}"
        return Batch(name, len(indices), count, step if held_out else step + config.iterations - 1, make_request)

    def _request_and_wait(self, turn: Turn, batches: list[Batch], task: str) -> tuple[Lease | None, list[Group]]:
        """Requests all the batches, and waits for the first. Only rank 0 gets a lease."""
        batch, is_rank_0 = batches[0], turn.rank == 0
        restart_count = self._store.begin_step(turn.index) if is_rank_0 else 0
        if self._own_sampler is None:
            self._publish_weights(turn, restart_count)
        for wanted in batches if is_rank_0 else ():
            self._store.request(wanted)
        if self._own_sampler is not None:
            self._own_sampler.sample(turn, batch, lambda: self._learner.weights(everywhere=True))
        lease, started, patience = None, time.monotonic(), _REMINDER_S
        try:
            while True:
                lease = self._store.lease(task, "scores", batch.choose_all, _WAIT_S) if is_rank_0 else None
                # The workers meet at every poll, since one collective that lasted the whole wait might time out.
                if columns := turn.gather(lease.encoded_groups() if lease else [], list[list[bytes]])[0]:
                    return lease, decode_groups(columns)
                batch.pause(turn.check)
                if is_rank_0 and time.monotonic() - started >= patience:
                    self._warn_of_wait(turn, batch, patience)
                    patience *= 2
        except BaseException:
            if lease is not None:
                lease.release()
            raise

    def _publish_weights(self, turn: Turn, restart_count: int) -> None:
        if turn.gather(turn.rank == 0 and self._weights.has(restart_count, turn.index))[0]:
            return
        started, weights = time.perf_counter(), self._learner.weights(everywhere=False)
        if turn.rank == 0:
            dtype = "float32" if self._config.lora else self._settings.dtype
            self._weights.publish(restart_count, turn.index, weights, dtype)
        for _ in weights:  # The other ranks take part in gathering them.
            pass
        self.publish_seconds = time.perf_counter() - started

    def _warn_of_wait(self, turn: Turn, batch: Batch, seconds: float) -> None:
        unsampled, unscored = (self._store.count_missing(batch, column) for column in ("episodes", "scores"))
        turn.warn(
            "waiting",
            f"After {seconds:g} s, {unsampled} of {batch.size} prompts are still with the samplers, and "
            f"{unscored - unsampled} with the reward workers.",
        )

    def _release(self) -> None:
        lease, self._lease = self._lease, None
        if lease is not None:
            lease.release()
