"""Turns a raw row into a conversation, a plain text or a prompt."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from shoal._data.cell_values import RowError, RowLeftOut, as_dicts, as_number, as_text, as_truth, decode_cell
from shoal._data.options import DataOptions
from shoal._data.parsing.conversation import Conversation, Turn
from shoal._data.parsing.extra_columns import Columns
from shoal._data.parsing.messages import looks_like_messages
from shoal._data.parsing.row_formats import RowSchema
from shoal._data.parsing.text_markers import masked, unmarked
from shoal._data.parsing.untrained_marks import join_parts
from shoal._data.readers import RawRow

# These hold the right answer. A row's own completion may be any model's attempt.
_TRUE_ANSWERS = ("answer", "ground_truth", "reward_model.ground_truth")
ANSWER_COLUMNS = (*_TRUE_ANSWERS, "solution", "target", "label")
_REPLIES = ("completion", "response", "output", "answer")
_PREFERRED = ("chosen", "preferred_output")


class ParsedRow(NamedTuple):
    """A row for supervised training."""

    body: Conversation | str  # What is trained.
    is_preference: bool = False  # Whether it is the chosen one of two answers.
    unread: Sequence[str] = ()  # The columns of prose that are not part of it.


class Prompt(NamedTuple):
    """A row for sampling."""

    conversation: Conversation  # If its last turn is the assistant's, sampling goes on from that turn's text.
    text: str | None  # The user's turn, if the row gives a bare text and not messages.
    answer: Any


def parse_row(raw: RawRow, schema: RowSchema, options: DataOptions) -> ParsedRow:
    schema.require(raw, schema.columns)
    columns = Columns(raw, schema, options)
    if columns.is_labelled_bad():
        raise RowLeftOut("labelled_bad")
    if schema.format == "text":
        columns.refuse_token_masks()
        text = _plain_text(raw, schema.columns[0])
        return ParsedRow(text, unread=columns.unread_prose([text]))

    turns = _first_column(columns, schema)
    column, answer = _answer_column(columns, schema, options, turns)
    if column is not None:
        is_preference = column in _PREFERRED
        # The answer to a plain prompt may well be JSON that is meant as text.
        is_messages = looks_like_messages(answer if columns.is_bare and not is_preference else decode_cell(answer))
        reply = columns.turns(answer, column) if is_messages else [Turn("assistant", as_text(answer, repr(column)))]
        if is_preference:
            turns, reply = _shared_prompt(turns, reply, has_answer=schema.is_conversation)
        if is_preference or not schema.is_conversation:
            turns = [turn.replace(trained=bool(turn.trained)) for turn in turns]
        if reply and reply[-1].role == "assistant":
            reply[-1] = columns.with_reasoning(reply[-1])
        if turns and reply and turns[-1].role == reply[0].role == "assistant" and not turns[-1].calls:
            reply[0] = _after_prefill(turns.pop(), reply[0])
        turns += reply
    conversation = columns.conversation(turns)
    unread = columns.unread_prose([unmarked(turn.content) for turn in conversation.turns])
    return ParsedRow(conversation, column in _PREFERRED, [name for name in unread if name != "rejected"])


def parse_prompt(raw: RawRow, schema: RowSchema, options: DataOptions) -> Prompt:
    schema.require(raw, schema.columns[:1])
    columns = Columns(raw, schema, options)
    turns, last_turn = _first_column(columns, schema), None
    # A whole conversation ends with an answer. A prompt that ends with the assistant's turn begins one.
    if schema.is_conversation and turns and turns[-1].role == "assistant" and not turns[-1].extra.get("prefix"):
        last_turn = unmarked(turns.pop().content)

    names = schema.columns[1:]
    if not options.completion_column:
        names = (*_TRUE_ANSWERS, *names, *ANSWER_COLUMNS, *(_REPLIES if last_turn is None else ()))
    found = ((name, raw.get(name)) for name in names if name != schema.columns[0])
    column, answer = next(((name, value) for name, value in found if value not in (None, "")), ("", None))
    if looks_like_messages(decode_cell(answer)):
        answer = unmarked(columns.turns(answer, column)[-1].content)
    if last_turn is not None and column in ("", "label"):  # beside a conversation, a label rates it
        column, answer = "", last_turn
    with contextlib.suppress(RowError):  # A weight or a label that is no plain "no" is there for the rewards.
        if column != "label" and columns.is_labelled_bad():
            raise RowLeftOut("labelled_bad")

    conversation = columns.conversation(turns)
    conversation = conversation.with_turns(
        turn.replace(content=unmarked(turn.content), reasoning=unmarked(turn.reasoning), trained=False)
        for turn in conversation.turns
    )
    is_bare = columns.is_bare and not any(turn.role == "assistant" for turn in conversation.turns)
    return Prompt(conversation, conversation.turns[-1].content if is_bare else None, answer)


def _first_column(columns: Columns, schema: RowSchema) -> list[Turn]:
    column = schema.columns[0]
    value = columns.raw.get(column)
    if column == "chosen" and not looks_like_messages(decode_cell(value)):
        raise RowError(
            "'chosen' is plain text, and the row has no prompt. "
            "Name the prompt's column with --prompt-column, or give --text-column chosen to train all of it."
        )
    return [Turn("user", as_text(value, repr(column)))] if columns.is_bare else columns.turns(value, column)


def _answer_column(
    columns: Columns, schema: RowSchema, options: DataOptions, turns: list[Turn]
) -> tuple[str | None, Any]:
    """The name and value of the column that holds the reply, unless a conversation has it as its last turn."""
    if not schema.is_conversation or schema.columns[0] in _PREFERRED:
        return schema.columns[-1], columns.raw.get(schema.columns[-1])
    is_unanswered = bool(turns) and turns[-1].role != "assistant"
    preferred = _PREFERRED if is_unanswered or not options.messages_column else ()
    for name, value in columns.take(*preferred, *(_REPLIES if is_unanswered else ())):
        if as_truth(value) is None and (is_unanswered or isinstance(value, str | list | dict)):
            return name, value
    return None, None


def _shared_prompt(turns: list[Turn], chosen: list[Turn], has_answer: bool) -> tuple[list[Turn], list[Turn]]:
    """The prompt of a preference pair and the chosen reply. Some files repeat the prompt in `chosen`."""
    if has_answer and turns and turns[-1].role == "assistant":  # which is one of the two answers
        turns = turns[:-1]
    if next((turn.role for turn in chosen if turn.role != "system"), None) != "user":
        return turns, chosen
    end = 1 + max(index for index, turn in enumerate(chosen) if turn.role == "user")
    own = [turn for turn in turns if not any(turn.content.strip() in other.content for other in chosen)]
    return own + chosen[:end], chosen[end:]


def _after_prefill(prefill: Turn, reply: Turn) -> Turn:
    """A prompt that ends with the assistant's turn has begun the reply."""
    return reply.replace(
        content=join_parts([(prefill.content, prefill.trained), (reply.content, None)]),
        reasoning=join_parts([(prefill.reasoning, prefill.trained), (reply.reasoning, None)]),
    )


def _plain_text(raw: RawRow, column: str) -> str:
    """A string, or Axolotl's segments, each of which says whether it is trained."""
    value = raw.get(column)
    if column != "segments":
        return as_text(value, repr(column))
    parts = []
    for segment in as_dicts(value, repr(column)):
        if (label := as_number(segment.get("label"))) is None:
            raise RowError("each of 'segments' needs a text, and a label of true or false. Fix or remove the row.")
        parts.append((as_text(segment.get("text"), "the text of a segment"), bool(label)))
    return "".join(text if trained else masked(text) for text, trained in parts)
