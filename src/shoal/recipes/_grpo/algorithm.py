"""GRPO's advantages and loss. docs/grpo.md has the same in formulas.

It departs from DeepSeekMath's in three ways. The loss is a mean over the step's tokens and the clip has two bounds, as
in DAPO. The ratio is taken to the weights at which training on a batch began, and a second, capped ratio corrects for
the sampler's, as in decoupled PPO. The KL penalty is off unless it is asked for.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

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

    current, lengths = torch.cat(logprobs), [len(row) for row in logprobs]

    def per_token(by_row: Iterable[Sequence[float]]) -> torch.Tensor:
        return current.new_tensor([value for values in by_row for value in values])

    sampled = per_token(row.episode.logprobs for row in rows)
    advantages = per_token([row.advantage] * length for row, length in zip(rows, lengths, strict=True))
    proximal = current.detach() if rows[0].proximal is None else per_token(row.proximal or () for row in rows)

    importance = (proximal - sampled).exp().clamp(max=max_importance)
    ratio = (current - proximal).exp()
    # min(ratio * A, clip(ratio) * A), written so that a ratio of exactly 1 keeps its whole gradient.
    clipped = torch.where(advantages > 0, ratio > 1 + clip_high, ratio < 1 - clip_low)
    ratio = torch.where(clipped, ratio.detach().clamp(1 - clip_low, 1 + clip_high), ratio)
    losses, metrics = -importance * ratio * advantages, {"clipped": clipped.float()}
    if kl:
        drift = per_token(row.episode.reference for row in rows) - current
        metrics["kl"] = drift.exp() - drift - 1
        losses = losses + kl * metrics["kl"]

    for name, values in metrics.items():
        for row, own in zip(rows, values.detach().cpu().split(lengths), strict=True):
            row.metrics[name] = float(own.sum())
    return losses.sum(), sum(row.weight for row in rows)
