"""Decide which columns hold a file's training data."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass

from shoal._data.options import DataOptions
from shoal._data.parsing.messages import looks_like_messages
from shoal._data.readers import Record, RowError, column_key
from shoal.errors import DataError


@dataclass(frozen=True)
class Shape:
    """A row format and the columns that it needs: one, or a prompt's and a completion's."""

    format: str
    columns: tuple[str, ...]

    @property
    def is_conversation(self) -> bool:
        return self.format in ("messages", "sharegpt")

    def require(self, record: Record, columns: Iterable[str]) -> None:
        for column in columns:
            if not record.has(column):
                raise RowError(
                    f"the row has no {column!r}, only {_listed(record)}. "
                    f"Every row needs the columns of the first: {' and '.join(map(repr, self.columns))}."
                )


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
    Shape("prompt-completion", ("prompt", "chosen")),
    Shape("question-answer", ("question", "chosen")),
    Shape("alpaca", ("instruction", "chosen")),
    Shape("prompt-completion", ("input", "chosen")),
    Shape("prompt-completion", ("input.messages", "preferred_output")),
    Shape("messages", ("chosen",)),
    Shape("text", ("text",)),
    Shape("text", ("segments",)),
)
_COLUMN_FLAGS = "--prompt-column and --completion-column, --messages-column or --text-column"


def detect_shape(first: Record, candidates: list[Shape]) -> Shape:
    """The shape of a file's first row. It holds for all rows, so that a broken one cannot pass as another."""
    for shape in candidates:
        if all(map(first.has, shape.columns)):
            return shape
    raise _no_shape(first, candidates)


def prompt_shapes(options: DataOptions) -> list[Shape]:
    """Where only prompts are needed: the usual shapes, and then those of pairs without their second column."""
    shapes = row_shapes(options)
    pairs = [shape for shape in shapes if len(shape.columns) == 2]
    if options.prompt_column is None and pairs:
        answers = (column_key(options.completion_column),) if options.completion_column else ()
        others = ("problem", "query", *(shape.columns[0] for shape in _SHAPES if answers and len(shape.columns) == 1))
        pairs += [Shape("prompt-completion", (name, *answers)) for name in others]
    alone = pairs if options.completion_column else [Shape(shape.format, shape.columns[:1]) for shape in pairs]
    return sorted(dict.fromkeys([*shapes, *alone]), key=lambda shape: shape.format == "text")


def row_shapes(options: DataOptions) -> list[Shape]:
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
