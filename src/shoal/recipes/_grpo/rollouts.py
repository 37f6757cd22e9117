"""A worker's dealings with the other stages: it asks for groups, and gets them back sampled and scored.

Rank 0 speaks to the queue for all. Whatever it does may be done again, by it or by the next rank 0.
"""

import time
import uuid
from collections.abc import Callable, Iterator

from shoal._data import Prompts
from shoal.queue import QueueClient
from shoal.recipes._grpo.board import Batch, Board, Lease, all_of, held_out_name, pack_groups, pause, unpack_groups
from shoal.recipes._grpo.groups import Group, Proximal, Request
from shoal.recipes._grpo.job import GRPOJob, Shared
from shoal.recipes._grpo.layouts import Colocated, Separate
from shoal.recipes._grpo.policy import Policy
from shoal.train import Order, Turn, fetched

_WAIT_S = 0.1
_REMINDER_S = 60.0

_Order = tuple[Batch, Callable[[int], Request]]


class Rollouts:
    def __init__(self, job: GRPOJob, shared: Shared, client: QueueClient, policy: Policy) -> None:
        self._config = config = job.config
        self._prompts = job.rows.at(fetched(job.rows.folder))
        self._held_out = job.held_out and job.held_out.at(fetched(job.held_out.folder))
        self.order = Order(len(job.rows), config.batch_size, job.seed, shuffle=config.shuffle)
        self._batches = -(-job.steps // config.iterations)
        self._board = Board(client)
        self._layout = Separate(job, client, policy) if config.samplers else Colocated(job, shared, self._board, policy)
        self._lease: Lease | None = None
        self._own_task = f"evaluate-{uuid.uuid4().hex}"  # since each survivor of a group may evaluate alone

    def collect(self, turn: Turn) -> list[Group]:
        """The groups of this step, none of them staler than the limit."""
        self._let_go()
        number, ahead = turn.index // self._config.iterations, self._config.max_staleness or 0
        orders = [self._training(later) for later in range(number, min(number + ahead + 1, self._batches))]
        while True:
            self._lease, groups = self._fulfil(turn, orders, "train")
            stale = [place for place, group in enumerate(groups) if not 0 <= self.staleness(turn, group) <= ahead]
            if not stale:
                return groups
            self._let_go()
            if turn.rank == 0:
                self._board.drop(orders[0][0], stale)

    def collect_held_out(self, turn: Turn) -> list[Group] | None:
        if (prompts := self._held_out) is None:
            return None

        def request(place: int) -> Request:
            return self._request(prompts, place, 1, [1, 0, place], self._config.eval_temperature, turn.index)

        batch = Batch(held_out_name(turn.index), len(prompts), turn.index)
        lease, groups = self._fulfil(turn, [(batch, request)], self._own_task)
        if lease is not None:
            lease.release()
        return groups

    def staleness(self, turn: Turn, group: Group) -> int:
        """In batches."""
        return turn.index // self._config.iterations - group.samples.version // self._config.iterations

    def keep_proximal(self, logprobs: dict[tuple[int, int], list[float]]) -> None:
        if self._lease is not None:
            groups: list[Proximal] = [{} for _ in self._lease.tags]
            for (place, number), values in logprobs.items():
                groups[place][number] = values
            self._lease.write_all("proximal", groups)

    def acknowledge(self, step: int) -> None:
        """The step has committed. Rows are deleted and never marked, so that a replay can ask for them again."""
        if self._lease is not None:
            self._board.committed(step)
        self._let_go()

    def _training(self, number: int) -> _Order:
        config, indices = self._config, self.order.samples(number)

        def request(place: int) -> Request:
            seed, step = [0, number, place], number * config.iterations
            return self._request(self._prompts, indices[place], config.group_size, seed, config.temperature, step)

        return Batch(f"step-{number:08d}", len(indices), (number + 1) * config.iterations - 1), request

    def _request(
        self, prompts: Prompts, index: int, count: int, seed: list[int], temperature: float, step: int
    ) -> Request:
        seed, new_tokens = [*divmod(self.order.seed, 1 << 32), *seed], self._config.max_new_tokens or 0
        return Request(index, prompts.row(index), prompts.tokens(index), count, seed, temperature, new_tokens, step)

    def _fulfil(self, turn: Turn, orders: list[_Order], task: str) -> tuple[Lease | None, list[Group]]:
        """Make all the requests, and wait for the first. Only rank 0 has a lease."""
        batch, leads = orders[0][0], turn.rank == 0
        self._layout.share_weights(turn, self._board.begin(turn.index) if leads else 0)
        for order in orders if leads else ():
            self._board.request(*order)
        self._layout.sample(turn, batch)
        lease = None
        try:
            for _ in self._looks(turn, batch):
                lease = self._board.lease(task, "scores", all_of(batch), _WAIT_S) if leads else None
                # At every look, since a collective that waited for the whole of it might time out.
                if columns := turn.gather(pack_groups(lease) if lease else [], list[list[bytes]])[0]:
                    break
            return lease, unpack_groups(columns)
        except BaseException:
            if lease is not None:
                lease.release()
            raise

    def _looks(self, turn: Turn, batch: Batch) -> Iterator[None]:
        since, patience = time.monotonic(), _REMINDER_S
        while True:
            yield
            pause(batch, turn.check)
            if turn.rank == 0 and time.monotonic() - since >= patience:
                unsampled, unscored = (self._board.lacking(batch, column) for column in ("samples", "scores"))
                turn.warn(
                    "waiting",
                    f"After {patience:g} s, {unsampled} of {batch.size} prompts are still with the samplers, and "
                    f"{unscored - unsampled} with the reward workers.",
                )
                patience *= 2

    def _let_go(self) -> None:
        lease, self._lease = self._lease, None
        if lease is not None:
            lease.release()
