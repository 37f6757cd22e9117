"""Files whose rows need only a prompt. Each is stored as its tokens, with its other columns beside them."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from shoal.errors import DataError
from shoal.queue import _objects
from shoal.recipes._data.chat import ChatRenderer
from shoal.recipes._data.encode import Encoder, well_formed
from shoal.recipes._data.messages import RowError, as_text
from shoal.recipes._data.options import DataOptions
from shoal.recipes._data.pipeline import store_file
from shoal.recipes._data.readers import read_records
from shoal.recipes._data.record import Place, Record
from shoal.recipes._data.rows import Shape, detect_shape, parse_prompt, prompt_shapes
from shoal.recipes._data.store import StoredRows
from shoal.recipes._data.summary import FALLBACK_WARNING, LINES_KEPT, count_rows, list_places
from shoal.recipes._data.tokenizer import fingerprint, uses_fallback

ANSWER_COLUMNS = ("answer", "solution", "ground_truth", "target", "label")
_BATCH_ROWS = 256


@dataclass
class PromptSummary:
    """
    Attributes:
        max_length: The limit on a prompt's tokens.
        columns: The names of all the rows' columns. The first is the prompt's.
        stop_ids: The tokens that end the assistant's turn under the chat template.
        longest: Tokens in the longest prompt, kept or not.
        dropped: How many rows had a prompt that was "long" or "empty", and where the first few are.
        unanswered: How many kept rows have no answer.
    """

    max_length: int
    fallback_template: bool
    line_unit: str = "line"
    columns: list[str] = field(default_factory=list)
    stop_ids: list[int] = field(default_factory=list)
    rows: int = 0
    tokens: int = 0
    longest: int = 0
    dropped: dict[str, tuple[int, list[int]]] = field(default_factory=dict)
    unanswered: int = 0

    def drop(self, why: str, place: Place) -> None:
        count, lines = self.dropped.get(why, (0, []))
        self.dropped[why] = count + 1, [*lines, place.line][:LINES_KEPT]

    def warnings(self) -> list[str]:
        causes = {
            "empty": "whose prompt is empty",
            "long": f"whose prompt is too long: --max-length less --max-new-tokens leaves {self.max_length:,} tokens, "
            f"and the longest has {self.longest:,}",
        }
        return [FALLBACK_WARNING] * self.fallback_template + [
            f"Dropped {count_rows(count)} ({list_places(self.line_unit, lines, count)}) {causes[why]}."
            for why, (count, lines) in self.dropped.items()
        ]


@dataclass(frozen=True)
class PromptRow:
    """What rewards are given of a row. `prompt` is a text or a list of messages, as in the file."""

    prompt: Any
    answer: str | None
    columns: dict[str, Any]

    @classmethod
    def decode(cls, data: bytes) -> "PromptRow":
        return cls(*_objects.decode(data))


class Prompts(StoredRows[PromptSummary]):
    files: ClassVar[dict[str, str]] = {"tokens.bin": "<u4", "lengths.bin": "<u4", "rows.bin": "u1", "sizes.bin": "<u4"}
    summary_type = PromptSummary

    def tokens(self, index: int) -> list[int]:
        return list(self._tokens[self._span(index)].tolist())

    def row(self, index: int) -> bytes:
        """For `PromptRow.decode`."""
        return self._rows[self._bounds[index] : self._bounds[index + 1]].tobytes()

    @cached_property
    def _rows(self) -> NDArray[np.uint8]:
        return self._map("rows.bin")

    @cached_property
    def _bounds(self) -> NDArray[np.int64]:
        return np.concatenate([[0], np.cumsum(self._map("sizes.bin"), dtype=np.int64)])


def prepare_prompts(
    path: Path, tokenizer: Any, options: DataOptions, cache_dir: Path, on_progress: Callable[[int], None]
) -> Prompts:
    """As `prepare`. A prompt of over `options.max_length` tokens is dropped, since a part of it asks something else."""
    summary = PromptSummary(options.max_length, uses_fallback(tokenizer))
    rows = _scan(path, tokenizer, options, summary, on_progress)
    return store_file(Prompts, path, ("prompts", fingerprint(tokenizer), options), cache_dir, rows, lambda: summary)


def inspect_prompts(
    path: Path, tokenizer: Any, options: DataOptions, limit: int
) -> tuple[PromptSummary, list[tuple[list[int], PromptRow]]]:
    """Check a whole file as `prepare_prompts` does, store nothing, and give its first `limit` kept rows."""
    summary = PromptSummary(options.max_length, uses_fallback(tokenizer))
    rows = enumerate(_scan(path, tokenizer, options, summary, lambda _: None))
    return summary, [(ids, PromptRow.decode(data.tobytes())) for index, (ids, _, data, _) in rows if index < limit]


def _scan(
    path: Path, tokenizer: Any, options: DataOptions, summary: PromptSummary, on_progress: Callable[[int], None]
) -> Iterator[tuple[Any, ...]]:
    shapes = prompt_shapes(options)
    records = read_records(path, {column for shape in shapes for column in shape.columns})
    if (first := next(records, None)) is None:
        raise DataError(f"{path} has no rows. Give a file with at least one.")
    shape, chat = detect_shape(first, options, shapes), ChatRenderer(tokenizer)
    summary.line_unit, summary.stop_ids = first.place.unit, _end_of_turn(tokenizer, first.place)
    records, columns, count = itertools.chain([first], records), {shape.columns[0]: None}, 0
    while batch := list(itertools.islice(records, _BATCH_ROWS)):
        texts, rows = zip(*(_render(record, shape, chat) for record in batch), strict=True)
        encoded = tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        for record, ids, row in zip(batch, encoded["input_ids"], rows, strict=True):
            summary.longest = max(summary.longest, len(ids))
            if not 0 < len(ids) <= options.max_length:
                summary.drop("long" if ids else "empty", record.place)
                continue
            summary.rows, summary.tokens = summary.rows + 1, summary.tokens + len(ids)
            summary.unanswered += row.answer is None
            columns |= dict.fromkeys(row.columns)
            data = _encode(row, record.place)
            yield ids, len(ids), np.frombuffer(data, np.uint8), len(data)
        on_progress(count := count + len(batch))
    summary.columns = list(columns)
    if not summary.rows:
        fix = "Raise --max-length" if "long" in summary.dropped else f"Check {shape.columns[0]}"
        raise DataError(f"{path} has no prompt to train on. {summary.warnings()[-1]} {fix}.")


def _render(record: Record, shape: Shape, chat: ChatRenderer) -> tuple[str, PromptRow]:
    try:
        conversation, text, answer = parse_prompt(record, shape)
        if answer is None:
            answer = next((value for name in ANSWER_COLUMNS if (value := record.get(name)) is not None), None)
        asked = any(turn["content"].strip() for turn in conversation.messages if turn["role"] != "system")
        rendered = well_formed(chat.prompt(conversation)) if asked else ""
    except RowError as error:
        raise record.place.error(str(error)) from error.__cause__
    columns = {name: value for name, value in record.fields.items() if name}
    return rendered, PromptRow(conversation.messages if text is None else text, _as_answer(answer), columns)


def _as_answer(value: Any) -> str | None:
    """What is no text, such as a list of tests, is left to rewards that read its column."""
    try:
        return as_text(value, "").strip() or None
    except RowError:
        return None


def _encode(row: PromptRow, place: Place) -> bytes:
    def convert(value: Any) -> Any:
        return float(value) if isinstance(value, float) else str(value)

    try:
        plain = msgspec.to_builtins([row.prompt, row.answer, row.columns], builtin_types=[bytes], enc_hook=convert)
        return _objects.encode(plain)
    except (DataError, TypeError, RecursionError) as error:
        raise place.error(f"a column cannot be given to rewards: {error}") from None


def _end_of_turn(tokenizer: Any, place: Place) -> list[int]:
    encoder = Encoder(tokenizer, Shape("prompt-completion", ("prompt", "completion")), 1 << 20)
    (row,) = encoder.encode([Record(place, {"prompt": "Q", "completion": "A"})])
    return sorted(row.stop_ids)
