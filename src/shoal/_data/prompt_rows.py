"""Checks, tokenizes and stores a file of prompts. The answer and the columns that rewards read are stored with each."""

import dataclasses
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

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
from shoal._data.scanning import Arrays, Paths, content_key, scan
from shoal._data.segment_tokenizer import Segment, SegmentTokenizer
from shoal._data.selection import Selection
from shoal._data.stored_rows import KEYS, LINES, StoredRows
from shoal._data.summary import Summary
from shoal._data.token_cache import digest_of, load_or_write
from shoal._data.tokenizer import fingerprint, uses_fallback
from shoal.errors import DataError

_ALL_COLUMNS = "with all columns"  # the key of a batch's arrays as they would be if no column were left out


class DialogueKind(NamedTuple):
    """Who answers the model's turns. With neither, a prompt has one completion."""

    environment: bool = False
    tools: bool = False


_ONE_TURN = DialogueKind()
"""How an environment answers the model in episodes of several turns: as the user, or with the results of tools."""


@dataclass
class PromptSummary(Summary):
    """The counts for prompts."""

    columns: list[str] = field(default_factory=list)  # The names of all the rows' columns. The first is the prompt's.
    spellings: dict[str, str] = field(default_factory=dict)  # How the file spells those names, where that differs.
    stop_ids: list[int] = field(default_factory=list)  # The tokens that end a reply under the chat template.
    unanswered: int = 0  # How many kept rows have no answer.
    digest: str = ""  # What the rows' digest would be if all their columns were stored.

    def add(self, part: Self, file: str | None) -> None:
        super().add(part, file)
        self.columns = [*dict.fromkeys([*self.columns, *part.columns])]
        self.stop_ids = [*dict.fromkeys([*self.stop_ids, *part.stop_ids])]
        self.spellings |= part.spellings
        self.unanswered += part.unanswered

    def nothing_kept(self) -> str:
        fix = "Raise --max-length" if "long" in self.findings else f"Check {self.columns[0]}"
        why = " ".join(warning for warning in self.warnings() if warning.startswith("Dropped"))
        return f"no prompt to train on. {why} {fix}."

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
    files: ClassVar[dict[str, str]] = {"tokens.bin": "<u4", "lengths.bin": "<u4", "rows.bin": "u1", "sizes.bin": "<u4"}
    summary_type = PromptSummary

    def __init__(self, folder: Path, summary: PromptSummary, digest: str, selection: Selection | None = None) -> None:
        """The digest covers all columns, so that it does not change with the columns that the rewards read."""
        super().__init__(folder, summary, digest if selection else summary.digest or digest, selection)

    @classmethod
    def migrate_summary(cls, old: dict[str, Any], folder: Path) -> dict[str, Any]:
        return {**old, "findings": old["dropped"]}

    def tokens(self, index: int) -> list[int]:
        return list(self._map("tokens.bin")[self._span(index)].tolist())

    def row(self, index: int) -> bytes:
        """Returns a row as the bytes that `PromptRow.decode` takes."""
        start, end = self._row_bounds[(stored := self.stored_index(index)) : stored + 2]
        return self._map("rows.bin")[start:end].tobytes()

    @cached_property
    def _row_bounds(self) -> NDArray[np.int64]:
        return np.concatenate([[0], np.cumsum(self._map("sizes.bin"), dtype=np.int64)])


def prepare_prompts(
    paths: Paths,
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
    summary = PromptSummary(options.limit)
    batches = _with_digest(scan(paths, _Encoder(tokenizer, options, dialogue, columns), summary, on_progress), summary)
    inputs = ["prompts", fingerprint(tokenizer), *([repr(dialogue)] if any(dialogue) else [])]
    return load_or_write(Prompts, paths, inputs, options, cache_dir, batches, summary, resuming, columns)


def inspect_prompts(
    paths: Paths, tokenizer: Any, options: DataOptions, limit: int, dialogue: DialogueKind = _ONE_TURN
) -> tuple[PromptSummary, list[tuple[list[int], PromptRow]]]:
    """Check whole files as `prepare_prompts` does, store nothing, and give their first `limit` kept rows."""
    summary, rows = PromptSummary(options.limit), list[tuple[list[int], PromptRow]]()
    batches = scan(paths, _Encoder(tokenizer, options, dialogue, None), summary, lambda _: None)
    for batch in _with_digest(batches, summary):
        tokens = np.split(batch["tokens.bin"], np.cumsum(batch["lengths.bin"], dtype=int))[:-1]
        data = np.split(batch["rows.bin"], np.cumsum(batch["sizes.bin"], dtype=int))[:-1]
        shown = [*zip(tokens, data, strict=True)][: limit - len(rows)]
        rows += [(ids.tolist(), PromptRow.decode(row.tobytes())) for ids, row in shown]
    return summary, rows


def chat_prompter(tokenizer: Any, options: DataOptions) -> tuple[Callable[[list[dict[str, str]]], list[int]], int]:
    """A function that tokenizes messages as a row's prompt is tokenized, and the token that ends a reply."""
    chat, segments = ChatRenderer(tokenizer, options), SegmentTokenizer(tokenizer)

    def tokens(messages: list[dict[str, str]]) -> list[int]:
        try:
            text = chat.prompt(Conversation(tuple(Turn(one["role"], one["content"]) for one in messages)))
            return segments.tokenize(segments.chunks([Segment(text, False)]), None).ids
        except RowError as error:
            raise DataError(f"The message cannot be used: {error}") from None

    return tokens, chat.template.id_of(chat.template.stop)


class _Encoder:
    """It stores only the columns that are `kept`, or with None, all."""

    def __init__(self, tokenizer: Any, options: DataOptions, dialogue: DialogueKind, kept: Set[str] | None) -> None:
        self._tokenizer, self._options, self._dialogue, self._kept = tokenizer, options, dialogue, kept
        self._segments = SegmentTokenizer(tokenizer)

    @cached_property
    def _chat(self) -> ChatRenderer:
        chat = ChatRenderer(self._tokenizer, self._options)
        if self._dialogue.tools:
            check_tools(self._tokenizer, chat)
        return chat

    def open(self, path: Path) -> tuple[RowSchema, str, Iterator[RawRow]]:
        schemas = prompt_schemas(self._options)
        return open_rows(path, self._options, schemas, needs_prompt=not self._dialogue.environment)

    def encode(self, schema: RowSchema, rows: list[RawRow]) -> tuple[Arrays, PromptSummary]:
        summary = PromptSummary(fallback_template=uses_fallback(self._tokenizer), columns=[schema.columns[0]])
        template = self._chat.template
        stops = [template.stop, *[template.call_stop] * any(self._dialogue)]  # An environment may have tools too.
        summary.stop_ids = [*map(template.id_of, stops)]
        tokens, whole, stored, lines, keys = list[list[int]](), list[bytes](), list[bytes](), list[int](), list[int]()
        for ids, row, conversation, place in self._tokenized(schema, rows, summary):
            tokens.append(ids)
            whole.append(data := _row_bytes(row, place))
            if self._kept is not None:
                columns = {name: value for name, value in row.columns.items() if name in self._kept}
                data = _row_bytes(dataclasses.replace(row, columns=columns), place)
            stored.append(data)
            lines.append(place.line)
            # An environment may make another task of the same prompt, from any of the columns.
            task = repr(sorted(row.columns.items())) if self._dialogue.environment else ""
            keys.append(content_key(conversation.content + task))
        joined = np.fromiter((token for ids in tokens for token in ids), "<u4")
        summary.rows, summary.tokens = len(tokens), len(joined)
        arrays: Arrays = {"tokens.bin": joined, "lengths.bin": [*map(len, tokens)], LINES: lines, KEYS: keys}
        return arrays | _row_arrays(stored) | {_ALL_COLUMNS: _row_arrays(whole)}, summary

    def _tokenized(
        self, schema: RowSchema, rows: list[RawRow], summary: PromptSummary
    ) -> Iterator[tuple[list[int], PromptRow, Conversation, Place]]:
        chat, segments, options, rendered = self._chat, self._segments, self._options, []
        for raw in rows:
            with summary.reading(raw.place):
                text, row, conversation = _render(raw, schema, chat, options, summary, self._dialogue.environment)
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
            summary.unanswered += row.answer is None
            summary.spellings |= raw.spellings
            summary.columns = [*dict.fromkeys([*summary.columns, *row.columns])]
            if any(self._dialogue):
                # A template that writes today's date would give other tokens when the prompt is rendered again.
                fixed = ids if chat.template.knows("strftime_now") else None
                row = dataclasses.replace(row, dialogue=_encode([conversation, fixed], raw.place))
            yield ids, row, conversation, raw.place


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


def _with_digest(batches: Iterator[Arrays], summary: PromptSummary) -> Iterator[Arrays]:
    """Passes the batches on, and gives `summary` the digest of the rows with all their columns."""
    sums = {name: xxhash.xxh3_128() for name in Prompts.files}
    for batch in batches:
        whole = batch | batch[_ALL_COLUMNS]
        for name, dtype in Prompts.files.items():
            sums[name].update(np.asarray(whole[name], dtype).tobytes())
        yield batch
    summary.digest = digest_of(one.hexdigest() for one in sums.values())


def _row_arrays(rows: list[bytes]) -> Arrays:
    return {"rows.bin": np.frombuffer(b"".join(rows), np.uint8), "sizes.bin": [*map(len, rows)]}


def _row_bytes(row: PromptRow, place: Place) -> bytes:
    return _encode([row.prompt, row.answer, row.columns, *([row.dialogue] if row.dialogue else [])], place)


def _encode(values: list[Any], place: Place) -> bytes:
    def convert(value: Any) -> Any:
        return float(value) if isinstance(value, float) else str(value)

    try:
        return encode_value(msgspec.to_builtins(values, builtin_types=[bytes], enc_hook=convert))
    except (DataError, TypeError, RecursionError) as error:
        raise place.error(f"a column cannot be given to rewards: {error}") from None
