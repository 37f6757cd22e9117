"""Scoring episodes: naming rewards, checking them in the driver, and calling them in processes of their own."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.rollouts._scoring.calls import Call, RewardContext
    from shoal.rollouts._scoring.columns import check_answers, columns_in_use, reads_environments
    from shoal.rollouts._scoring.process import RewardProcess
    from shoal.rollouts._scoring.specs import REWARD_KINDS, RewardSpec, parse_rewards
    from shoal.rollouts._scoring.texts import ReplyDecoder, with_observation
    from shoal.rollouts._scoring.totals import mean, reported_rewards, total_rewards
else:
    __getattr__ = lazy_exports(__name__)
