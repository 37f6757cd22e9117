"""`shoal grpo`. Start at `algorithm`, which workers run; `sampling` and `scoring` are the other stages."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.recipes._grpo.config import MAX_PROCESSES, REWARD, SAMPLER, GRPOConfig, PromptConfig
    from shoal.recipes._grpo.driver import GRPODriver, prompt_options
    from shoal.recipes._grpo.reward_code import read_code
    from shoal.recipes._grpo.reward_specs import parse_rewards
else:
    __getattr__ = lazy_exports(__name__)
