"""In a trainer's worker: asks the other stages for groups, and gets them back sampled and scored.

Rank 0 speaks to the queue for all the workers. Whatever it does may be done again, by it or by the next rank 0.
"""

import time
import uuid
from collections.abc import Sequence

from shoal.rollouts._episodes import Group, Request
from shoal.rollouts._sampling import Colocated, Separate
from shoal.rollouts._settings import RolloutSettings
from shoal.rollouts._store import Batch, Lease, RolloutStore, all_of, decode_groups, pause
from shoal.train import SampleOrder, Turn, fetch_input_folder

_WAIT_S = 0.1
_REMINDER_S = 60.0


class Collector:
    def __init__(self, settings: RolloutSettings, store: RolloutStore, layout: Colocated | Separate) -> None:
        self._settings, self._store, self._layout = settings, store, layout
        self._prompts = settings.prompts.at(fetch_input_folder(settings.prompts.folder))
        self._held_out = settings.held_out and settings.held_out.at(fetch_input_folder(settings.held_out.folder))
        self._order = SampleOrder(len(self._prompts), settings.batch_size, settings.seed, shuffle=settings.shuffle)
        self._lease: Lease | None = None
        self._evaluation_task = f"evaluate-{uuid.uuid4().hex}"  # After a failure, each survivor may evaluate alone.

    def collect(self, turn: Turn) -> list[Group]:
        """The groups of this step. One that is staler than the limit is sampled again."""
        self._release()
        iterations, limit = self._settings.iterations, self._settings.max_staleness
        current, last = turn.index // iterations, (self._settings.steps - 1) // iterations
        batches = [self._training_batch(number) for number in range(current, min(current + limit, last) + 1)]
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
        batch = self._batch(f"eval-{turn.index:08d}", range(len(self._held_out)), 0, turn.index, held_out=True)
        lease, groups = self._request_and_wait(turn, [batch], self._evaluation_task)
        if lease is not None:
            lease.release()
        return groups

    def staleness(self, turn: Turn, group: Group) -> int:
        """By how many batches the weights that sampled the group are behind."""
        return turn.index // self._settings.iterations - group.episodes[0].version // self._settings.iterations

    def keep_proximal(self, logprobs: dict[tuple[int, int], list[float]]) -> None:
        """Stores the log-probabilities of a batch's first step with its groups. Later calls change nothing."""
        if self._lease is not None:
            groups: list[dict[int, list[float]]] = [{} for _ in self._lease.tags]
            for (group, episode), values in logprobs.items():
                groups[group][episode] = values
            self._lease.write_all("proximal", groups)

    def acknowledge(self, step: int) -> None:
        """The step has committed. Rows are deleted, not marked as done, so that a replay can ask for them again."""
        if self._lease is not None:
            self._store.drop_until(step)
        self._release()

    def _training_batch(self, number: int) -> Batch:
        step = number * self._settings.iterations
        return self._batch(f"step-{number:08d}", self._order.samples(number), number, step, held_out=False)

    def _batch(self, name: str, indices: Sequence[int], number: int, step: int, *, held_out: bool) -> Batch:
        settings, prompts = self._settings, self._held_out if held_out and self._held_out else self._prompts
        count, temperature = (1, settings.eval_temperature) if held_out else (settings.group_size, settings.temperature)

        def make_request(position: int) -> Request:
            index, seed = indices[position], [*divmod(settings.seed, 1 << 32), int(held_out), number, position]
            row, tokens = prompts.row(index), prompts.tokens(index)
            return Request(index, row, tokens, count, seed, temperature, settings.max_new_tokens, step, held_out)

        return Batch(name, len(indices), count, step if held_out else step + settings.iterations - 1, make_request)

    def _request_and_wait(self, turn: Turn, batches: list[Batch], task: str) -> tuple[Lease | None, list[Group]]:
        """Requests all the batches, and waits for the first. Only rank 0 gets a lease."""
        batch, is_rank_0 = batches[0], turn.rank == 0
        self._layout.send_weights(turn, self._store.begin_step(turn.index) if is_rank_0 else 0)
        for wanted in batches if is_rank_0 else ():
            self._store.request(wanted)
        self._layout.sample(turn, batch)
        lease, started, patience = None, time.monotonic(), _REMINDER_S
        try:
            while True:
                lease = self._store.lease(task, "scores", all_of(batch), _WAIT_S) if is_rank_0 else None
                # The workers meet at every poll, since one collective that lasted the whole wait might time out.
                if columns := turn.gather(lease.encoded_groups() if lease else [], list[list[bytes]])[0]:
                    return lease, decode_groups(columns)
                pause(batch, turn.check)
                if is_rank_0 and time.monotonic() - started >= patience:
                    self._warn_of_wait(turn, batch, patience)
                    patience *= 2
        except BaseException:
            if lease is not None:
                lease.release()
            raise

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
