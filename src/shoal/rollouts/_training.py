"""The loop of an RL recipe: sample, score, compute advantages, and train."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shoal._base import HostCopy
from shoal.queue import connect
from shoal.rollouts._collector import Collector
from shoal.rollouts._episodes import Episode, Group
from shoal.rollouts._metrics import ComputedRow, RolloutMetrics
from shoal.rollouts._rows import EpisodeRow, Examples, make_examples
from shoal.rollouts._scoring import total_rewards
from shoal.rollouts._settings import RolloutSettings
from shoal.train import BatchSource, Step, Turn

_Observed = tuple[list[EpisodeRow], list[list[str]], HostCopy]
"""A micro-batch's rows, the names of each one's metrics, and a copy of the log-probabilities and then those metrics."""


def train_on_rollouts(
    settings: RolloutSettings,
    learner: Any,
    advantages: Callable[[list[float | None]], Sequence[float | None]] | None,
    loss: Callable[[list[Tensor], list[EpisodeRow]], Any],
) -> Iterator[tuple[Step, dict[str, Any]]]:
    """Trains on sampled episodes, and yields each step with its metrics once all the workers have committed it.

    Args:
        settings: What the recipe's `train` function was given.
        learner: The worker's `shoal.recipes.Learner`.
        advantages: Takes the rewards of one group's episodes, and returns a number for each. A reward is None if it
            failed or did not apply. An episode whose advantage is None is left out. Without this function, as
            when there are no rewards, every advantage is 1.
        loss: Takes the log-probabilities of each row's trained tokens, and the rows, as any recipe's loss does.
    """
    metrics, observed = RolloutMetrics(settings), list[_Observed]()

    def is_trainable(episode: Episode) -> bool:
        is_dropped = episode.truncated and settings.config.drop_truncated
        return episode.error is None and bool(episode.logprobs) and not is_dropped

    def advantages_of(group: Group, rewards: list[float | None]) -> list[float | None]:
        """A truncated episode counts in its siblings' advantages, even if it is left out of the loss."""
        values = [1.0] * len(rewards) if advantages is None else advantages(rewards)
        return [value if is_trainable(one) else None for one, value in zip(group.episodes, values, strict=True)]

    class Source(BatchSource):
        def batch(self, turn: Turn) -> Examples:
            observed.clear()
            started, groups = time.perf_counter(), collector.collect(turn)
            rewards = [total_rewards(group.scores, settings.rewards) for group in groups]
            by_group = [*map(advantages_of, groups, rewards)]
            staleness = [collector.staleness(turn, group) for group in groups]
            metrics.sampled(turn, groups, rewards, by_group, staleness)
            metrics.timed(groups, time.perf_counter() - started, collector.publish_seconds)
            return make_examples(groups, by_group, settings.config.micro_batch_tokens, keep_zeros=settings.reference)

        def computed(self, turn: Turn) -> None:
            computed = dict(_computed_rows(observed, keeps_proximal=settings.config.iterations > 1))
            by_worker = turn.gather(computed, dict[tuple[int, int], ComputedRow])
            rows = {key: row for some in by_worker for key, row in some.items()}
            metrics.computed([rows[key] for key in sorted(rows)])
            if settings.config.iterations > 1:
                collector.keep_proximal({key: row.proximal for key, row in rows.items()})

        def evaluate(self, turn: Turn) -> None:
            if groups := collector.collect_held_out(turn):
                metrics.evaluated(turn, groups)

    def observed_loss(logprobs: list[Tensor], rows: list[EpisodeRow]) -> Any:
        result = loss(logprobs, rows)
        for row in rows:  # A second try at the step observes afresh. This tells its loop to keep no work of the first.
            vars(row)["_is_observed"] = True
        names = [list(row.metrics) for row in rows]
        given = (value for row in rows for value in row.metrics.values())
        sums = [one if isinstance(one, Tensor) else torch.tensor(float(one), dtype=torch.float64) for one in given]
        observed.append((rows, names, HostCopy([*logprobs, *sums])))
        return result

    with connect(settings.queue) as client, contextlib.closing(Collector(settings, client, learner)) as collector:
        learner.held_out_metrics = lambda step, _: metrics.take_evaluation(max(step - 1, 0))
        for step in learner.steps(Source(), observed_loss):
            yield step, {"epoch": step.index // settings.steps_per_epoch + 1, **metrics.committed(step)}
            collector.acknowledge(step.index)


def _computed_rows(observed: list[_Observed], *, keeps_proximal: bool) -> Iterator[tuple[tuple[int, int], ComputedRow]]:
    for rows, names, copy in observed:
        tensors = copy.collect()
        metrics = iter(tensors[len(rows) :])
        for row, own_names, values in zip(rows, names, tensors, strict=False):
            proximal = values if row.proximal is None else values.new_tensor(row.proximal)
            gaps = (proximal - values.new_tensor(row.episode.logprobs)).abs()
            to_keep = values.tolist() if row.proximal is None and keeps_proximal else []
            sums = {"logprob_gap": float(gaps.sum()), **{name: float(next(metrics).sum()) for name in own_names}}
            yield row.key, ComputedRow(len(values), sums, float(gaps.max()), to_keep)
