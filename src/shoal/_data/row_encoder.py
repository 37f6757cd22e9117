"""Turns raw rows into token ids and targets, and cuts or splits those that are too long."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal._data.chat_templates import CannotRenderError, ChatRenderer
from shoal._data.options import DataOptions
from shoal._data.parsing import BREAK, MASK_END, Conversation, RowSchema, Turn, parse_row, split_reasoning, unmarked
from shoal._data.readers import Place, RawRow, RowError, well_formed
from shoal._data.segment_tokenizer import Chunk, Segment, SegmentTokenizer, Tokens
from shoal._data.summary import DataSummary
from shoal._data.tokenizer import adds_bos

# Large enough to keep the tokenizer's threads busy, and small enough to take little memory.
_BATCH_CHARACTERS = 1 << 18
_BATCH_ROWS = 1024
# Every chat template adds at least this much around a turn.
_FRAME_CHARACTERS, _FRAME_TOKENS = 8, 1
# Most text has fewer. A row with at most this many for each token of the limit is cheap enough to render whole.
_CHARACTERS_PER_TOKEN = 8


class Example(NamedTuple):
    """One sequence. `targets[i]` says that token i is predicted from those before it, so `targets[0]` is False."""

    input_ids: NDArray[np.int64]
    targets: NDArray[np.bool_]


@dataclass
class _Rendered:
    """A row as text that is ready to be tokenized.

    Attributes:
        unrendered: The tokens of the turns that lie wholly past the limit, and how many of them are targets.
    """

    place: Place
    sequences: list[list[Chunk]] = field(default_factory=list)
    stops: Collection[str] = ()
    unrendered: tuple[int, int] = (0, 0)


class Encoder:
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
            try:
                batch.append(row := self._render(raw))
            except RowError as error:
                raise raw.place.error(str(error)) from None
            characters += sum(len(chunk.text) for chunks in row.sequences for chunk in chunks)
            if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_ROWS:
                yield from self._encode_batch(batch)
                batch, characters = [], 0
        yield from self._encode_batch(batch)

    def _render(self, raw: RawRow) -> _Rendered:
        row, place = parse_row(raw.without(self._options.ignore_column), self._schema, self._options), raw.place
        self._summary.unread_columns += [name for name in row.unread if name not in self._summary.unread_columns]
        if row.body is None:
            self._summary.note("labelled_bad", place)
            return _Rendered(place)
        if row.is_preference:
            self._summary.note("preference", place)
        if isinstance(row.body, Conversation):
            return self._render_chat(place, row.body)
        if not unmarked(text := row.body).strip():
            self._summary.note("empty", place)
            return _Rendered(place)
        bos, eos = self._tokenizer.bos_token if self._adds_bos else "", self._tokenizer.eos_token or ""
        if eos and unmarked(text).rstrip().endswith(eos):
            text, eos = text.rstrip(), ""
        segments = [
            Segment("" if unmarked(text).startswith(bos) else bos, False),
            Segment(text, True),
            Segment(eos, not text.rstrip(" ").endswith(MASK_END)),
        ]
        return _Rendered(place, [self._chunks(segments)], [*filter(None, [self._tokenizer.eos_token])])

    def _render_chat(self, place: Place, conversation: Conversation) -> _Rendered:
        conversation = self._chat.without_dropped(conversation)
        # A greeting that opens a conversation answers no prompt, so it is context.
        turns = [turn if index else turn.replace(trained=False) for index, turn in enumerate(conversation.turns)]
        if not any(turn.is_trained for turn in turns):
            self._summary.note("empty", place)
            return _Rendered(place)
        kept, unrendered = self._within_limit(conversation.with_turns(turns))
        if not any(turn.is_trained for turn in kept.turns):
            return _Rendered(place, unrendered=unrendered)
        try:
            rendering = self._chat.render(kept)
        except CannotRenderError:
            if "rows" not in self._options.drop:
                raise
            self._summary.note("unfit", place)
            return _Rendered(place)
        if any(BREAK in segment.text for segments in rendering.sequences for segment in segments):
            self._summary.note("special_tokens", place)
        if any(turn.role == "user" and turn.is_empty for turn in turns):
            self._summary.note("empty_prompt", place)
        return _Rendered(place, [*map(self._chunks, rendering.sequences)], rendering.stops, unrendered)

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
            length += _FRAME_TOKENS + self._segments.tokenize(self._chunks([Segment(kept, False)]), 0).length
            characters += _FRAME_CHARACTERS + len(kept)
        return conversation, (0, 0)

    def _chunks(self, segments: list[Segment]) -> list[Chunk]:
        return self._segments.chunks(Segment(well_formed(text), trained) for text, trained in segments)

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
