"""Tokenize a sequence one segment at a time.

A reply is tokenized apart from its prompt because inference does so: the prompt's tokens are fixed before the model
writes. A long text is tokenized in windows, since a tokenizer takes hundreds of bytes for each character.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from shoal._data.cell_values import RowError
from shoal._data.parsing import ANY_MARKER, BREAK, MASK_START

_WINDOW = 1 << 16
_LONGEST_TOKEN = 64
# Past a row's limit, this many characters are still tokenized to count what is lost. The rest is estimated.
_COUNTED = 1 << 18


class Segment(NamedTuple):
    """A stretch of rendered text, which may hold markers."""

    text: str
    trained: bool


class Chunk(NamedTuple):
    """A text that is tokenized alone, as the continuation of a text that ends with `after`."""

    text: str
    trained: bool
    after: str


class Tokens(NamedTuple):
    """The ids and targets up to a limit, and how many tokens and targets there are in all."""

    ids: list[int]
    targets: list[bool]
    length: int
    target_count: int


class SegmentTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._added = tuple(sorted((one for one in tokenizer.get_added_vocab() if one.strip()), key=len, reverse=True))
        self._ahead: dict[str, list[int]] = {}
        first, second = self._encode_all(["a", "b"])
        # SentencePiece puts a space before a text. After a newline it does not, and the newline joins nothing.
        self._neutral = "" if tokenizer.decode(first + second) == "ab" else "\n"
        self._context = functools.lru_cache(1024)(self._find_context)

    def chunks(self, segments: Iterable[Segment], after: str = "") -> list[Chunk]:
        """`after` is the end of the text that the segments follow, if they do not start the sequence."""
        chunks = []
        for text, trained in segments:
            try:
                text.encode()
            except UnicodeEncodeError as error:  # A JSON escape can leave half of a surrogate pair.
                raise RowError(
                    f"the text holds {text[error.start]!a}, which is half of a Unicode character. Remove that escape."
                ) from None
            is_masked = False
            for part in ANY_MARKER.split(text):
                if ANY_MARKER.fullmatch(part):
                    is_masked = is_masked if part == BREAK else part == MASK_START
                    continue
                for window in self._windows(part):
                    chunks.append(Chunk(window, trained and not is_masked, after))
                    after = window[-_LONGEST_TOKEN:]
        return chunks

    def prefetch(self, sequences: Iterable[Sequence[Chunk]]) -> None:
        """Tokenize the start of each of these in one call, which uses all the tokenizer's threads."""
        texts: dict[str, None] = {}
        for chunks in sequences:
            room = _WINDOW
            for chunk in chunks:
                if (room := room - len(chunk.text)) < 0:
                    break
                texts[self._context(chunk.after)[0] + chunk.text] = None
        self._ahead = dict(zip(texts, self._encode_all(list(texts)), strict=True)) if texts else {}

    def tokenize(self, chunks: Iterable[Chunk], limit: int | None) -> Tokens:
        ids: list[int] = []
        targets: list[bool] = []
        length = target_count = read = past_limit = 0
        for chunk in chunks:
            if past_limit > _COUNTED:
                count = len(chunk.text) * length // read
            else:
                count = len(new := self._ids(chunk))
                kept = new if limit is None else new[: limit - len(ids)]
                ids += kept
                targets += [chunk.trained] * len(kept)
                past_limit += len(chunk.text) if len(kept) < count else 0
            length, target_count, read = length + count, target_count + count * chunk.trained, read + len(chunk.text)
        return Tokens(ids, targets, length, target_count)

    def _ids(self, chunk: Chunk) -> list[int]:
        context, context_ids = self._context(chunk.after)
        ids = self._encode(context + chunk.text)
        if ids[: len(context_ids)] != context_ids:  # The context's whitespace merged with the chunk's.
            context, context_ids = self._context(" ")
            ids = self._encode(context + chunk.text)
        return ids[len(context_ids) :] if ids[: len(context_ids)] == context_ids else self._encode(chunk.text)

    def _find_context(self, after: str) -> tuple[str, list[int]]:
        """What to put before a chunk, so that it starts as it would in the whole text.

        If the chunk follows an added token, that token is used, since some swallow whitespace and some add a space.
        """
        body = after.rstrip()
        if body.endswith(self._added):
            context = next(token for token in self._added if body.endswith(token)) + after[len(body) :]
        else:
            context = self._neutral if after else ""
        return context, self._encode(context) if context else []

    def _windows(self, text: str) -> Iterator[str]:
        start = 0
        while len(text) - start > _WINDOW:
            yield text[start : (start := self._cut(text, start + _WINDOW))]
        if start < len(text):
            yield text[start:]

    def _cut(self, text: str, end: int) -> int:
        """A place before `end` where the tokenizer would split anyway: before a word's space, outside added tokens."""
        spaces = range(end, end - _WINDOW // 2, -1)
        cut = next((at for at in spaces if text[at] == " " and text[at - 1].isalnum()), end)
        for token in self._added:
            if 0 <= (found := text.find(token, cut - len(token) + 1, cut + len(token) - 1)) < cut:
                return found
        return cut

    def _encode(self, text: str) -> list[int]:
        return self._ahead[text] if text in self._ahead else self._encode_all([text])[0]

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        # The template writes its own BOS. `verbose` would warn of long rows, which are dealt with here.
        encoded = self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return list(encoded["input_ids"])
