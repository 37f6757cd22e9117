"""Adds up the parts of a reward: for training, and for the metrics."""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence

from shoal.rollouts._episodes import Score
from shoal.rollouts._scoring.specs import RewardSpec


def total_rewards(scores: Sequence[Score], specs: Sequence[RewardSpec]) -> list[float | None]:
    """The weighted sum for each episode of a group. It is None if a reward failed, or if none applied.

    Where one reward gives None and another a number, the None stands for that reward's mean over the group, so the
    episode neither gains nor loses by it.
    """
    usable = [score.error is None and any(part is not None for part in score.parts) for score in scores]
    columns = zip(*(score.parts for score in itertools.compress(scores, usable)), strict=True)
    means = [statistics.fmean([part for part in column if part is not None] or [0.0]) for column in columns]

    def total(score: Score) -> float:
        return math.fsum(specs[n].weight * (means[n] if part is None else part) for n, part in enumerate(score.parts))

    return [total(score) if is_usable else None for score, is_usable in zip(scores, usable, strict=True)]


def reported_rewards(groups: Sequence[Sequence[Score]], specs: Sequence[RewardSpec]) -> dict[str, float]:
    """The mean of the total, and of each part. A failure counts as `_worst`, since leaving it out could look better."""
    worst = [_worst([score.parts[n] for group in groups for score in group], s.weight) for n, s in enumerate(specs)]

    def filled(score: Score) -> Score:
        return Score("", [worst[n] if n in score.failed else part for n, part in enumerate(score.parts)])

    groups = [[*map(filled, group)] for group in groups]
    scores = [score for group in groups for score in group]
    parts = {f"reward/{spec.name}": mean(score.parts[n] for score in scores) for n, spec in enumerate(specs)}
    return {"reward": mean(reward for group in groups for reward in total_rewards(group, specs)), **parts}


def _worst(parts: list[float | None], weight: float) -> float:
    """0, or the worst value that the reward gave, if that is worse. If it gave none, nothing is known of its range."""
    given = [part for part in parts if part is not None]
    if not given:
        return math.nan if weight else 0.0
    return max(0.0, *given) if weight < 0 else min(0.0, *given)


def mean(values: Iterable[float | None]) -> float:
    return statistics.fmean([value for value in values if value is not None] or [math.nan])
