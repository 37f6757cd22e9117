"""Rewards to advantages, and advantages to a loss. docs/grpo.md has the same in formulas."""

import math
import statistics
from collections.abc import Iterable, Sequence

import torch
from msgspec import Struct
from torch import Tensor

from shoal.recipes._grpo.config import GRPOConfig
from shoal.recipes._grpo.groups import Score
from shoal.recipes._grpo.rows import Row

_STD_FLOOR = 1e-4
_ROUNDING = 1e-9


def rewards_of(scores: Sequence[Score], weights: Sequence[float]) -> list[float | None]:
    """The weighted sums of a group. A sample on which a reward failed, or that none scored, has None.

    Where one reward gives None and another a number, the None stands for that reward's mean over the group, so the
    sample neither gains nor loses by it.
    """
    kept = [score.error is None and any(part is not None for part in score.parts) for score in scores]
    columns = zip(*(score.parts for score, keep in zip(scores, kept, strict=True) if keep), strict=True)
    means = [statistics.fmean([part for part in column if part is not None] or [0.0]) for column in columns]
    return [
        math.fsum(w * (mean if part is None else part) for w, part, mean in zip(weights, s.parts, means, strict=True))
        if keep
        else None
        for s, keep in zip(scores, kept, strict=True)
    ]


def advantages_of(rewards: Sequence[float | None], *, scaled: bool) -> list[float | None]:
    """Each reward less its group's mean. Rewards that differ only by rounding give exactly 0."""
    known = [reward for reward in rewards if reward is not None]
    if not known or math.isclose(min(known), max(known), rel_tol=_ROUNDING, abs_tol=1e-15):
        return [None if reward is None else 0.0 for reward in rewards]
    mean, scale = statistics.fmean(known), statistics.stdev(known) + _STD_FLOOR if scaled else 1.0
    return [None if reward is None else (reward - mean) / scale for reward in rewards]


class Seen(Struct):
    """What computing a row has shown. The figures are sums over its tokens, but for `widest_gap`."""

    tokens: int
    gap: float
    clipped: float
    kl: float
    widest_gap: float
    logprobs: list[float]
    """Only if later steps will need them."""


class PolicyLoss:
    """Decoupled PPO, summed over tokens. The loop divides by the tokens of the whole step."""

    def __init__(self, config: GRPOConfig) -> None:
        self._config = config
        self.seen: dict[tuple[int, int], Seen] = {}

    def __call__(self, logprobs: Tensor, rows: Sequence[Row]) -> tuple[Tensor, float]:
        """`logprobs` are those of the rows' completions, end to end."""
        config, lengths = self._config, [len(row.completion.tokens) for row in rows]

        def tokenwise(values: Iterable[Sequence[float]]) -> Tensor:
            return logprobs.new_tensor([value for some in values for value in some])

        behaviour = tokenwise(row.completion.logprobs for row in rows)
        advantages = tokenwise([row.advantage] * length for row, length in zip(rows, lengths, strict=True))
        is_first = rows[0].proximal is None
        proximal = logprobs.detach() if is_first else tokenwise(row.proximal or () for row in rows)

        importance = (proximal - behaviour).exp().clamp(max=config.max_importance)
        ratio = (logprobs - proximal).exp()
        # min(ratio * A, clip(ratio) * A), written so that a ratio of exactly 1 keeps its whole gradient.
        clipped = torch.where(advantages > 0, ratio > 1 + config.clip_high, ratio < 1 - config.clip_low)
        ratio = torch.where(clipped, ratio.detach().clamp(1 - config.clip_low, 1 + config.clip_high), ratio)
        kl = torch.zeros_like(logprobs)
        if config.kl:
            drift = tokenwise(row.completion.reference for row in rows) - logprobs
            kl = drift.exp() - drift - 1
        losses = -importance * ratio * advantages + config.kl * kl

        figures = torch.stack([(proximal - behaviour).abs(), clipped.float(), kl, logprobs]).detach().cpu()
        for row, length, own in zip(rows, lengths, figures.split(lengths, 1), strict=True):
            kept = own[3].tolist() if is_first and config.iterations > 1 else []
            gap, clips, penalty = own[:3].sum(1).tolist()
            self.seen[row.key] = Seen(length, gap, clips, penalty, float(own[0].max()), kept)
        return losses.sum(), sum(row.weight for row in rows)
