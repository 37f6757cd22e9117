"""A model's loss or reward on some data, which is what a run on it would measure before its first step."""

import tempfile
from pathlib import Path
from typing import Any

from shoal.errors import ConfigError
from shoal.recipes._grpo import GRPO
from shoal.recipes._parse_settings import flag, settings_of
from shoal.recipes._progress import Display
from shoal.recipes._results.config import EvalConfig
from shoal.recipes._results.whole_model import usable_model
from shoal.recipes._run import evaluate_only
from shoal.recipes._sft import SFT


def evaluate_model(config: EvalConfig, display: Display) -> dict[str, Any]:
    recipe = GRPO if config.reward or config.env else SFT
    given = {name: value for name, value in vars(config).items() if value not in (None, ()) and name != "step"}
    for name in sorted(given.keys() - settings_of(recipe.config).keys()):
        raise ConfigError(f"{flag(name)} needs --reward or --env: for a loss, nothing is sampled.")
    if recipe is GRPO:
        given |= {"eval_temperature": given.pop("temperature", 0.0), "saved_prompts": 0}
    with usable_model(config.model, config.step, display.say) as model, tempfile.TemporaryDirectory() as folder:
        variables = (*model.template_variable, *config.template_variable)
        given |= {"model": model.name, "template_variable": variables, "out": str(Path(folder, "run"))}
        return evaluate_only(recipe, recipe.config(**given), display)
