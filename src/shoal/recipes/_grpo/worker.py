"""What each worker of `shoal grpo` runs."""

import functools
import math

from shoal.recipes._grpo.algorithm import group_advantages
from shoal.recipes._run import AnyJob, Learner
from shoal.rollouts import RolloutSettings, train_on_rollouts


def train(job: AnyJob, settings: RolloutSettings) -> None:
    assert job.loss is not None
    learner = Learner(job, temperature=job.config.temperature, dropout=False)
    advantages = functools.partial(group_advantages, scaled=job.config.scale_rewards)
    for step, metrics in train_on_rollouts(settings, learner, advantages, job.loss):
        if not step.weight:  # No row was computed, so the loss could not measure these.
            metrics |= {"clipped": math.nan, "kl": math.nan if job.config.kl else None}
        learner.report(step, **{"weight": None, "target_tokens": round(step.weight), **metrics})
    learner.export(settings.stop_ids)
