"""GRPO's advantages and loss. docs/grpo.md has the same in formulas.

It departs from DeepSeekMath's in three ways. The loss is a mean over the step's tokens, as in DAPO. Its ratios are
those of `clipped_losses`. The KL penalty is off unless it is asked for.
"""

import math
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING

from shoal.recipes._rollouts import clipped_losses, per_token, record_sums

if TYPE_CHECKING:
    from torch import Tensor

    from shoal.rollouts import EpisodeRow

_STD_FLOOR = 1e-4
_ROUNDING = 1e-9


def group_advantages(rewards: Sequence[float | None], *, scaled: bool) -> list[float | None]:
    """Each reward less its group's mean. Rewards that differ only by rounding give exactly 0."""
    known = [reward for reward in rewards if reward is not None]
    if not known or math.isclose(min(known), max(known), rel_tol=_ROUNDING, abs_tol=1e-15):
        return [None if reward is None else 0.0 for reward in rewards]
    mean, scale = statistics.fmean(known), statistics.stdev(known) + _STD_FLOOR if scaled else 1.0
    return [None if reward is None else (reward - mean) / scale for reward in rewards]


def grpo_loss(
    logprobs: "list[Tensor]",
    rows: "list[EpisodeRow]",
    *,
    clip_low: float,
    clip_high: float,
    max_importance: float,
    kl: float,
) -> "tuple[Tensor, float]":
    """Summed over tokens. The loop divides it by the weights of the whole step."""
    import torch  # `shoal --help` imports this module

    current = torch.cat(logprobs)
    advantages = per_token(current, ([row.advantage] * len(row.episode.logprobs) for row in rows))
    losses = clipped_losses(current, rows, advantages, clip_low, clip_high, max_importance)
    if kl:
        drift = per_token(current, (row.episode.reference for row in rows)) - current
        record_sums(rows, "kl", penalty := drift.exp() - drift - 1)
        losses = losses + kl * penalty
    return losses.sum(), sum(row.weight for row in rows)
