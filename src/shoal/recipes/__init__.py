"""Fine-tune a language model with `sft`, train it on rewards with `grpo`, or run a `Recipe` of your own."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports
from shoal.recipes._api import Run, grpo, run_recipe, sft
from shoal.recipes._grpo import GRPO, GRPOConfig, GRPOSetup
from shoal.recipes._run import Recipe, TrainConfig

if TYPE_CHECKING:
    from shoal.recipes._api import RECIPES, run_on_screen
    from shoal.recipes._data_preview import preview_settings
    from shoal.recipes._grpo import MAX_PROCESSES, PromptConfig
    from shoal.recipes._run import Extras, Job, Learner, Row, Setup, cross_entropy, nearest_flag
    from shoal.recipes._settings import parse_workers, settings_of
    from shoal.recipes._sweep import read_sweep, run_of, run_sweep
else:
    __getattr__ = lazy_exports(__name__)

__all__ = [
    "GRPO",
    "Extras",
    "GRPOConfig",
    "GRPOSetup",
    "Job",
    "Learner",
    "Recipe",
    "Row",
    "Run",
    "Setup",
    "TrainConfig",
    "cross_entropy",
    "grpo",
    "run_recipe",
    "sft",
]
