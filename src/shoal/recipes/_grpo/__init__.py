"""GRPO: reinforcement learning that compares the rewards of several completions of each prompt."""

from shoal.recipes._grpo.config import MAX_PROCESSES, GRPOConfig, GRPOSettings, PromptConfig
from shoal.recipes._grpo.recipe import GRPO
from shoal.recipes._grpo.setup import GRPOSetup, prompt_options
