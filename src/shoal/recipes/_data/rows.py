"""Decide which columns hold a file's training data, and turn each record into a conversation or a text."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from shoal.errors import DataError
from shoal.recipes._data.messages import (
    Message,
    RowError,
    as_dicts,
    as_messages,
    as_text,
    decode_cell,
    looks_like_messages,
)
from shoal.recipes._data.options import DataOptions
from shoal.recipes._data.record import Record, column_key


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Shape:
    """A row format and the columns that it needs: one, or a prompt's and a completion's."""

    format: str
    columns: tuple[str, ...]


# The first that fits wins. Text is last, since many files carry a rendered copy of their other columns.
_SHAPES = (
    Shape("messages", ("messages",)),
    Shape("sharegpt", ("conversations",)),
    Shape("messages", ("conversation",)),
    Shape("prompt-completion", ("prompt", "completion")),
    Shape("question-answer", ("question", "answer")),
    Shape("alpaca", ("instruction", "output")),
    Shape("alpaca", ("instruction", "response")),
    Shape("prompt-completion", ("prompt", "response")),
    Shape("question-answer", ("question", "response")),
    Shape("prompt-completion", ("input", "output")),
    Shape("text", ("text",)),
)
_COLUMN_FLAGS = "--prompt-column and --completion-column, --messages-column or --text-column"


def expected_columns(options: DataOptions) -> set[str]:
    return {column for shape in _candidates(options) for column in shape.columns}


def detect_shape(first: Record, options: DataOptions, candidates: list[Shape] | None = None) -> Shape:
    """The shape of a file's first row. It holds for all rows, so that a broken one cannot pass as another."""
    candidates = candidates or _candidates(options)
    for shape in candidates:
        if all(column in first.fields for column in shape.columns):
            return shape
    raise _no_shape(first, candidates)


def parse_row(record: Record, shape: Shape) -> Conversation | str:
    _require(record, shape, shape.columns)
    if shape.format == "text":
        return _text(record, shape.columns[0])
    if len(shape.columns) == 1:
        messages = as_messages(record.get(shape.columns[0]), repr(shape.columns[0]))
    else:
        messages = _pair(record, shape)
    return _conversation(record, shape, messages)


def prompt_shapes(options: DataOptions) -> list[Shape]:
    """Where only prompts are needed: the usual shapes, and then those of pairs without their second column."""
    shapes = _candidates(options)
    pairs = [shape for shape in shapes if len(shape.columns) == 2]
    if options.prompt_column is None and pairs:
        answers = (column_key(options.completion_column),) if options.completion_column else ()
        others = ("problem", "query", *(shape.columns[0] for shape in _SHAPES if answers and len(shape.columns) == 1))
        pairs += [Shape("prompt-completion", (name, *answers)) for name in others]
    alone = pairs if options.completion_column else [Shape(shape.format, shape.columns[:1]) for shape in pairs]
    return sorted(dict.fromkeys([*shapes, *alone]), key=lambda shape: shape.format == "text")


def parse_prompt(record: Record, shape: Shape) -> tuple[Conversation, str | None, Any]:
    """The turns before the answer, their text if the row gives a bare one, and the answer if it has one."""
    column, *others = shape.columns
    _require(record, shape, [column])
    answer = record.get(others[0]) if others else None
    if shape.format in ("messages", "sharegpt"):
        messages, text = as_messages(record.get(column), repr(column)), None
    else:
        messages = _question(record, shape)
        text = None if looks_like_messages(decode_cell(record.get(column))) else messages[0]["content"]
    if looks_like_messages(turns := decode_cell(answer)):
        answer = as_messages(turns, repr(others[0]))[-1]["content"]
    if messages and messages[-1]["role"] == "assistant":
        last = messages.pop()["content"]
        answer = last if answer is None else answer
    return _conversation(record, shape, messages), text, answer


def _require(record: Record, shape: Shape, columns: Iterable[str]) -> None:
    for column in columns:
        if column not in record.fields:
            raise RowError(
                f"the row has no {column!r}, only {_listed(record)}. "
                f"Every row needs the columns of the first: {' and '.join(map(repr, shape.columns))}."
            )


def _conversation(record: Record, shape: Shape, messages: list[Message]) -> Conversation:
    system = _optional_text(record, "system", shape)
    if system and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": system})
    # Beside a pair of plain strings, a column of this name is more likely a label than a list of schemas.
    has_turns = shape.format in ("messages", "sharegpt") or looks_like_messages(
        decode_cell(record.get(shape.columns[0]))
    )
    tools = record.get("tools") if has_turns else None
    return Conversation(messages, (as_dicts(tools, "'tools'") or None) if tools else None)


def _question(record: Record, shape: Shape) -> list[Message]:
    column = shape.columns[0]
    if looks_like_messages(prompt := decode_cell(record.get(column))):
        return as_messages(prompt, repr(column))
    parts = [_text(record, column)]
    if shape.format == "alpaca":
        parts.append(_optional_text(record, "input", shape) or _optional_text(record, "context", shape))
    return [{"role": "user", "content": "\n\n".join(part for part in parts if part)}]


def _pair(record: Record, shape: Shape) -> list[Message]:
    prompt_column, completion_column = shape.columns
    messages, completion = _question(record, shape), record.get(completion_column)
    if looks_like_messages(decode_cell(record.get(prompt_column))):
        # Only here: the answer to a plain prompt may well be JSON that is meant literally.
        completion = decode_cell(completion)
    if looks_like_messages(completion):
        return messages + as_messages(completion, repr(completion_column))
    return [*messages, {"role": "assistant", "content": _text(record, completion_column)}]


def _text(record: Record, column: str) -> str:
    return as_text(record.get(column), repr(column))


def _optional_text(record: Record, column: str, shape: Shape) -> str:
    value = record.get(column)
    is_nan = value != value
    if value is None or is_nan or column in shape.columns:
        return ""
    text = _text(record, column)
    return text if text.strip() else ""


def _candidates(options: DataOptions) -> list[Shape]:
    allowed = options.allowed_formats()
    named_pair = (options.prompt_column, options.completion_column)
    shapes = []
    for shape in _SHAPES:
        named = named_pair if len(shape.columns) == 2 else (options.messages_column or options.text_column,)
        columns = tuple(column_key(name or usual) for name, usual in zip(named, shape.columns, strict=True))
        if shape.format in allowed and len(set(columns)) == len(columns):
            shapes.append(Shape(shape.format, columns))
    return shapes


def _no_shape(first: Record, candidates: list[Shape]) -> DataError:
    partly_there = [shape for shape in candidates if first.fields.keys() & shape.columns]
    wanted = dict.fromkeys(" and ".join(map(repr, shape.columns)) for shape in partly_there or candidates)
    problem = f"the row has {_listed(first)}, but needs {', or '.join(wanted)}."
    missing = sorted({column for shape in candidates for column in shape.columns} - first.fields.keys())
    for name, value in first.fields.items():
        if looks_like_messages(value):
            return first.place.error(f"{problem} To train on {name!r}, give --messages-column {name}.")
        if isinstance(value, list) and len(first.fields) == 1:
            return first.place.error(f"{problem} If {name!r} holds the rows, save that array alone.")
        if near := difflib.get_close_matches(name, missing, n=1, cutoff=0.8):
            problem += f" Is {name!r} meant for {near[0]!r}?"
    return first.place.error(f"{problem} Name other columns with {_COLUMN_FLAGS}.")


def _listed(record: Record) -> str:
    names = [repr(name[:40]) for name in record.fields]
    if not names:
        return "no columns"
    return ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
