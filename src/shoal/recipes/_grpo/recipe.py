"""GRPO as a `Recipe`."""

from shoal.recipes._grpo.algorithm import grpo_loss
from shoal.recipes._grpo.config import GRPOConfig
from shoal.recipes._grpo.setup import GRPOSetup
from shoal.recipes._run import Recipe

GRPO: Recipe = Recipe(
    "grpo", grpo_loss, config=GRPOConfig, rates=(1e-6, 1e-5), train="shoal.recipes._grpo.worker:train", setup=GRPOSetup
)
