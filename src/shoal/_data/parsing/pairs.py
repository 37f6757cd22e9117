"""Turns a raw row into a preference pair: two conversations, or two plain texts, that begin alike."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

from shoal._data.cell_values import RowError, RowLeftOut, as_number, as_text, decode_cell
from shoal._data.options import DataOptions
from shoal._data.parsing.conversation import Conversation
from shoal._data.parsing.messages import looks_like_messages, read_turns
from shoal._data.parsing.row_formats import RowSchema, row_schemas
from shoal._data.parsing.rows import parse_row
from shoal._data.parsing.text_markers import masked
from shoal._data.readers import RawRow, column_key

_ANSWERS = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_response", "rejected_response"),
    ("response", "rejected_response"),
    ("messages", "rejected_messages"),
    ("messages", "rejected_response"),
)
_THROUGH_ANSWER_LABEL = re.compile(r"(?is).+\b(?:assistant|response|answer) ?:")
_NO_PROMPT = "the two answers have no prompt. Name its column with --prompt-column."


class Pair(NamedTuple):
    chosen: Conversation | str
    rejected: Conversation | str
    prompt: str  # What the two have in common, in the form of `Conversation.content`.
    unread: Sequence[str] = ()  # The columns of prose that are part of neither.


def pair_schemas(options: DataOptions) -> list[RowSchema]:
    """Each has the columns of the prompt and of the two answers. If the answers hold the prompt, it has only theirs."""
    named = (options.chosen_column, options.rejected_column)
    answers = dict.fromkeys(
        tuple(column_key(name or usual) for name, usual in zip(named, pair, strict=True)) for pair in _ANSWERS
    )
    prompts = {one.columns[0]: one.format for one in reversed(row_schemas(options)) if one.format != "text"}
    order = dict.fromkeys(one.columns[0] for one in row_schemas(options) if one.format != "text")
    order = dict.fromkeys(sorted(order, key=lambda name: "." not in name))  # "input.messages" before "input"
    schemas = [RowSchema(prompts[name], (name, *pair)) for pair in answers for name in order if name not in pair]
    if not (options.prompt_column or options.messages_column):
        schemas += [RowSchema("messages", pair) for pair in answers]
    return schemas


def parse_pair(raw: RawRow, schema: RowSchema, options: DataOptions) -> Pair:
    schema.require(raw, schema.columns)
    *prompt, first, second = schema.columns
    values = raw.get(first), raw.get(second)
    for name, value in zip((first, second), values, strict=True):
        if value is None:
            as_text(value, repr(name))  # which raises
    others = raw.without([first, second, "chosen", "preferred_output"])
    if not prompt and not looks_like_messages(decode_cell(values[0])):
        # Two answers may begin alike by chance, while their prompt is in a column of another name.
        for name, value in others.fields.items():
            if isinstance(value, str) and as_number(value) is None and value.strip() not in str(values[0]):
                raise RowError(
                    f"{_NO_PROMPT} If {name!r} is not it, and the answers hold it, give --ignore-column {name}."
                )
        return _plain_pair(as_text(values[0], repr(first)), as_text(values[1], repr(second)), options)

    def beginning(value: Any) -> Any:
        """Without a prompt's column, a side has its own prompt, or else that of the first side."""
        if prompt:
            return raw.get(prompt[0])
        is_own = value is not values[0] and looks_like_messages(decode_cell(value))
        turns = read_turns(value, repr(second), "weights" in options.drop) if is_own else []
        return value if any(turn.role == "user" for turn in turns) else values[0]

    # Each side is read as a row that has only a chosen answer.
    is_conversation = schema.is_conversation or not prompt
    column = prompt[0] if prompt else "messages"
    side_schema = RowSchema(schema.format, (column,) if is_conversation else (column, "chosen"))
    side_options = dataclasses.replace(options, messages_column=None) if options.messages_column else options
    chosen, rejected = (
        parse_row(
            RawRow(raw.place, {**others.fields, column: beginning(value), "chosen": value}, raw.ambiguous),
            side_schema,
            side_options,
        )
        for value in values
    )
    assert isinstance(chosen.body, Conversation) and isinstance(rejected.body, Conversation)
    unread = [name for name in chosen.unread if name in rejected.unread]
    return _after_shared_turns(chosen.body, rejected.body, options)._replace(unread=unread)


def _after_shared_turns(chosen: Conversation, rejected: Conversation, options: DataOptions) -> Pair:
    """The turns that both have are the prompt. What the assistant says after those is compared."""
    contents = ([side.with_turns([turn]).content for turn in side.turns] for side in (chosen, rejected))
    pairs = list(itertools.zip_longest(*contents))
    if (shared := next((index for index, (one, other) in enumerate(pairs) if one != other), None)) is None:
        raise _tie(options)
    if any(turn.role != "assistant" for side in (chosen, rejected) for turn in side.turns[shared : shared + 1]):
        raise RowError(
            f"the two answers follow different prompts, which part at message {shared + 1}. "
            "A pair must answer one prompt. Fix or remove the row."
        )
    if all(turn.role == "assistant" for turn in chosen.turns[:shared]):
        raise RowError(_NO_PROMPT)

    def compared(side: Conversation) -> Conversation:
        return side.with_turns(turn.replace(trained=index >= shared) for index, turn in enumerate(side.turns))

    return Pair(compared(chosen), compared(rejected), chosen.with_turns(chosen.turns[:shared]).content)


def _plain_pair(chosen: str, rejected: str, options: DataOptions) -> Pair:
    """Two texts that each hold the prompt. It ends before the first word in which they differ."""
    if chosen.strip() == rejected.strip():
        raise _tie(options)
    words = re.match(r"(?s).*\S(?=\s)|[^\s]*$", commonprefix([chosen, rejected]))  # noqa: RUF071
    if not (prompt := words[0] if words else ""):
        raise RowError(_NO_PROMPT)
    # Words with which both answers begin are not compared, but they do not make it another prompt.
    asked = labelled[0] if (labelled := _THROUGH_ANSWER_LABEL.match(prompt)) else prompt
    return Pair(masked(prompt) + chosen[len(prompt) :], masked(prompt) + rejected[len(prompt) :], asked.strip())


def _tie(options: DataOptions) -> Exception:
    if "ties" in options.drop:
        return RowLeftOut("tie")
    return RowError(
        "the chosen and the rejected answer are equal, so the pair has nothing to teach. "
        "Fix or remove the row, or give --drop ties to leave such rows out."
    )
