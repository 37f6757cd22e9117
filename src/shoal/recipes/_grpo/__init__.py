"""GRPO: reinforcement learning that compares the rewards of several completions of each prompt."""

from shoal.recipes._grpo.config import GRPOConfig, GRPOSettings
from shoal.recipes._grpo.recipe import GRPO
from shoal.recipes._grpo.setup import GRPOSetup
