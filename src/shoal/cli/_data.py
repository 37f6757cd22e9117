"""`shoal data`."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from shoal._base.paths import expand
from shoal.cli._text import counted, visible
from shoal.engine._lm.source import describe_model
from shoal.errors import ConfigError
from shoal.recipes._data import RowView, inspect, load_tokenizer
from shoal.recipes._run.config import DataConfig, load_config
from shoal.recipes._run.driver import data_options


def run(file: str | None, config: Path | None, rows: int, as_json: bool, **flags: Any) -> None:
    if rows < 0:
        raise ConfigError(f"--rows must be 0 or more, not {rows}.")
    settings = load_config(DataConfig, config, flags if file is None else {**flags, "data": file})
    options = data_options(settings, describe_model(settings.model))
    tokenizer = load_tokenizer(settings.model)
    summary, views = inspect(expand(settings.data), tokenizer, options, rows)
    if as_json:
        shown = [_row_as_json(view) for view in views]
        print(json.dumps({**dataclasses.asdict(summary), "warnings": summary.warnings(), "examples": shown}))
        return
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    for view in views:
        console.print(f"--- {summary.line_unit} {view.line}, {counted(len(view.input_ids), 'token')}", style="bold")
        parts = [(f"[[{visible(text)}]]", "green") if trained else visible(text) for text, trained in view.segments]
        console.print(Text.assemble(*parts), end="\n\n")
    columns = visible(", ".join(summary.columns))
    console.print(f"{counted(summary.rows, 'row')} of the shape {summary.format}, from {columns}.")
    console.print(
        f"{summary.target_tokens:,} of {summary.tokens:,} tokens are trained, those between [[ and ]]. "
        f"The longest row has {summary.longest:,}."
    )
    for warning in summary.warnings():
        console.print(f"warning: {visible(warning)}", style="yellow")


def _row_as_json(view: RowView) -> dict[str, Any]:
    segments = [{"text": text, "trained": trained} for text, trained in view.segments]
    return {"line": view.line, "input_ids": view.input_ids, "segments": segments}
