"""Reinforcement learning apart from its algorithm: sampling episodes, scoring them, and recording what happened.

A recipe gives `train_on_rollouts` its advantages and its loss. Importing this package loads no torch.
"""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.rollouts._episodes import Episode, Turns
    from shoal.rollouts._rows import EpisodeRow
    from shoal.rollouts._sampler import Completion, Request, Requests, Sampler, SamplerLost, StopRule
    from shoal.rollouts._scoring import (
        REWARD_KINDS,
        RewardSpec,
        check_answers,
        columns_in_use,
        parse_rewards,
        reads_environments,
    )
    from shoal.rollouts._settings import PRELOAD, REWARD, SAMPLER, SAMPLER_ADVICE, RolloutSettings
    from shoal.rollouts._stages import start_stages
    from shoal.rollouts._training import train_on_rollouts
    from shoal.rollouts._user_code import ENV, TOOL, CodeSpec, UserCode, parse_code, read_code
    from shoal.rollouts._vllm import parse_server_url, parse_vllm_command
else:
    __getattr__ = lazy_exports(__name__)

__all__ = [
    "Completion",
    "Episode",
    "EpisodeRow",
    "Request",
    "Requests",
    "RolloutSettings",
    "Sampler",
    "SamplerLost",
    "StopRule",
    "Turns",
    "train_on_rollouts",
]
