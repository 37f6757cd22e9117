"""What `shoal data` needs in order to read a file as a run would."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shoal._data import DataOptions
from shoal._lm import describe_model
from shoal.recipes._grpo import GRPOConfig, PromptConfig, prompt_options
from shoal.recipes._run import DataConfig, TrainConfig, data_options, load_config


def preview_settings(file: Path | None, flags: Mapping[str, Any], *, prompts: bool) -> tuple[DataConfig, DataOptions]:
    """The file may be a whole run's config. With `prompts`, the options are those of `grpo`."""
    if prompts:
        settings = load_config(PromptConfig, file, flags, GRPOConfig)
        return settings, prompt_options(settings, describe_model(settings.model))
    config = load_config(DataConfig, file, flags, TrainConfig)
    return config, data_options(config, describe_model(config.model))
