"""`shoal sft`."""

from pathlib import Path
from typing import Any

from shoal.cli._progress import Display
from shoal.recipes import SFTDriver, TrainConfig, load_config


def run(config: Path | None, **flags: Any) -> None:
    settings = load_config(TrainConfig, config, flags)
    with Display() as display:
        SFTDriver().run(settings, display)
