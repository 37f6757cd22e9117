"""Turn records into token ids and targets."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.recipes._data.chat import ChatRenderer, Rendering, Span, is_trained, shared_length
from shoal.recipes._data.messages import Message, RowError
from shoal.recipes._data.record import Place, Record
from shoal.recipes._data.rows import Conversation, Shape, parse_row
from shoal.recipes._data.tokenizer import adds_bos

# Large enough to keep the tokenizer's threads busy. Its output takes some 50 bytes for each character.
_BATCH_CHARACTERS = 1 << 18
_BATCH_ROWS = 1024


class Example(NamedTuple):
    """One row. `targets[i]` says that token i is predicted from those before it, so `targets[0]` is False."""

    input_ids: NDArray[np.int64]
    targets: NDArray[np.bool_]


@dataclass(frozen=True)
class EncodedRow:
    """A row's example, which is None if it has nothing to train, and what the summary needs to know."""

    place: Place
    example: Example | None
    full_length: int = 0
    truncated: bool = False
    stop_ids: frozenset[int] = frozenset()
    unclosed: bool = False
    spells_special_token: bool = False
    empty_prompt: bool = False


@dataclass(frozen=True)
class _Rendered:
    place: Place
    text: str
    chat: Rendering | None = None
    messages: Sequence[Message] = ()


class Encoder:
    def __init__(self, tokenizer: Any, shape: Shape, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._shape = shape
        self._max_length = max_length
        self._adds_bos = adds_bos(tokenizer)
        special = {id_: token.content for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._special_ids = frozenset(special)
        self._special = re.compile("|".join(map(re.escape, special.values())) or "(?!)")

    @cached_property
    def _chat(self) -> ChatRenderer:
        return ChatRenderer(self._tokenizer)

    def encode(self, records: Iterable[Record]) -> Iterator[EncodedRow]:
        batch, characters = [], 0
        for record in records:
            try:
                batch.append(self._render(record))
            except RowError as error:
                raise record.place.error(str(error)) from error.__cause__
            characters += len(batch[-1].text)
            if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_ROWS:
                yield from self._encode_batch(batch)
                batch, characters = [], 0
        if batch:
            yield from self._encode_batch(batch)

    def _render(self, record: Record) -> _Rendered:
        row = parse_row(record, self._shape)
        if isinstance(row, str):
            return _Rendered(record.place, well_formed(row) if row.strip() else "")
        if not any(map(is_trained, row.messages)):
            return _Rendered(record.place, "")
        if is_trained(row.messages[0]):
            row = _with_untrained_opening(row)
        chat = self._chat.render(row)
        return _Rendered(record.place, well_formed(chat.text), chat, row.messages)

    def _encode_batch(self, batch: list[_Rendered]) -> Iterator[EncodedRow]:
        encoded = self._tokenize([row.text for row in batch])
        for index, (row, ids) in enumerate(zip(batch, encoded["input_ids"], strict=True)):
            if not ids:
                yield EncodedRow(row.place, None)
            elif row.chat is None:
                yield self._encode_text(row, ids)
            else:
                offsets = encoded.encodings[index].offsets if self._tokenizer.is_fast else None
                try:
                    yield self._encode_chat(row, row.chat, ids, offsets)
                except RowError as error:
                    raise row.place.error(str(error)) from error.__cause__

    def _encode_text(self, row: _Rendered, ids: list[int]) -> EncodedRow:
        bos, eos = self._tokenizer.bos_token_id, self._tokenizer.eos_token_id
        if self._adds_bos and ids[0] != bos:
            ids.insert(0, bos)
        if eos is not None and ids[-1] != eos:
            ids.append(eos)
        example = self._example(ids, [(1, len(ids))])
        stop_ids = frozenset(() if eos is None else {eos})
        return EncodedRow(row.place, example, len(ids), len(ids) > self._max_length, stop_ids, eos is None)

    def _encode_chat(
        self, row: _Rendered, chat: Rendering, ids: list[int], offsets: list[tuple[int, int]] | None
    ) -> EncodedRow:
        turns, stop_ids, unclosed, length = [], set(), False, 0
        for span in self._chat.spans(chat):
            if length > self._max_length:
                length = len(ids)
                break
            first, length = self._by_offsets(span, offsets, ids) if offsets else self._by_prefixes(span, row.text, ids)
            turns.append((first, length))
            if span.closed:
                stop_ids.add(ids[length - 1])
            else:
                unclosed = True
        return EncodedRow(
            row.place,
            self._example(ids, turns),
            full_length=length,
            truncated=length > self._max_length,
            stop_ids=frozenset(stop_ids),
            unclosed=unclosed,
            spells_special_token=any(self._special.search(message["content"]) for message in row.messages),
            empty_prompt=any(m["role"] == "user" and not m["content"].strip() for m in row.messages),
        )

    def _example(self, ids: list[int], turns: list[tuple[int, int]]) -> Example | None:
        targets = np.zeros(min(len(ids), self._max_length), np.bool_)
        for first, end in turns:
            targets[max(first, 1) : end] = True
        if not targets.any():
            return None
        length = np.flatnonzero(targets)[-1] + 1
        return Example(np.array(ids[:length], np.int64), targets[:length])

    def _by_offsets(self, span: Span, offsets: list[tuple[int, int]], ids: list[int]) -> tuple[int, int]:
        """The range of the tokens that overlap a span."""
        first = bisect_right(offsets, span.start, key=itemgetter(1))
        # A role token may swallow the whitespace that the answer opens with, as Phi-3's do.
        if first < len(ids) and offsets[first][0] < span.start and ids[first] in self._special_ids:
            first += 1
        return first, bisect_left(offsets, span.end, key=itemgetter(0))

    def _by_prefixes(self, span: Span, text: str, ids: list[int]) -> tuple[int, int]:
        """The tokens of a span, for tokenizers written in Python, which give no offsets."""
        before, through = self._tokenize([text[: span.start], text[: span.end]])["input_ids"]
        return shared_length(before, ids), min(len(through), len(ids))

    def _tokenize(self, texts: list[str]) -> Any:
        # The template writes its own BOS. `verbose` would warn of long rows, which are cut and counted here.
        return self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)


def _with_untrained_opening(conversation: Conversation) -> Conversation:
    """A greeting that opens a conversation answers no prompt, so it is context and not a target."""
    opening, *rest = conversation.messages
    return Conversation([{**opening, "weight": 0}, *rest], conversation.tools)


def well_formed(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RowError(
            f"the text holds {text[error.start]!a}, which is half of a Unicode character. Remove that escape."
        ) from None
    return text
