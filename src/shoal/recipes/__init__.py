"""Train a language model with `sft`, `grpo` or `distill`, or with a `Recipe` of your own."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports
from shoal.recipes._api import RECIPES, Run, distill, grpo, run_on_screen, run_recipe, sft
from shoal.recipes._distill import DistillConfig
from shoal.recipes._grpo import GRPO, GRPOConfig, GRPOSetup
from shoal.recipes._rollouts import MAX_PROCESSES, PromptConfig, prompt_options
from shoal.recipes._run import DataConfig, Extras, Job, Recipe, Row, Setup, TrainConfig, cross_entropy

if TYPE_CHECKING:
    from shoal.recipes._parse_settings import flag, nearest, parse_workers, settings_of
    from shoal.recipes._run import ALIASES, Learner, data_options, load_config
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
    "distill",
    "grpo",
    "run_recipe",
    "sft",
]
