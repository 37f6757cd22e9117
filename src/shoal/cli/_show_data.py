"""`shoal data`: shows the first rows as the model sees them, and checks the rest."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from shoal._base import Screen, counted, visible
from shoal._data import (
    DataOptions,
    DialogueKind,
    find_files,
    inspect,
    inspect_prompts,
    load_tokenizer,
    parse_source,
    read_chat_template,
)
from shoal._lm import describe_model
from shoal.errors import ConfigError
from shoal.recipes import (
    DataConfig,
    DistillConfig,
    DPOConfig,
    GRPOConfig,
    PairConfig,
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


def run(
    sources: list[str], config: Path | None, rows: int, as_json: bool, prompts: bool, pairs: bool, **flags: Any
) -> None:
    if rows < 0:
        raise ConfigError(f"--rows must be 0 or more, not {rows}.")
    # `config` may be the file of a whole run.
    kinds: Any = (
        (PromptConfig, _AnyThatSamples) if prompts else (PairConfig, DPOConfig) if pairs else (DataConfig, TrainConfig)
    )
    for name in sorted(flags.keys() - settings_of(kinds[0]).keys()):
        raise ConfigError(f"{flag(name)} needs {'--pairs' if name in settings_of(PairConfig) else '--prompts'}.")
    flags |= {"data": [*sources, *flags.get("data", ())]} if sources else {}
    settings = load_config(kinds[0], config, flags, part_of=kinds[1])
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=as_json)
    with Screen(quiet=as_json) as screen:
        found = [find_files(source, None, screen.say) for source in [*map(parse_source, settings.sources)]]
    files, model = [path for one in found for path in one.files], describe_model(settings.model)
    template = settings.chat_template and read_chat_template(settings.chat_template)
    tokenizer = load_tokenizer(settings.model, chat_template=template)
    if prompts:
        summary, examples = _show_prompts(
            settings.dialogue, files, tokenizer, prompt_options(settings, model), rows, console
        )
    else:
        summary, examples = _show_rows(pairs, files, tokenizer, data_options(settings, model), rows, console)
    for file in summary.files if len(files) > 1 else ():
        console.print(f"{visible(file.name)} gives {counted(file.rows, 'row')}.")
    for warning in summary.warnings():
        console.print(f"warning: {visible(warning)}", style="yellow")
    if as_json:
        print(json.dumps({**dataclasses.asdict(summary), "warnings": summary.warnings(), "examples": examples}))


def _show_rows(
    pairs: bool, files: list[Path], tokenizer: Any, options: DataOptions, count: int, console: Console
) -> _Shown:
    summary, views = inspect(files, tokenizer, options, count, pairs=pairs)
    examples, of_rows = [], (file for file in summary.files for _ in range(file.rows * (1 + pairs)))
    for index, (view, file) in enumerate(zip(views, of_rows, strict=False)):
        segments = [{"text": text, "trained": trained} for text, trained in view.segments]
        examples.append({"line": view.line, "input_ids": view.input_ids, "segments": segments})
        place = f"{visible(file.name)}, " * (len(files) > 1) + f"{file.line_unit} {view.line}"
        side = (", chosen", ", rejected")[index % 2] * pairs
        console.print(f"--- {place}{side}, {counted(len(view.input_ids), 'token')}", style="bold")
        parts = [(f"[[{visible(text)}]]", "green") if trained else visible(text) for text, trained in view.segments]
        console.print(Text.assemble(*parts), end="\n\n")
    columns = visible(", ".join(summary.columns))
    console.print(f"{counted(summary.rows, 'pair' if pairs else 'row')} of the shape {summary.format}, from {columns}.")
    console.print(
        f"{summary.target_tokens:,} of {summary.tokens:,} tokens are trained, those between [[ and ]]. "
        f"The longest row has {summary.longest:,}."
    )
    return summary, examples


def _show_prompts(
    dialogue: DialogueKind, files: list[Path], tokenizer: Any, options: DataOptions, count: int, console: Console
) -> _Shown:
    summary, rows = inspect_prompts(files, tokenizer, options, count, dialogue)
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
