"""Decide which columns hold a file's training data."""

import difflib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from shoal._base import join_first
from shoal._data.cell_values import RowError, decode_cell
from shoal._data.options import DataOptions
from shoal._data.parsing.messages import looks_like_messages
from shoal._data.readers import RawRow, column_key, read_raw_rows
from shoal.errors import DataError


class NoRowsError(DataError):
    """A file is empty, as one shard of several may be."""


@dataclass(frozen=True)
class RowSchema:
    """A row format and the columns that it needs: one, a prompt's and a completion's, or those of a preference pair."""

    format: str
    columns: tuple[str, ...]

    @property
    def is_conversation(self) -> bool:
        return self.format in ("messages", "sharegpt")

    def require(self, raw: RawRow, columns: Iterable[str]) -> None:
        for column in columns:
            if not raw.has(column):
                raise RowError(
                    f"the row has no {column!r}, only {_listed(raw)}. "
                    f"Every row needs the columns of the first: {' and '.join(map(repr, self.columns))}."
                )


# The first that fits wins. Text is last, since many files carry a rendered copy of their other columns.
_SCHEMAS = (
    RowSchema("messages", ("messages",)),
    RowSchema("sharegpt", ("conversations",)),
    RowSchema("messages", ("conversation",)),
    RowSchema("prompt-completion", ("prompt", "completion")),
    RowSchema("question-answer", ("question", "answer")),
    RowSchema("alpaca", ("instruction", "output")),
    RowSchema("alpaca", ("instruction", "response")),
    RowSchema("prompt-completion", ("prompt", "response")),
    RowSchema("question-answer", ("question", "response")),
    RowSchema("prompt-completion", ("input", "output")),
    RowSchema("prompt-completion", ("prompt", "chosen")),
    RowSchema("question-answer", ("question", "chosen")),
    RowSchema("alpaca", ("instruction", "chosen")),
    RowSchema("prompt-completion", ("input", "chosen")),
    RowSchema("prompt-completion", ("input.messages", "preferred_output")),
    RowSchema("messages", ("chosen",)),
    RowSchema("text", ("text",)),
    RowSchema("text", ("segments",)),
)
NO_PROMPT = "no-prompt"
"""The format of rows that hold only what an environment reads. Each counts as having an empty 'prompt'."""
_COLUMN_FLAGS = "--prompt-column and --completion-column, --messages-column or --text-column"


def open_rows(
    path: Path, options: DataOptions, schemas: list[RowSchema], needs_prompt: bool = True
) -> tuple[RowSchema, str, Iterator[RawRow]]:
    """Returns the first of `schemas` that fits a file's first row, the unit of its line numbers, and its rows.

    All rows must have that schema, so that a broken one is not read as another.
    """
    expected = {name for schema in schemas for column in schema.columns for name in (column, column.split(".")[0])}
    raw_rows = read_raw_rows(path, expected)
    if (first := next(raw_rows, None)) is None:
        raise NoRowsError(f"{path} has no rows. Give a file with at least one.")
    used = first.without(options.ignore_column)
    lacks_prompt = not needs_prompt and _lacks_prompt(used, options, schemas)
    # A JSON object that only wraps the array of rows reads as a file of one row, and is refused below.
    if lacks_prompt and ((second := list(islice(raw_rows, 1))) or not _may_wrap_rows(first)):
        answers = (column_key(options.completion_column),) if options.completion_column else ()
        schema = RowSchema(NO_PROMPT, ("prompt", *answers))
        if all(map(used.has, answers)):
            rest = (_without_prompt(raw, options, schemas) for raw in chain(second, raw_rows))
            return schema, first.place.unit, chain([first], rest)
    for schema in schemas:
        if all(map(used.has, schema.columns)):
            return schema, first.place.unit, chain([first], raw_rows)
    raise _no_schema_error(used, schemas)


def prompt_schemas(options: DataOptions) -> list[RowSchema]:
    """Returns the schemas for a file of prompts: the usual ones, and then each pair without its second column."""
    schemas = row_schemas(options)
    pairs = [schema for schema in schemas if len(schema.columns) == 2]
    if options.prompt_column is None and pairs:
        answers = (column_key(options.completion_column),) if options.completion_column else ()
        singles = [schema.columns[0] for schema in _SCHEMAS if answers and len(schema.columns) == 1]
        pairs += [RowSchema("prompt-completion", (name, *answers)) for name in ("problem", "query", *singles)]
    alone = pairs if options.completion_column else [RowSchema(schema.format, schema.columns[:1]) for schema in pairs]
    return sorted(dict.fromkeys([*schemas, *alone]), key=lambda schema: schema.format == "text")


def row_schemas(options: DataOptions) -> list[RowSchema]:
    allowed = options.allowed_formats()
    named_pair = (options.prompt_column, options.completion_column)
    schemas = []
    for schema in _SCHEMAS:
        named = named_pair if len(schema.columns) == 2 else (options.messages_column or options.text_column,)
        columns = tuple(column_key(name or usual) for name, usual in zip(named, schema.columns, strict=True))
        if schema.format in allowed and len(set(columns)) == len(columns):
            schemas.append(RowSchema(schema.format, columns))
    return schemas


def _lacks_prompt(raw: RawRow, options: DataOptions, schemas: list[RowSchema]) -> bool:
    """Whether no column of the row is a prompt, and no flag says that one should be."""
    if options.format != "auto" or options.prompt_column or options.messages_column or options.text_column:
        return False
    present = {schema.columns[0] for schema in schemas if raw.has(schema.columns[0])}
    # These two are prompts only in layouts for supervised training, and an environment may mean anything by them.
    return all(
        name in ("chosen", "segments") and not looks_like_messages(decode_cell(raw.get(name))) for name in present
    )


def _without_prompt(raw: RawRow, options: DataOptions, schemas: list[RowSchema]) -> RawRow:
    if not _lacks_prompt(raw.without(options.ignore_column), options, schemas):
        raise raw.place.error(
            f"the row has a prompt among {_listed(raw)}, and the first row has none. "
            "Give every row that column, which may be empty."
        )
    return raw


def _may_wrap_rows(raw: RawRow) -> bool:
    match list(raw.fields.values()):
        case [[dict(), *_]]:
            return True
    return False


def _no_schema_error(first: RawRow, candidates: list[RowSchema]) -> DataError:
    partly_there = [schema for schema in candidates if first.fields.keys() & schema.columns]
    wanted = dict.fromkeys(" and ".join(map(repr, schema.columns)) for schema in partly_there or candidates)
    problem = f"the row has {_listed(first)}, but needs {', or '.join(wanted)}."
    if any(len(schema.columns) == 3 for schema in candidates):
        return first.place.error(
            f"the row has {_listed(first)}, but a pair needs 'chosen' and 'rejected'. Name other columns with "
            "--chosen-column and --rejected-column, and the prompt's with --prompt-column or --messages-column."
        )
    missing = sorted({column for schema in candidates for column in schema.columns} - first.fields.keys())
    for name, value in first.fields.items():
        if looks_like_messages(value):
            return first.place.error(f"{problem} To train on {name!r}, give --messages-column {name}.")
        if isinstance(value, list) and len(first.fields) == 1:
            return first.place.error(f"{problem} If {name!r} holds the rows, save that array alone.")
        if near := difflib.get_close_matches(name, missing, n=1, cutoff=0.8):
            problem += f" Is {name!r} meant for {near[0]!r}?"
    return first.place.error(f"{problem} Name other columns with {_COLUMN_FLAGS}.")


def _listed(raw: RawRow) -> str:
    return join_first(20, [repr(name[:40]) for name in raw.fields]) or "no columns"
