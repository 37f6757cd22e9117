"""`shoal data`: shows a file's first rows as the model sees them, and checks the rest."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from shoal._base import counted, expand, visible
from shoal._data import DataOptions, DialogueKind, inspect, inspect_prompts, load_tokenizer
from shoal._lm import describe_model
from shoal.errors import ConfigError
from shoal.recipes import (
    DataConfig,
    DistillConfig,
    GRPOConfig,
    PromptConfig,
    TrainConfig,
    data_options,
    flag,
    load_config,
    prompt_options,
    settings_of,
)

_Shown = tuple[Any, list[dict[str, Any]]]
"""The file's summary, and the rows that were shown, for `--json`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _AnyThatSamples(GRPOConfig, DistillConfig):
    """The settings that `--config` may have beside `--prompts`."""


def run(file: str | None, config: Path | None, rows: int, as_json: bool, prompts: bool, **flags: Any) -> None:
    if rows < 0:
        raise ConfigError(f"--rows must be 0 or more, not {rows}.")
    for name in () if prompts else sorted(flags.keys() - settings_of(DataConfig).keys()):
        raise ConfigError(f"{flag(name)} needs --prompts.")
    flags = flags if file is None else {**flags, "data": file}
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=as_json)
    settings: Any  # `config` may be the file of a whole run
    if prompts:
        settings = load_config(PromptConfig, config, flags, part_of=_AnyThatSamples)
        show: Any = functools.partial(_show_prompts, settings.dialogue)
        options = prompt_options(settings, describe_model(settings.model))
    else:
        settings = load_config(DataConfig, config, flags, part_of=TrainConfig)
        show, options = _show_rows, data_options(settings, describe_model(settings.model))
    summary, examples = show(expand(settings.data), load_tokenizer(settings.model), options, rows, console)
    for warning in summary.warnings():
        console.print(f"warning: {visible(warning)}", style="yellow")
    if as_json:
        print(json.dumps({**dataclasses.asdict(summary), "warnings": summary.warnings(), "examples": examples}))


def _show_rows(path: Path, tokenizer: Any, options: DataOptions, count: int, console: Console) -> _Shown:
    summary, views = inspect(path, tokenizer, options, count)
    examples = []
    for view in views:
        segments = [{"text": text, "trained": trained} for text, trained in view.segments]
        examples.append({"line": view.line, "input_ids": view.input_ids, "segments": segments})
        console.print(f"--- {summary.line_unit} {view.line}, {counted(len(view.input_ids), 'token')}", style="bold")
        parts = [(f"[[{visible(text)}]]", "green") if trained else visible(text) for text, trained in view.segments]
        console.print(Text.assemble(*parts), end="\n\n")
    columns = visible(", ".join(summary.columns))
    console.print(f"{counted(summary.rows, 'row')} of the shape {summary.format}, from {columns}.")
    console.print(
        f"{summary.target_tokens:,} of {summary.tokens:,} tokens are trained, those between [[ and ]]. "
        f"The longest row has {summary.longest:,}."
    )
    return summary, examples


def _show_prompts(
    dialogue: DialogueKind, path: Path, tokenizer: Any, options: DataOptions, count: int, console: Console
) -> _Shown:
    summary, rows = inspect_prompts(path, tokenizer, options, count, dialogue)
    examples = []
    for index, (ids, row) in enumerate(rows):
        text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        examples.append({"input_ids": ids, "text": text, "answer": row.answer})
        console.print(f"--- prompt {index}, {counted(len(ids), 'token')}", style="bold")
        console.print(visible(text))
        answer = "No answer." if row.answer is None else f"Answer: {visible(row.answer)}"
        console.print(answer, style="green", end="\n\n")
    prompt, *others = map(visible, summary.columns)
    console.print(
        f"{counted(summary.rows, 'prompt')} from {prompt}, {summary.rows - summary.unanswered:,} with an answer. "
        f"The longest has {counted(summary.longest, 'token')}."
    )
    console.print(f"Rewards can take: {', '.join(['completions', 'prompts', *others])}.")
    return summary, examples
