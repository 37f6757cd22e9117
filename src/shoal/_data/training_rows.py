"""Turns training rows into tokens and targets, and cuts or splits long ones. `prepare` stores them for a run."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from shoal._data import parsing
from shoal._data.cell_values import RowLeftOut
from shoal._data.chat_templates import ChatRenderer
from shoal._data.options import DataOptions
from shoal._data.parsing import BREAK, MASK_END, Conversation, RowSchema, Turn, split_reasoning, unmarked
from shoal._data.readers import Place, RawRow
from shoal._data.segment_tokenizer import Chunk, Segment, SegmentTokenizer, Tokens
from shoal._data.summary import DataSummary
from shoal._data.token_cache import Example, TokenizedRows, load_or_write
from shoal._data.tokenizer import adds_bos, fingerprint, uses_fallback
from shoal.errors import DataError

_PROGRESS_ROWS = 256
# Large enough to keep the tokenizer's threads busy, and small enough to take little memory.
_BATCH_CHARACTERS = 1 << 18
_BATCH_ROWS = 1024
# Every chat template adds at least this much around a turn.
_FRAME_CHARACTERS, _FRAME_TOKENS = 8, 1
# Most text has fewer. A row with at most this many for each token of the limit is cheap enough to render whole.
_CHARACTERS_PER_TOKEN = 8


@dataclass(frozen=True)
class RowView:
    """A sequence as the model sees it. Its `segments` are (text, trained) in order."""

    line: int
    input_ids: list[int]
    segments: list[tuple[str, bool]]


def prepare(
    path: Path,
    tokenizer: Any,
    options: DataOptions,
    cache_dir: Path,
    on_progress: Callable[[int], None] = lambda _: None,
    resuming: bool = False,
) -> TokenizedRows:
    """Check and tokenize a file into `cache_dir`, or reuse what an equal call left there.

    Args:
        cache_dir: A folder for this file alone. Its other entries stay until `evict_others`.
        on_progress: Called now and then with the number of rows read so far; never when the cache is reused.
        resuming: Also reuse what an earlier version of Shoal made of the same file, tokenizer and options.

    Raises:
        DataError: The file cannot be read, a row is broken, or no row has anything to train.
        RunDirectoryError: The cache cannot be written.
    """
    summary = DataSummary()
    rows = ((ids, targets, len(ids)) for _, (ids, targets) in _scan(path, tokenizer, options, summary, on_progress))
    return load_or_write(TokenizedRows, path, [fingerprint(tokenizer)], options, cache_dir, rows, summary, resuming)


def inspect(path: Path, tokenizer: Any, options: DataOptions, limit: int) -> tuple[DataSummary, list[RowView]]:
    """Check a whole file as `prepare` does, store nothing, and show its first `limit` sequences."""
    summary = DataSummary()
    scan = enumerate(_scan(path, tokenizer, options, summary, lambda _: None))
    return summary, [_view(line, example, tokenizer) for index, (line, example) in scan if index < limit]


def _scan(
    path: Path, tokenizer: Any, options: DataOptions, summary: DataSummary, on_progress: Callable[[int], None]
) -> Iterator[tuple[int, Example]]:
    """One pass over a file, which yields each sequence with its row's line."""
    schema, summary.line_unit, raw_rows = parsing.open_rows(path, options, parsing.row_schemas(options))
    summary.format, summary.columns, summary.max_length = schema.format, schema.columns, options.limit
    summary.fallback_template = schema.format != "text" and uses_fallback(tokenizer)
    count = 0
    for count, (place, examples) in enumerate(_Encoder(tokenizer, schema, options, summary).encode(raw_rows), 1):
        yield from ((place.line, example) for example in examples)
        if count % _PROGRESS_ROWS == 0:
            on_progress(count)
    on_progress(count)
    if not summary.rows:
        fix = "Raise --max-length" if summary.lost_target_tokens else f"Check {' and '.join(schema.columns)}"
        why = " ".join(warning for warning in summary.warnings() if warning.startswith("Dropped"))
        raise DataError(f"{path} has no row with anything to train. {why} {fix}.")


def _view(line: int, example: Example, tokenizer: Any) -> RowView:
    ids: list[int] = example.input_ids.tolist()
    segments, end, shown = [], 0, 0
    for trained, run in groupby(example.targets.tolist()):
        end += len(list(run))
        # Decoded alone, a segment would lose its leading space under a SentencePiece tokenizer.
        text = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        if end < len(ids):
            text = text.rstrip("\ufffd")  # The first bytes of a character that the next segment completes.
        segments.append((text[shown:], trained))
        shown = len(text)
    return RowView(line, ids, segments)


@dataclass
class _Rendered:
    """A row as text that is ready to be tokenized."""

    place: Place
    sequences: list[list[Chunk]] = field(default_factory=list)
    stops: Collection[str] = ()
    unrendered: tuple[int, int] = (0, 0)  # The tokens, and the targets, of the turns that lie wholly past the limit.


class _Encoder:
    """Turns rows into examples, and counts in `summary` what becomes of each."""

    def __init__(self, tokenizer: Any, schema: RowSchema, options: DataOptions, summary: DataSummary) -> None:
        self._tokenizer, self._schema, self._options, self._summary = tokenizer, schema, options, summary
        self._segments = SegmentTokenizer(tokenizer)
        self._adds_bos = adds_bos(tokenizer)

    @cached_property
    def _chat(self) -> ChatRenderer:
        return ChatRenderer(self._tokenizer, self._options)

    def encode(self, raw_rows: Iterable[RawRow]) -> Iterator[tuple[Place, list[Example]]]:
        """Yields each row's place and its examples. A row that is left out has none."""
        batch, characters = [], 0
        for raw in raw_rows:
            row = _Rendered(raw.place)
            with self._summary.reading(raw.place):
                row = self._render(raw)
            batch.append(row)
            characters += sum(len(chunk.text) for chunks in row.sequences for chunk in chunks)
            if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_ROWS:
                yield from self._encode_batch(batch)
                batch, characters = [], 0
        yield from self._encode_batch(batch)

    def _render(self, raw: RawRow) -> _Rendered:
        row, place = parsing.parse_row(raw.without(self._options.ignore_column), self._schema, self._options), raw.place
        self._summary.unread_columns += [name for name in row.unread if name not in self._summary.unread_columns]
        if row.is_preference:
            self._summary.note("preference", place)
        if isinstance(row.body, Conversation):
            return self._render_chat(place, row.body)
        if not unmarked(text := row.body).strip():
            raise RowLeftOut("empty")
        bos, eos = self._tokenizer.bos_token if self._adds_bos else "", self._tokenizer.eos_token or ""
        if eos and unmarked(text).rstrip().endswith(eos):
            text, eos = text.rstrip(), ""
        segments = [
            Segment("" if unmarked(text).startswith(bos) else bos, False),
            Segment(text, True),
            Segment(eos, not text.rstrip(" ").endswith(MASK_END)),
        ]
        return _Rendered(place, [self._segments.chunks(segments)], [*filter(None, [self._tokenizer.eos_token])])

    def _render_chat(self, place: Place, conversation: Conversation) -> _Rendered:
        conversation = self._chat.without_dropped(conversation)
        # A greeting that opens a conversation answers no prompt, so it is context.
        turns = [turn if index else turn.replace(trained=False) for index, turn in enumerate(conversation.turns)]
        if not any(turn.is_trained for turn in turns):
            raise RowLeftOut("empty")
        kept, unrendered = self._within_limit(conversation.with_turns(turns))
        if not any(turn.is_trained for turn in kept.turns):
            return _Rendered(place, unrendered=unrendered)
        sequences, stops = self._chat.render(kept)
        if any(BREAK in segment.text for segments in sequences for segment in segments):
            self._summary.note("special_tokens", place)
        if any(turn.role == "user" and turn.is_empty for turn in turns):
            self._summary.note("empty_prompt", place)
        return _Rendered(place, [*map(self._segments.chunks, sequences)], stops, unrendered)

    def _within_limit(self, conversation: Conversation) -> tuple[Conversation, tuple[int, int]]:
        """Leave off the turns that start past the limit, since rendering costs the square of their number."""
        turns, limit = conversation.turns, self._options.limit
        if limit is None or sum(_characters(turn) for turn in turns) <= _CHARACTERS_PER_TOKEN * limit:
            return conversation, (0, 0)
        length = characters = 0
        for index, turn in enumerate(turns):
            if length > limit:  # What is lost is estimated from what came before.
                rest = [((_characters(one) + len(one.reasoning)) * length // characters, one) for one in turns[index:]]
                targets = sum(size + 1 for size, one in rest if one.is_trained)
                unrendered = (length + sum(size for size, _ in rest), targets) if targets else (0, 0)
                return conversation.with_turns(turns[:index]), unrendered
            # A template may leave the reasoning of earlier turns out of a prompt, and the text beside their calls.
            kept = _calls_as_text(turn) or split_reasoning(turn, self._chat.template.own_tags).content
            length += _FRAME_TOKENS + self._segments.tokenize(self._segments.chunks([Segment(kept, False)]), 0).length
            characters += _FRAME_CHARACTERS + len(kept)
        return conversation, (0, 0)

    def _encode_batch(self, batch: list[_Rendered]) -> Iterator[tuple[Place, list[Example]]]:
        self._segments.prefetch(chunks for row in batch for chunks in row.sequences)
        for row in batch:
            yield row.place, self._encode_row(row) if row.sequences or any(row.unrendered) else []

    def _encode_row(self, row: _Rendered) -> list[Example]:
        options, summary = self._options, self._summary
        splits = self._schema.format == "text" and (options.max_length is None or options.split_text)
        sequences = [self._segments.tokenize(chunks, None if splits else options.limit) for chunks in row.sequences]
        length = max([row.unrendered[0], *(tokens.length for tokens in sequences)])
        summary.longest = max(summary.longest, length)
        lost = row.unrendered[1] + sum(tokens.target_count - sum(tokens.targets) for tokens in sequences)
        if lost and options.max_length is None:
            raise row.place.error(
                f"the row has {length:,} tokens, and the model has {options.context:,} positions. Shorten or split "
                f"the row, or give --max-length {options.context} to cut off the end of such rows."
            )
        parts = [part for tokens in sequences for part in self._split(tokens)]
        examples = [example for ids, targets in parts if (example := _example(ids, targets))]
        summary.lost_target_tokens += lost
        if lost or not examples:
            summary.note(("truncated" if examples else "past_limit") if lost else "empty", row.place)
        if len(examples) > 1:
            summary.note("split", row.place)
        summary.rows += len(examples)
        summary.tokens += sum(len(example.input_ids) for example in examples)
        summary.target_tokens += sum(int(example.targets.sum()) for example in examples)
        summary.stop_ids = tuple(sorted({*summary.stop_ids, *self._tokenizer.convert_tokens_to_ids([*row.stops])}))
        return examples

    def _split(self, tokens: Tokens) -> Iterator[tuple[list[int], list[bool]]]:
        """Each later part opens with a BOS token, or else the token before it, so that its first token is trained."""
        size = self._options.limit or len(tokens.ids)
        yield tokens.ids[:size], tokens.targets[:size]
        for start in range(size, len(tokens.ids), max(size - 1, 1)):
            first, end = self._tokenizer.bos_token_id if self._adds_bos else tokens.ids[start - 1], start + size - 1
            yield [first, *tokens.ids[start:end]], [False, *tokens.targets[start:end]]


def _calls_as_text(turn: Turn) -> str:
    return " ".join(f"{call.name} {' '.join(map(str, call.arguments.values()))}" for call in turn.calls)


def _characters(turn: Turn) -> int:
    return _FRAME_CHARACTERS + len(turn.content) + len(_calls_as_text(turn))


def _example(ids: list[int], targets: list[bool]) -> Example | None:
    """The tokens after the last target teach nothing, and are left off."""
    mask = np.array(targets, np.bool_)
    mask[:1] = False
    if not mask.any():
        return None
    length = np.flatnonzero(mask)[-1] + 1
    return Example(np.array(ids[:length], np.int64), mask[:length])
