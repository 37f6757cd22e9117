"""The driver's part of GRPO."""

import dataclasses

from shoal.recipes._grpo.config import GRPOConfig
from shoal.recipes._rollouts import RolloutSetup
from shoal.recipes._run import Job
from shoal.rollouts import RolloutSettings


class GRPOSetup(RolloutSetup):
    """Prepares a run that trains on rewards. The recipe's `train` gets the job, and the `RolloutSettings`."""

    aim = "reward", "max"

    @staticmethod
    def locate(config: GRPOConfig) -> GRPOConfig:
        rewards = tuple(spec.located().setting for spec in config.rewards)
        return dataclasses.replace(RolloutSetup.locate(config), reward=rewards)  # type: ignore[no-any-return]

    def rollout_settings(self, job: Job) -> RolloutSettings:
        """How the run samples and scores. Override this to pass in another sampler."""
        own = {"reference": bool(job.config.kl), "eval_temperature": job.config.eval_temperature}
        return dataclasses.replace(super().rollout_settings(job), **own)
