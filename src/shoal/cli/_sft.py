"""`shoal sft`."""

from pathlib import Path
from typing import Any

from shoal.cli._progress import Display
from shoal.recipes._sft.config import SFTConfig, load_config
from shoal.recipes._sft.driver import run_sft


def run(config: Path | None, **flags: Any) -> None:
    settings = load_config(SFTConfig, config, flags)
    with Display() as display:
        run_sft(settings, display)
