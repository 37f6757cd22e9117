"""Turns training rows and preference pairs into tokens and targets, and cuts or splits long ones."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from shoal._data import parsing
from shoal._data.cell_values import RowError, RowLeftOut
from shoal._data.chat_templates import ChatRenderer
from shoal._data.options import DataOptions
from shoal._data.parsing import BREAK, MASK_END, Conversation, RowSchema, Turn, split_reasoning, unmarked
from shoal._data.readers import Place, RawRow
from shoal._data.scanning import Arrays, Paths, content_key, scan
from shoal._data.segment_tokenizer import Chunk, Segment, SegmentTokenizer, Tokens
from shoal._data.stored_rows import KEYS, LINES, Example, Pairs, TokenizedRows
from shoal._data.summary import DataSummary
from shoal._data.token_cache import load_or_write
from shoal._data.tokenizer import adds_bos, fingerprint, uses_fallback

# Large enough to keep the tokenizer's threads busy, and small enough to take little memory.
_CHARACTERS_AT_ONCE = 1 << 18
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
    paths: Paths,
    tokenizer: Any,
    options: DataOptions,
    cache_dir: Path,
    on_progress: Callable[[int], None] = lambda _: None,
    resuming: bool = False,
    *,
    pairs: bool = False,
) -> TokenizedRows:
    """Check and tokenize files into `cache_dir`, or reuse what an equal call left there.

    Args:
        cache_dir: A folder for these files alone. Its other entries stay until `evict_others`.
        on_progress: Called now and then with the number of rows read so far; never when the cache is reused.
        resuming: Also reuse what an earlier version of Shoal made of the same file, tokenizer and options.
        pairs: Read preference pairs, and return `Pairs`.

    Raises:
        DataError: A file cannot be read, a row is broken, or no row has anything to train.
        RunDirectoryError: The cache cannot be written.
    """
    summary, inputs = DataSummary(options.limit), [*["pairs"] * pairs, fingerprint(tokenizer)]
    batches = scan(paths, (_PairEncoder if pairs else _Encoder)(tokenizer, options), summary, on_progress)
    kind = Pairs if pairs else TokenizedRows
    return load_or_write(kind, paths, inputs, options, cache_dir, batches, summary, resuming)


def inspect(
    paths: Paths, tokenizer: Any, options: DataOptions, limit: int, *, pairs: bool = False
) -> tuple[DataSummary, list[RowView]]:
    """Check whole files as `prepare` does, store nothing, and show the sequences of their first `limit` rows."""
    summary, views, each = DataSummary(options.limit), list[RowView](), 1 + pairs
    for batch in scan(paths, (_PairEncoder if pairs else _Encoder)(tokenizer, options), summary, lambda _: None):
        end = 0
        for index, length in enumerate(batch["lengths.bin"][: limit * each - len(views)]):
            span = slice(end, end := end + length)
            example = Example(batch["tokens.bin"][span], batch["targets.bin"][span])
            views.append(_view(batch[LINES][index // each], example, tokenizer))
    return summary, views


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
    """A row, or one side of a pair, as text that is ready to be tokenized."""

    place: Place
    sequences: list[list[Chunk]] = field(default_factory=list)
    stops: Collection[str] = ()
    unrendered: tuple[int, int] = (0, 0)  # The tokens, and the targets, of the turns that lie wholly past the limit.


class _Encoder:
    """Turns rows into examples, and counts what becomes of each."""

    def __init__(self, tokenizer: Any, options: DataOptions) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._segments = SegmentTokenizer(tokenizer)
        self._adds_bos = adds_bos(tokenizer)

    @cached_property
    def _chat(self) -> ChatRenderer:
        return ChatRenderer(self._tokenizer, self._options)

    def open(self, path: Path) -> tuple[RowSchema, str, Iterator[RawRow]]:
        return parsing.open_rows(path, self._options, parsing.row_schemas(self._options))

    def encode(self, schema: RowSchema, rows: list[RawRow]) -> tuple[Arrays, DataSummary]:
        self._summary = summary = DataSummary(format=schema.format, columns=schema.columns)
        self._stops = set[str]()
        examples, lines, keys = list[Example](), list[int](), list[int]()
        for content, sides in self._rendered(schema, rows):
            for row in self._kept(schema, sides):
                examples += row
                lines.append(sides[0].place.line)
                keys.append(content_key(content))
        tokens = np.concatenate([np.empty(0, np.int64), *(one.input_ids for one in examples)]).astype(np.uint32)
        targets = np.concatenate([np.empty(0, np.bool_), *(one.targets for one in examples)])
        summary.rows, summary.tokens, summary.target_tokens = len(lines), len(tokens), int(targets.sum())
        summary.stop_ids = tuple(self._tokenizer.convert_tokens_to_ids([*self._stops]))
        lengths = [len(one.input_ids) for one in examples]
        return {"tokens.bin": tokens, "targets.bin": targets, "lengths.bin": lengths, LINES: lines, KEYS: keys}, summary

    def _rendered(self, schema: RowSchema, rows: list[RawRow]) -> Iterator[tuple[str, list[_Rendered]]]:
        """Yields the content and the text of each row that is not left out, once that text has been prefetched."""
        ready, characters = list[tuple[str, list[_Rendered]]](), 0
        for count, raw in enumerate(rows, 1):
            with self._summary.reading(raw.place):
                ready.append(self._render_row(raw.without(self._options.ignore_column), schema))
                characters += sum(len(one.text) for side in ready[-1][1] for some in side.sequences for one in some)
            if characters >= _CHARACTERS_AT_ONCE or count == len(rows):
                self._segments.prefetch(chunks for _, sides in ready for side in sides for chunks in side.sequences)
                yield from ready
                ready, characters = [], 0

    def _render_row(self, raw: RawRow, schema: RowSchema) -> tuple[str, list[_Rendered]]:
        row = parsing.parse_row(raw, schema, self._options)
        self._note_unread(row.unread)
        if row.is_preference:
            self._summary.note("preference", raw.place)
        content = row.body.content if isinstance(row.body, Conversation) else unmarked(row.body).strip()
        return content, [self._render(raw.place, row.body)]

    def _note_unread(self, columns: Collection[str]) -> None:
        self._summary.unread_columns += [name for name in columns if name not in self._summary.unread_columns]

    def _render(self, place: Place, body: Conversation | str) -> _Rendered:
        if isinstance(body, Conversation):
            self._summary.fallback_template = uses_fallback(self._tokenizer)
            return self._render_chat(place, body)
        if not unmarked(text := body).strip():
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

    def _kept(self, schema: RowSchema, sides: list[_Rendered]) -> list[list[Example]]:
        """The rows that are stored for one row of the file, each as a list of its examples."""
        (row,), options = sides, self._options
        examples, lost = self._tokenize(row, schema.format == "text" and (not options.max_length or options.split_text))
        if lost or not examples:
            self._summary.note(("truncated" if examples else "past_limit") if lost else "empty", row.place)
        if len(examples) > 1:
            self._summary.note("split", row.place)
        return [[example] for example in examples]

    def _tokenize(self, row: _Rendered, splits: bool) -> tuple[list[Example], int]:
        """Also returns how many targets are lost to the limit."""
        options, summary = self._options, self._summary
        sequences = [self._segments.tokenize(chunks, None if splits else options.limit) for chunks in row.sequences]
        length = max([row.unrendered[0], *(tokens.length for tokens in sequences)])
        summary.longest = max(summary.longest, length)
        lost = row.unrendered[1] + sum(tokens.target_count - sum(tokens.targets) for tokens in sequences)
        if lost and options.max_length is None:
            raise row.place.error(
                f"the row has {length:,} tokens, and the model has {options.context:,} positions. Shorten or split "
                f"the row, or give --max-length {options.context} to cut off the end of such rows."
            )
        summary.lost_target_tokens += lost
        self._stops.update(row.stops)
        parts = (part for tokens in sequences for part in self._split(tokens))
        return [example for ids, targets in parts if (example := _example(ids, targets))], lost

    def _split(self, tokens: Tokens) -> Iterator[tuple[list[int], list[bool]]]:
        """Each later part opens with a BOS token, or else the token before it, so that its first token is trained."""
        size = self._options.limit or len(tokens.ids)
        yield tokens.ids[:size], tokens.targets[:size]
        for start in range(size, len(tokens.ids), max(size - 1, 1)):
            first, end = self._tokenizer.bos_token_id if self._adds_bos else tokens.ids[start - 1], start + size - 1
            yield [first, *tokens.ids[start:end]], [False, *tokens.targets[start:end]]


class _PairEncoder(_Encoder):
    """A pair's content is its prompt, so that no held-out prompt is trained on with other answers."""

    def open(self, path: Path) -> tuple[RowSchema, str, Iterator[RawRow]]:
        return parsing.open_rows(path, self._options, parsing.pair_schemas(self._options))

    def _render_row(self, raw: RawRow, schema: RowSchema) -> tuple[str, list[_Rendered]]:
        pair, findings = parsing.parse_pair(raw, schema, self._options), self._summary.findings
        self._note_unread(pair.unread)
        before = dict(findings)
        sides = [self._render(raw.place, body) for body in (pair.chosen, pair.rejected)]
        for kind, (count, lines) in findings.items():  # What both sides have counts once.
            if count - (was := before.get(kind, (0, []))[0]) == 2:
                findings[kind] = was + 1, lines[: was + 1]
        if any(len(side.sequences) > 1 for side in sides):
            if "rows" in self._options.drop:
                raise RowLeftOut("unfit")
            raise RowError(
                "an answer has several turns, and the model's chat template rewrites the earlier ones, so it cannot "
                "be scored as one sequence. Give --drop rows to leave such rows out."
            )
        return pair.prompt, sides

    def _kept(self, schema: RowSchema, sides: list[_Rendered]) -> list[list[Example]]:
        (chosen, lost), (rejected, also_lost) = (self._tokenize(side, splits=False) for side in sides)
        is_cut, place = bool(lost or also_lost), sides[0].place
        if not (chosen and rejected):
            self._summary.note("past_limit" if is_cut else "empty", place)
        elif is_cut and np.array_equal(chosen[0].input_ids, rejected[0].input_ids):
            self._summary.note("tie_within_limit", place)
        else:
            if is_cut:
                self._summary.note("truncated", place)
            return [chosen + rejected]
        return []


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
