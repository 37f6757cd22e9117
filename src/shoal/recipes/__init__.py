"""Train a model with `sft`, `dpo`, `grpo`, `distill` or a `Recipe` of your own; `evaluate` and `export` it."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports
from shoal.recipes._api import (
    RECIPES,
    Run,
    distill,
    dpo,
    evaluate,
    evaluate_on_screen,
    export,
    grpo,
    run_on_screen,
    run_recipe,
    sft,
)
from shoal.recipes._distill import DistillConfig
from shoal.recipes._dpo import DPOConfig, PairConfig
from shoal.recipes._grpo import GRPO, GRPOConfig, GRPOSetup
from shoal.recipes._rollouts import MAX_PROCESSES, PromptConfig, prompt_options, stop_ids
from shoal.recipes._run import DataConfig, Extras, Job, Recipe, Row, Setup, TrainConfig, cross_entropy

if TYPE_CHECKING:
    from shoal.recipes._parse_settings import flag, nearest, parse_workers, settings_of
    from shoal.recipes._results import ChatConfig, EvalConfig, ExportConfig, export_step, usable_model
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
    "dpo",
    "evaluate",
    "export",
    "grpo",
    "run_recipe",
    "sft",
]
