"""Checks, tokenizes and stores a file of prompts. The answer and the columns that rewards read are stored with each."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from shoal._base import decode_value, encode_value
from shoal._data.cell_values import RowError, RowLeftOut, as_text
from shoal._data.chat_templates import ChatRenderer
from shoal._data.dialogues import check_tools
from shoal._data.options import DataOptions
from shoal._data.parsing import (
    BREAK,
    NO_PROMPT,
    Conversation,
    RowSchema,
    Turn,
    for_dialogue,
    open_rows,
    parse_prompt,
    prompt_schemas,
)
from shoal._data.readers import Place, RawRow
from shoal._data.segment_tokenizer import Segment, SegmentTokenizer
from shoal._data.summary import Summary
from shoal._data.token_cache import LINES, StoredRows, digest_of, load_or_write
from shoal._data.tokenizer import fingerprint, uses_fallback
from shoal.errors import DataError

_BATCH_ROWS = 64
_Scanned = Iterator[tuple[list[int], "PromptRow", Place]]


class DialogueKind(NamedTuple):
    """Who answers the model's turns. With neither, a prompt has one completion."""

    environment: bool = False
    tools: bool = False


_ONE_TURN = DialogueKind()
"""How an environment answers the model in episodes of several turns: as the user, or with the results of tools."""


@dataclass
class PromptSummary(Summary):
    """The counts for a file of prompts."""

    columns: list[str] = field(default_factory=list)  # The names of all the rows' columns. The first is the prompt's.
    spellings: dict[str, str] = field(default_factory=dict)  # How the file spells those names, where that differs.
    stop_ids: list[int] = field(default_factory=list)  # The tokens that end a reply under the chat template.
    unanswered: int = 0  # How many kept rows have no answer.
    digest: str = ""  # What the rows' digest would be if all their columns were stored.

    def warnings(self) -> list[str]:
        sentences = {
            "long": "Dropped {} whose prompt is too long: --max-length less --max-new-tokens leaves "
            f"{self.max_length or 0:,} tokens, and the longest has {self.longest:,}.",
            "empty": "Dropped {} whose prompt is empty.",
            "no_prompt": "Found no prompt in {}, so the environment's `reset` must give all of it. If one of the "
            "file's columns is the prompt, name it with --prompt-column or --messages-column.",
        }
        return self._describe(sentences)


@dataclass(frozen=True)
class PromptRow:
    """The part of a row that rewards get. `prompt` is a text or a list of messages, as in the file."""

    prompt: Any
    answer: str | None
    columns: dict[str, Any]
    dialogue: bytes = b""  # What `ChatFormat` renders the prompt from, in the rows of a dialogue.

    @classmethod
    def decode(cls, data: bytes) -> "PromptRow":
        return cls(*decode_value(data))


class Prompts(StoredRows[PromptSummary]):
    files: ClassVar[dict[str, str]] = {
        "tokens.bin": "<u4",
        "lengths.bin": "<u4",
        "rows.bin": "u1",
        "sizes.bin": "<u4",
        LINES: "<u8",
    }
    summary_type = PromptSummary

    def __init__(self, folder: Path, summary: PromptSummary, digest: str) -> None:
        """The digest covers all columns, so that it does not change with the columns that the rewards read."""
        super().__init__(folder, summary, summary.digest or digest)

    @classmethod
    def migrate_summary(cls, old: dict[str, Any], folder: Path) -> dict[str, Any]:
        return {**old, "findings": old["dropped"]}

    def place(self, index: int, path: Path) -> Place | None:
        """Where a row is in the file. Version 1 did not store that."""
        if not (self.folder / LINES).exists():
            return None
        return Place(path, int(self._map(LINES)[index]), self.summary.line_unit)

    def tokens(self, index: int) -> list[int]:
        return list(self._map("tokens.bin")[self._span(index)].tolist())

    def row(self, index: int) -> bytes:
        """Returns a row as the bytes that `PromptRow.decode` takes."""
        return self._map("rows.bin")[self._bounds[index] : self._bounds[index + 1]].tobytes()

    @cached_property
    def _bounds(self) -> NDArray[np.int64]:
        return np.concatenate([[0], np.cumsum(self._map("sizes.bin"), dtype=np.int64)])


def prepare_prompts(
    path: Path,
    tokenizer: Any,
    options: DataOptions,
    cache_dir: Path,
    on_progress: Callable[[int], None],
    resuming: bool = False,
    columns: Set[str] | None = None,
    dialogue: DialogueKind = _ONE_TURN,
) -> Prompts:
    """As `prepare`, for prompts. One that is too long is never cut, since that would change the question.

    Beside each prompt and its answer it stores these `columns`, or with None, all. For a `dialogue`, a row also
    keeps its conversation, and with an environment its prompt may be empty or missing, since that can supply it.
    """
    summary = PromptSummary(options.limit, uses_fallback(tokenizer))
    rows = _as_stored(_scan(path, tokenizer, options, summary, on_progress, dialogue), summary, columns)
    inputs = ["prompts", fingerprint(tokenizer), *([repr(dialogue)] if any(dialogue) else [])]
    return load_or_write(Prompts, path, inputs, options, cache_dir, rows, summary, resuming, columns)


def inspect_prompts(
    path: Path, tokenizer: Any, options: DataOptions, limit: int, dialogue: DialogueKind = _ONE_TURN
) -> tuple[PromptSummary, list[tuple[list[int], PromptRow]]]:
    """Check a whole file as `prepare_prompts` does, store nothing, and give its first `limit` kept rows."""
    summary = PromptSummary(options.limit, uses_fallback(tokenizer))
    rows = enumerate(_as_stored(_scan(path, tokenizer, options, summary, lambda _: None, dialogue), summary, None))
    return summary, [(ids, PromptRow.decode(data.tobytes())) for index, (ids, _, data, *_) in rows if index < limit]


def _scan(
    path: Path,
    tokenizer: Any,
    options: DataOptions,
    summary: PromptSummary,
    on_progress: Callable[[int], None],
    dialogue: DialogueKind,
) -> _Scanned:
    schema, summary.line_unit, raw_rows = open_rows(
        path, options, prompt_schemas(options), needs_prompt=not dialogue.environment
    )
    chat, segments = ChatRenderer(tokenizer, options), SegmentTokenizer(tokenizer)
    summary.stop_ids = [chat.template.id_of(chat.template.stop)]
    if dialogue.tools:
        check_tools(tokenizer, chat)
    if any(dialogue):  # An environment may turn out to have tools.
        summary.stop_ids = list(dict.fromkeys([*summary.stop_ids, chat.template.id_of(chat.template.call_stop)]))
    columns, count = {schema.columns[0]: None}, 0
    while batch := list(itertools.islice(raw_rows, _BATCH_ROWS)):
        rendered = []
        for raw in batch:
            with summary.reading(raw.place):
                text, row, conversation = _render(raw, schema, chat, options, summary, dialogue.environment)
                rendered.append((raw, segments.chunks([Segment(text, False)]), row, conversation))
        segments.prefetch(chunks for _, chunks, *_ in rendered)
        for raw, chunks, row, conversation in rendered:
            ids, _, length, _ = segments.tokenize(chunks, options.limit)
            summary.longest = max(summary.longest, length)
            if length > len(ids):
                if options.max_length is None:
                    raise raw.place.error(
                        f"the prompt has {length:,} tokens, and the model has room for {options.limit:,} before "
                        "--max-new-tokens. Shorten or remove the row, or give --max-length to leave such rows out."
                    )
                summary.note("long", raw.place)
                continue
            summary.rows, summary.tokens = summary.rows + 1, summary.tokens + len(ids)
            summary.unanswered += row.answer is None
            summary.spellings |= raw.spellings
            columns |= dict.fromkeys(row.columns)
            if any(dialogue):
                # A template that writes today's date would give other tokens when the prompt is rendered again.
                fixed = ids if chat.template.knows("strftime_now") else None
                row = dataclasses.replace(row, dialogue=_encode([conversation, fixed], raw.place))
            yield ids, row, raw.place
        on_progress(count := count + len(batch))
    summary.columns = list(columns)
    if not summary.rows:
        fix = "Raise --max-length" if "long" in summary.findings else f"Check {schema.columns[0]}"
        raise DataError(f"{path} has no prompt to train on. {summary.warnings()[-1]} {fix}.")


def _render(
    raw: RawRow,
    schema: RowSchema,
    chat: ChatRenderer,
    options: DataOptions,
    summary: PromptSummary,
    has_environment: bool,
) -> tuple[str, PromptRow, Conversation]:
    """The text of a row's prompt, what rewards get, and the conversation that the text was rendered from."""
    used = raw.without(options.ignore_column)
    prompt = parse_prompt(for_dialogue(used, schema, options) if has_environment else used, schema, options)
    conversation = chat.without_dropped(prompt.conversation)
    if has_environment and all(turn.role == "assistant" for turn in conversation.turns):
        conversation = conversation.with_turns([Turn("user"), *conversation.turns])
    if not has_environment and all(turn.is_empty for turn in conversation.turns if turn.role in ("user", "tool")):
        raise RowLeftOut("empty")
    if schema.format == NO_PROMPT:
        summary.note("no_prompt", raw.place)
    text = chat.prompt(conversation)
    if conversation.tools and (stop_id := chat.template.id_of(chat.template.call_stop)) not in summary.stop_ids:
        summary.stop_ids.append(stop_id)
    if BREAK in text:
        summary.note("special_tokens", raw.place)
    try:
        answer = as_text(prompt.answer, "").strip() or None
    except RowError:  # It is not text, but perhaps a list of tests. A reward can still read its column.
        answer = None
    given = [*map(Turn.as_message, prompt.conversation.turns)] if prompt.text is None else prompt.text
    return text, PromptRow(given, answer, {name: value for name, value in raw.fields.items() if name}), conversation


def _as_stored(rows: _Scanned, summary: PromptSummary, kept: Set[str] | None) -> Iterator[tuple[Any, ...]]:
    """Yields each row's values with only the `kept` columns, and gives `summary` the digest of all the columns."""
    sums = {name: xxhash.xxh3_128() for name in Prompts.files}
    for ids, row, place in rows:
        values = _values(ids, row, place)
        for (name, dtype), value in zip(Prompts.files.items(), values, strict=True):
            sums[name].update(np.asarray(value, dtype).tobytes())
        if kept is not None:
            stored = {name: value for name, value in row.columns.items() if name in kept}
            values = _values(ids, dataclasses.replace(row, columns=stored), place)
        yield values
    summary.digest = digest_of({name: one.hexdigest() for name, one in sums.items()})


def _values(ids: list[int], row: PromptRow, place: Place) -> tuple[Any, ...]:
    """Returns a row's values for each of `Prompts.files`."""
    data = _encode([row.prompt, row.answer, row.columns, *([row.dialogue] if row.dialogue else [])], place)
    return ids, len(ids), np.frombuffer(data, np.uint8), len(data), place.line


def _encode(values: list[Any], place: Place) -> bytes:
    def convert(value: Any) -> Any:
        return float(value) if isinstance(value, float) else str(value)

    try:
        return encode_value(msgspec.to_builtins(values, builtin_types=[bytes], enc_hook=convert))
    except (DataError, TypeError, RecursionError) as error:
        raise place.error(f"a column cannot be given to rewards: {error}") from None
