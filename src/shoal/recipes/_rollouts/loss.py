"""The policy gradient that GRPO and distillation share. docs/grpo.md has it in formulas.

The ratio is taken to the weights at which training on a batch began, and its clip has two bounds, as in DAPO. A second,
capped ratio corrects for the sampler's weights, as in decoupled PPO. Each tensor has a value for each trained token.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from shoal.rollouts import EpisodeRow


def clipped_losses(
    current: "Tensor", rows: "list[EpisodeRow]", advantages: "Tensor", low: float, high: float, max_importance: float
) -> "Tensor":
    """`current` has the log-probabilities under the weights in training. This also records the metric `clipped`."""
    proximal, sampled = proximal_logprobs(current, rows), per_token(current, (row.episode.logprobs for row in rows))
    importance = (proximal - sampled).exp().clamp(max=max_importance)
    ratio = (current - proximal).exp()
    # min(ratio * A, clip(ratio) * A), written so that a ratio of exactly 1 keeps its whole gradient.
    clipped = (ratio > 1 + high).where(advantages > 0, ratio < 1 - low)
    record_sums(rows, "clipped", clipped.float())
    return -importance * ratio.detach().clamp(1 - low, 1 + high).where(clipped, ratio) * advantages


def proximal_logprobs(current: "Tensor", rows: "list[EpisodeRow]") -> "Tensor":
    """Those of the first step on this batch."""
    return current.detach() if rows[0].proximal is None else per_token(current, (row.proximal or () for row in rows))


def per_token(like: "Tensor", by_row: Iterable[Sequence[float]]) -> "Tensor":
    from shoal._base import copy_to_device  # which imports torch

    return copy_to_device(like.new_tensor([value for values in by_row for value in values], device="cpu"), like.device)


def record_sums(rows: "list[EpisodeRow]", name: str, values: "Tensor") -> None:
    """The step reports the mean of these over its tokens."""
    for row, own in zip(rows, values.detach().split([len(row.episode.logprobs) for row in rows]), strict=True):
        row.metrics[name] = own
