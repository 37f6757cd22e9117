"""TransferQueue's samplers. A queue has one, which is given to `init` and whose state all its clients share."""

import abc
import bisect
from typing import Any

from shoal.errors import ConfigError
from shoal.queue._checks import checked_number
from shoal.queue._protocol import Count

Choice = tuple[list[int], list[int]]
_Part = tuple[int, list[int]]  # a total cost, and the items that make it up


class BaseSampler(abc.ABC):
    """Chooses the rows of each batch for a queue that `init` has started. A subclass implements `sample`.

    It runs in the client that asks for the batch. What it changes in itself is stored in the queue with that batch, so
    all clients see one state. If two clients choose at once, the change of one is undone and it chooses again.
    """

    def __init__(self) -> None:
        self._states: dict[Any, Any] = {}  # by partition, task, data-parallel rank and batch index

    @abc.abstractmethod
    def sample(self, ready_indexes: list[int], batch_size: int, *args: Any, **kwargs: Any) -> Choice:
        """Return the ids of the batch's rows, and the ids of the rows that the task is not to be offered again.

        The keywords are `get_meta`'s `sampling_config`, and `partition`, whose `get_custom_meta(ids)` gives tags.
        """

    def __call__(self, *args: Any, **kwargs: Any) -> Choice:
        return self.sample(*args, **kwargs)

    def has_cached_result(
        self, partition_id: str, task_name: str, sampling_config: dict[str, Any] | None = None
    ) -> bool:
        """Return whether this rank's batch has been chosen already, so that it needs no more ready rows."""
        config = sampling_config or {}
        by_rank = self._states.get(partition_id, {}).get(task_name, {})
        return config.get("batch_index") in by_rank.get(config.get("dp_rank"), ())

    def clear_cache(self, partition_id: str) -> None:
        """Forget the partition's batches. `clear_partition` calls this."""
        self._states.pop(partition_id, None)

    def save_checkpoint(self) -> dict[str, Any]:
        """Return the state that a checkpoint keeps."""
        return {"_states": self._states}

    def load_checkpoint(self, state: dict[str, Any]) -> None:
        """Take over the state that `save_checkpoint` returned."""
        self._states = state["_states"]

    def _batches_of(self, partition_id: str, task_name: str, dp_rank: int) -> dict[Any, list[int]]:
        ranks = self._states.setdefault(partition_id, {}).setdefault(task_name, {})
        batches: dict[Any, list[int]] = ranks.setdefault(dp_rank, {})
        return batches


class SequentialSampler(BaseSampler):
    """Gives the oldest ready rows. It is the default."""

    def sample(self, ready_indexes: list[int], batch_size: int, *args: Any, **kwargs: Any) -> Choice:
        return _taking(ready_indexes[:batch_size])


class RankAwareSampler(BaseSampler):
    """Gives the same rows to all that ask with the same `dp_rank` and `batch_index`, and other rows to other ranks."""

    def sample(
        self,
        ready_indexes: list[int],
        batch_size: int,
        dp_rank: int,
        batch_index: int,
        task_name: str,
        partition_id: str,
        *args: Any,
        **kwargs: Any,
    ) -> Choice:
        _check_rank(dp_rank)
        batches = self._batches_of(partition_id, task_name, dp_rank)
        if len(ready_indexes) >= batch_size:
            batches.setdefault(batch_index, ready_indexes[:batch_size])
        return _taking(batches.get(batch_index, []))


class GRPOGroupNSampler(BaseSampler):
    """Gives only whole groups, where a group is `n_samples_per_prompt` ready rows with consecutive ids.

    Given a `dp_rank` and a `batch_index`, it repeats its choice as `RankAwareSampler` does.
    """

    def __init__(self, n_samples_per_prompt: int = 1) -> None:
        super().__init__()
        self.n_samples_per_prompt: int = checked_number("n_samples_per_prompt", n_samples_per_prompt, Count)

    def sample(
        self,
        ready_indexes: list[int],
        batch_size: int,
        task_name: str = "",
        partition_id: str = "",
        *args: Any,
        **kwargs: Any,
    ) -> Choice:
        rank, index = kwargs.get("dp_rank"), kwargs.get("batch_index")
        batches = {} if rank is None else self._batches_of(partition_id, task_name, rank)
        if index not in batches and (groups := self._groups(ready_indexes, batch_size)):
            batches[index] = [row for group in groups for row in group]
        return _taking(batches.get(index, []))

    def _groups(self, ready: list[int], rows: int) -> list[list[int]]:
        """Return the oldest groups that have that many rows between them, or none if there are too few."""
        size = self.n_samples_per_prompt
        if rows % size:
            raise ConfigError(f"batch_size ({rows}) must be a multiple of n_samples_per_prompt ({size}).")
        groups, group = list[list[int]](), list[int]()
        for row in sorted(ready):
            group = [*group, row] if group and row == group[-1] + 1 else [row]
            if len(group) == size:
                groups.append(group)
                group = []
                if len(groups) * size == rows:
                    return groups
        return []


class SeqlenBalancedSampler(GRPOGroupNSampler):
    """Takes whole groups for all `dp_size` ranks at once, and deals them out evenly by the tag "total_lengths".

    Each rank asks for its own `batch_size`, with its `dp_rank` and the `batch_index`.
    """

    def __init__(self, n_samples_per_prompt: int = 1, dp_size: int = 1) -> None:
        super().__init__(n_samples_per_prompt)
        self.dp_size: int = checked_number("dp_size", dp_size, Count)

    def sample(
        self,
        ready_indexes: list[int],
        batch_size: int,
        task_name: str = "",
        partition_id: str = "",
        *args: Any,
        **kwargs: Any,
    ) -> Choice:
        rank, index, partition = kwargs.get("dp_rank", 0), kwargs.get("batch_index", 0), kwargs.get("partition")
        _check_rank(rank)
        by_rank = [self._batches_of(partition_id, task_name, one) for one in range(self.dp_size)]
        if index not in by_rank[0] and (groups := self._groups(ready_indexes, batch_size * self.dp_size)):
            rows = [row for group in groups for row in group]
            if partition is None:
                shares = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
            else:
                shares = self._deal(groups, partition.get_custom_meta(rows))
            for batches, share in zip(by_rank, shares, strict=True):
                batches[index] = share
        return _taking(by_rank[rank].get(index, []) if rank < self.dp_size else [])

    def _deal(self, groups: list[list[int]], tags: dict[int, dict[str, Any]]) -> list[list[int]]:
        if len(groups) % self.dp_size:
            raise ConfigError(f"batch_size must be a multiple of n_samples_per_prompt ({self.n_samples_per_prompt}).")
        costs = [sum(tags.get(row, {}).get("total_lengths", 1) for row in group) for group in groups]
        return [[row for group in part for row in groups[group]] for part in _divide(costs, self.dp_size)]


def _taking(rows: list[int]) -> Choice:
    return list(rows), list(rows)


def _check_rank(rank: int) -> None:
    if rank < 0:
        raise ConfigError(f"dp_rank must be greater than or equal to 0, not {rank}.")


def _divide(costs: list[int], count: int) -> list[list[int]]:
    """Divide the indices into parts of equal size and nearly equal cost, by Karmarkar and Karp's differencing.

    `TokenBalanced` has a quicker way, but with this one each rank gets the rows that TransferQueue would give it.
    """

    def unevenness(division: list[_Part]) -> tuple[int, int, int, list[int]]:
        heaviest, items = division[0]
        return heaviest - division[-1][0], heaviest, len(items), items

    singles = sorted((cost, [index]) for index, cost in enumerate(costs))
    divisions = sorted((singles[at : at + count][::-1] for at in range(0, len(costs), count)), key=unevenness)
    while len(divisions) > 1:  # Join the two most uneven, each heavy part of one with a light part of the other.
        pairs = zip(divisions.pop(), reversed(divisions.pop()), strict=True)
        joined = sorted(((one[0] + other[0], one[1] + other[1]) for one, other in pairs), reverse=True)
        bisect.insort(divisions, joined, key=unevenness)
    return [sorted(items) for _, items in divisions[0]]
