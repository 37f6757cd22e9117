"""GRPO as a `Recipe`, and what each of its workers runs."""

import functools
import math

from shoal import rollouts  # Its exports load at their first use, as do those of `_run`.
from shoal.recipes import _run
from shoal.recipes._grpo.algorithm import group_advantages, grpo_loss
from shoal.recipes._grpo.config import GRPOConfig
from shoal.recipes._grpo.setup import GRPOSetup


def train(job: _run.Job, settings: rollouts.RolloutSettings) -> None:
    assert job.loss is not None
    learner = _run.Learner(job, temperature=job.config.temperature, dropout=False)
    advantages = functools.partial(group_advantages, scaled=job.config.scale_rewards)
    for step, metrics in rollouts.train_on_rollouts(settings, learner, advantages, job.loss):
        if not step.weight:  # No row was computed, so the loss could not measure these.
            metrics |= {"clipped": math.nan, "kl": math.nan if job.config.kl else None}
        learner.report(step, **{"weight": None, "target_tokens": round(step.weight), **metrics})
    learner.export(settings.stop_ids)


GRPO = _run.Recipe("grpo", grpo_loss, config=GRPOConfig, rates=(1e-6, 1e-5), train=train, setup=GRPOSetup)
