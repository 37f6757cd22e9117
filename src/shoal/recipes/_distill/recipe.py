"""Distillation's loss, and what each of its workers runs. docs/distillation.md has the loss in formulas.

The reverse KL is estimated at the tokens that the student drew, so the teacher gives one number for each token and not
its whole distribution. A token is credited only with its own term, and not with those of the tokens that follow it.
"""

from typing import TYPE_CHECKING

from shoal import rollouts  # Its exports load at their first use, as do those of `_run`.
from shoal.recipes import _run
from shoal.recipes._distill.config import DistillConfig
from shoal.recipes._distill.setup import DistillSetup
from shoal.recipes._rollouts import clipped_losses, per_token, proximal_logprobs, record_sums

if TYPE_CHECKING:
    from torch import Tensor


def distill_loss(
    logprobs: "list[Tensor]",
    rows: "list[rollouts.EpisodeRow]",
    *,
    clip_low: float,
    clip_high: float,
    max_importance: float,
) -> "tuple[Tensor, float]":
    """Summed over tokens. On-policy, its value is the estimate of the KL, and its gradient an estimate of the KL's."""
    import torch  # `shoal --help` imports this module

    current = torch.cat(logprobs)
    kl = proximal_logprobs(current, rows) - per_token(current, (row.episode.reference for row in rows))
    record_sums(rows, "kl", kl)
    return clipped_losses(current, rows, -kl, clip_low, clip_high, max_importance).sum(), len(current)


def train(job: _run.Job, settings: rollouts.RolloutSettings) -> None:
    assert job.loss is not None
    learner = _run.Learner(job, temperature=job.config.temperature, dropout=False)
    for step, metrics in rollouts.train_on_rollouts(settings, learner, None, job.loss):
        learner.report(step, **{"weight": None, "target_tokens": round(step.weight), **metrics})
    learner.export(settings.stop_ids)


DISTILL = _run.Recipe(
    "distill", distill_loss, config=DistillConfig, rates=(1e-5, 1e-4), train=train, setup=DistillSetup
)
