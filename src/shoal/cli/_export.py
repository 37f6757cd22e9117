"""`shoal export`."""

from pathlib import Path
from typing import Any

from shoal._base import Screen, files_in
from shoal.recipes import ExportConfig, export_step, load_config


def run(directory: str, config: Path | None, **flags: Any) -> None:
    with Screen() as screen:
        folder, step = export_step(directory, load_config(ExportConfig, config, flags))
        size = sum((folder / name).stat().st_size for name in files_in(folder))
        screen.say(f"Step {step} is in {folder} ({size / 1e6:,.1f} MB).")
