"""Checks, tokenizes and stores a file of prompts. The answer and the columns that rewards read are stored with each."""

import itertools
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from shoal._base import decode_value, encode_value
from shoal._data.chat_templates import CannotRenderError, ChatRenderer
from shoal._data.options import DataOptions
from shoal._data.parsing import BREAK, RowSchema, as_message, parse_prompt, prompt_schemas
from shoal._data.readers import Place, RawRow, RowError, as_text, well_formed
from shoal._data.segment_tokenizer import Segment, SegmentTokenizer
from shoal._data.summary import Summary
from shoal._data.token_cache import LINES, RunningDigest, StoredRows
from shoal._data.tokenizer import fingerprint, uses_fallback
from shoal._data.training_rows import open_rows, store_file
from shoal.errors import DataError

_BATCH_ROWS = 64


@dataclass
class PromptSummary(Summary):
    """The counts for a file of prompts.

    Attributes:
        columns: The names of all the rows' columns. The first is the prompt's.
        spellings: How the file spells those names, where that differs.
        stop_ids: The tokens that end the assistant's reply under the chat template.
        unanswered: How many kept rows have no answer.
        digest: What the rows' digest would be if all their columns were stored.
    """

    columns: list[str] = field(default_factory=list)
    spellings: dict[str, str] = field(default_factory=dict)
    stop_ids: list[int] = field(default_factory=list)
    unanswered: int = 0
    digest: str = ""

    def warnings(self) -> list[str]:
        sentences = {
            "long": "Dropped {} whose prompt is too long: --max-length less --max-new-tokens leaves "
            f"{self.max_length or 0:,} tokens, and the longest has {self.longest:,}.",
            "empty": "Dropped {} whose prompt is empty.",
        }
        return self._describe(sentences)


@dataclass(frozen=True)
class PromptRow:
    """The part of a row that rewards get. `prompt` is a text or a list of messages, as in the file."""

    prompt: Any
    answer: str | None
    columns: dict[str, Any]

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
        return list(self._tokens[self._span(index)].tolist())

    def row(self, index: int) -> bytes:
        """Returns a row as the bytes that `PromptRow.decode` takes."""
        return self._rows[self._bounds[index] : self._bounds[index + 1]].tobytes()

    @cached_property
    def _rows(self) -> NDArray[np.uint8]:
        return self._map("rows.bin")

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
) -> Prompts:
    """As `prepare`, for prompts. One that is too long is never cut, since that would change the question.

    Beside each prompt and its answer it stores these `columns`, or with None, all.
    """
    summary = PromptSummary(options.limit, uses_fallback(tokenizer))
    rows, inputs = _scan(path, tokenizer, options, summary, on_progress, columns), ["prompts", fingerprint(tokenizer)]
    return store_file(Prompts, path, inputs, options, cache_dir, rows, summary, resuming, columns)


def inspect_prompts(
    path: Path, tokenizer: Any, options: DataOptions, limit: int
) -> tuple[PromptSummary, list[tuple[list[int], PromptRow]]]:
    """Check a whole file as `prepare_prompts` does, store nothing, and give its first `limit` kept rows."""
    summary = PromptSummary(options.limit, uses_fallback(tokenizer))
    rows = enumerate(_scan(path, tokenizer, options, summary, lambda _: None, None))
    return summary, [(ids, PromptRow.decode(data.tobytes())) for index, (ids, _, data, *_) in rows if index < limit]


def _scan(
    path: Path,
    tokenizer: Any,
    options: DataOptions,
    summary: PromptSummary,
    on_progress: Callable[[int], None],
    kept: Set[str] | None,
) -> Iterator[tuple[Any, ...]]:
    schema, summary.line_unit, raw_rows = open_rows(path, options, prompt_schemas(options))
    chat, segments = ChatRenderer(tokenizer, options), SegmentTokenizer(tokenizer)
    summary.stop_ids = [chat.template.id_of(chat.template.stop)]
    columns, count, whole = {schema.columns[0]: None}, 0, RunningDigest(Prompts.files)
    while batch := list(itertools.islice(raw_rows, _BATCH_ROWS)):
        rendered = [(raw, *one) for raw in batch if (one := _render(raw, schema, chat, options, summary))]
        chunks = [segments.chunks([Segment(text, False)]) for _, text, _ in rendered]
        segments.prefetch(chunks)
        for (raw, _, row), prompt in zip(rendered, chunks, strict=True):
            ids, _, length, _ = segments.tokenize(prompt, options.limit)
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
            whole.add(values := _values(ids, row, raw.place))
            if kept is not None:
                stored = {name: value for name, value in row.columns.items() if name in kept}
                values = _values(ids, PromptRow(row.prompt, row.answer, stored), raw.place)
            yield values
        on_progress(count := count + len(batch))
    summary.columns, summary.digest = list(columns), whole.result()
    if not summary.rows:
        fix = "Raise --max-length" if "long" in summary.findings else f"Check {schema.columns[0]}"
        raise DataError(f"{path} has no prompt to train on. {summary.warnings()[-1]} {fix}.")


def _render(
    raw: RawRow, schema: RowSchema, chat: ChatRenderer, options: DataOptions, summary: PromptSummary
) -> tuple[str, PromptRow] | None:
    """The text of a row's prompt, and what rewards get. None if the row is left out."""
    try:
        prompt = parse_prompt(raw.without(options.ignore_column), schema, options)
        if prompt is None:
            summary.note("labelled_bad", raw.place)
            return None
        conversation = chat.without_dropped(prompt.conversation)
        if all(turn.is_empty for turn in conversation.turns if turn.role in ("user", "tool")):
            summary.note("empty", raw.place)
            return None
        text = well_formed(chat.prompt(conversation))
    except RowError as error:
        if not isinstance(error, CannotRenderError) or "rows" not in options.drop:
            raise raw.place.error(str(error)) from None
        summary.note("unfit", raw.place)
        return None
    if conversation.tools:
        stop_id = chat.template.id_of(chat.template.call_stop)
        summary.stop_ids += [stop_id] * (stop_id not in summary.stop_ids)
    if BREAK in text:
        summary.note("special_tokens", raw.place)
    given = [*map(as_message, prompt.conversation.turns)] if prompt.text is None else prompt.text
    columns = {name: value for name, value in raw.fields.items() if name}
    return text, PromptRow(given, _as_answer(prompt.answer), columns)


def _as_answer(value: Any) -> str | None:
    """Returns None for a value that is not text, such as a list of tests. A reward can still read its column."""
    try:
        return as_text(value, "").strip() or None
    except RowError:
        return None


def _values(ids: list[int], row: PromptRow, place: Place) -> tuple[Any, ...]:
    """Returns a row's values for each of `Prompts.files`."""
    data = _encode(row, place)
    return ids, len(ids), np.frombuffer(data, np.uint8), len(data), place.line


def _encode(row: PromptRow, place: Place) -> bytes:
    def convert(value: Any) -> Any:
        return float(value) if isinstance(value, float) else str(value)

    try:
        plain = msgspec.to_builtins([row.prompt, row.answer, row.columns], builtin_types=[bytes], enc_hook=convert)
        return encode_value(plain)
    except (DataError, TypeError, RecursionError) as error:
        raise place.error(f"a column cannot be given to rewards: {error}") from None
