"""GRPO. `algorithm` has its advantages and loss, and `shoal.rollouts` does the sampling and scoring."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.recipes._grpo.config import MAX_PROCESSES, REWARD, SAMPLER, GRPOConfig, PromptConfig
    from shoal.recipes._grpo.recipe import GRPO, GRPODriver
    from shoal.recipes._grpo.setup import prompt_options
    from shoal.rollouts import parse_rewards, read_code
else:
    __getattr__ = lazy_exports(__name__)
