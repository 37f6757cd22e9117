"""Reads the columns beside a row's main ones: its context, its earlier turns, its tools and its labels."""

import re
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

from shoal._data.cell_values import RowError, as_json, as_number, as_text, as_truth, decode_cell, is_blank
from shoal._data.options import DataOptions
from shoal._data.parsing.conversation import Conversation, Turn, paragraphs
from shoal._data.parsing.messages import link_results, looks_like_messages, read_text, read_tools, read_turns
from shoal._data.parsing.row_formats import RowSchema
from shoal._data.parsing.untrained_marks import read_marks
from shoal._data.readers import RawRow, column_key

SYSTEM_COLUMNS = ("system", "system_prompt", "system_message", "system_instruction", "instructions")
HISTORY_COLUMNS = ("history", "chat_history", "conversation_history")
CONTEXT_COLUMNS = ("instruction", "input", "context", "contexts", "passage", "passages", "document", "documents")
_LISTS = ("contexts", "passages", "documents")
_QUESTIONS = ("prompt", "question", "problem", "query")
_REASONING = ("reasoning", "reasoning_content", "thinking", "thought", "chain_of_thought", "cot", "complex_cot")
_REASONING_LEVELS = ("on", "off", "true", "false", "none", "low", "medium", "high")
_VARIABLES = ("enable_thinking", "reasoning_effort")
CHOICE_COLUMNS = ("choices", "options")
MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")
_TOKEN_MASKS = ("labels", "completion_mask", "assistant_masks", "loss_mask")
_PROSE_WORDS = 8
_COPY_CHARACTERS = 30


class Columns:
    """One row's columns. It remembers which were read, so that a column of text is never left out in silence."""

    def __init__(self, raw: RawRow, schema: RowSchema, options: DataOptions) -> None:
        self.raw, self._schema, self._options = raw, schema, options
        self._taken = {*schema.columns, *(column.partition(".")[0] for column in schema.columns)}
        self._drop_weights = "weights" in options.drop
        self.is_bare = not schema.is_conversation and not looks_like_messages(decode_cell(raw.get(schema.columns[0])))
        """Whether the first column is a text, and not a list of messages."""

    def take(self, *names: str, as_written: bool = False) -> Iterator[tuple[str, Any]]:
        """Yields each of these columns that has a value and has not been read yet, and marks it as read."""
        for name in names:
            if name in self.raw.fields or "." in name:
                value = self.raw.get(name)
                is_text = as_written and isinstance(value, str) and value.strip()  # where "[]" is no empty list
                if name not in self._taken and (is_text or not is_blank(value)):
                    self._taken.add(name)
                    yield name, value

    def turns(self, value: Any, column: str) -> list[Turn]:
        return read_turns(value, repr(column), self._drop_weights)

    def is_labelled_bad(self) -> bool:
        """KTO's files mark bad answers with `label` or `kto_tag`. The marks of a turn also work on a row."""
        marks = dict(self.take("weight", "train", "training", "loss_weight", "masked"))
        # A column by one of these names is more often a measurement, or a mask for each token.
        doubtful = {name: self.raw.get(name) for name in ("loss", "mask", "loss_mask")}
        marks |= {name: value for name, value in doubtful.items() if as_truth(value) is not None}
        try:
            if read_marks(marks, "the row", self._drop_weights) is False:
                return True
        except RowError as error:
            raise RowError(f"{error} If the column means something else, name it in --ignore-column.") from None
        if self._schema.format == "text":  # where a label is a class
            return False
        for name, value in self.take("label", "kto_tag"):
            if name == "label" and as_truth(value) is None and as_number(value) == 0:
                raise RowError(
                    "'label' is 0, which may mark a bad answer or name a class. "
                    "Write false to leave the row out, or give --ignore-column label to train it."
                )
            if as_number(value) == 0:
                return True
        return False

    def refuse_token_masks(self) -> None:
        for name, value in self.take(*_TOKEN_MASKS):
            if isinstance(mask := decode_cell(value), list) and (name != "labels" or -100 in mask):
                raise RowError(
                    f"{name!r} masks tokens, and Shoal makes its own tokens from the text. Mark the text with "
                    f"'segments', or give --ignore-column {name} to train all of it."
                )

    def with_reasoning(self, answer: Turn) -> Turn:
        for _, value in self.take(*_REASONING):
            is_reasoning = isinstance(value, str) and column_key(value) not in _REASONING_LEVELS
            if is_reasoning and not _repeats(value, [answer.content, answer.reasoning]):
                answer = answer.replace(reasoning=paragraphs(answer.reasoning, value))
        return answer

    def conversation(self, turns: Sequence[Turn]) -> Conversation:
        """The turns of the main columns, with all that the other columns add."""
        for name, _ in self.take(*MEDIA_COLUMNS):
            raise RowError(
                f"{name!r} holds media, and Shoal trains on text alone. "
                f"Give --ignore-column {name} to train on the row without it."
            )
        turns, earlier = self._with_context(list(turns))
        self._refuse_unlisted_choices(turns)
        turns = self._with_system(self._with_history(turns, earlier))
        variables = self._variables()
        tools = self._tools([variables.pop("tools", None), *(turn.extra.get("tools") for turn in turns)])
        turns = [
            turn.replace(extra={k: v for k, v in turn.extra.items() if k != "tools"}) if turn.extra else turn
            for turn in turns
        ]
        return Conversation(tuple(link_results(turns)), tools, variables)

    def unread_prose(self, texts: Sequence[str]) -> list[str]:
        """The columns that were not read, and hold sentences which are neither in `texts` nor a copy of them."""
        read = {column.partition(".")[0] for column in self._taken} | self._taken
        return [
            name
            for name, value in self.raw.fields.items()
            if name
            and name not in read
            and isinstance(value, str)
            and len(value.split(maxsplit=_PROSE_WORDS)) > _PROSE_WORDS
            and not any(value.strip() in text for text in texts)
            and not all(text.strip() in value for text in texts)
        ]

    def _with_context(self, turns: list[Turn]) -> tuple[list[Turn], list[Turn]]:
        """The turns with the context in their first question, and any context that is a list of earlier turns."""
        named = [column_key(name) for name in self._options.context_column]
        self._schema.require(self.raw, named)
        first, contents = self._schema.columns[0], [turn.content for turn in turns]
        alpaca = self._schema.format == "alpaca" or first == "instruction"
        # Beside a column as general as these, one that is named as a question is part of the prompt.
        questions = _QUESTIONS if first in ("input", "instruction") and not self._options.prompt_column else ()
        passages: list[str] = []
        earlier: list[Turn] = []
        for name, value in self.take(*named, *questions, *CONTEXT_COLUMNS, as_written=self.is_bare):
            if name not in named and looks_like_messages(decode_cell(value)):
                earlier += self.turns(value, name)
                continue
            for text in _passages(decode_cell(value) if name in _LISTS else value, name):
                # Such a column is often the source that the prompt was written from, above all beside messages.
                is_copy = _repeats(text, contents) if self.is_bare else any(text.strip() in one for one in contents)
                if name in named or (alpaca and name == "input") or not is_copy:
                    passages.append(text)
        context = paragraphs(*passages)
        if context:
            if (index := next((i for i, turn in enumerate(turns) if turn.role == "user"), None)) is None:
                raise RowError("the row has a column of context, and no user's turn to put it in. Add one.")
            question = turns[index].content
            content = paragraphs(question, context) if alpaca else paragraphs(context, question)
            turns[index] = turns[index].replace(content=content)
        return turns, earlier

    def _refuse_unlisted_choices(self, turns: list[Turn]) -> None:
        for name, value in self.take(*CHOICE_COLUMNS):
            choices = decode_cell(value)
            texts = _strings(choices) if isinstance(choices, list | dict) else []
            patterns = (rf"(?<!\w){re.escape(text.strip())}(?!\w)" for text in texts)
            if not all(any(re.search(pattern, turn.content) for turn in turns) for pattern in patterns):
                raise RowError(
                    f"the prompt does not list the row's {name!r}, and there is no one way to number them. Write them "
                    f"into the prompt, or give --context-column {name} to add them as they are, or "
                    f"--ignore-column {name} to leave them out."
                )

    def _with_history(self, turns: list[Turn], earlier: list[Turn]) -> list[Turn]:
        history = [turn.replace(trained=bool(turn.trained)) for turn in earlier]
        for name, value in self.take(*HISTORY_COLUMNS):
            if looks_like_messages(value := decode_cell(value)):
                history += self.turns(value, name)
            elif is_pairs(value):
                for question, answer in value:
                    history += [Turn("user", as_text(question, repr(name))), Turn("assistant", as_text(answer, name))]
            else:
                raise RowError(
                    f"{name!r} must be a list of messages or of [question, answer] pairs, but is "
                    f"{reprlib.repr(value)}. Give --context-column {name} to add it to the prompt as it is, or "
                    f"--ignore-column {name} to leave it out."
                )
        start = next((index for index, turn in enumerate(turns) if turn.role != "system"), len(turns))
        if [turn.content for turn in turns[start : start + len(history)]] == [turn.content for turn in history]:
            return turns
        return [*turns[:start], *history, *turns[start:]]

    def _with_system(self, turns: list[Turn]) -> list[Turn]:
        own = [turn for turn in turns if turn.role in ("system", "developer")]
        texts = dict.fromkeys(read_text(value, repr(name)) for name, value in self.take(*SYSTEM_COLUMNS))
        if not (system := paragraphs(*(text for text in texts if not _repeats(text, [turn.content for turn in own])))):
            return turns
        if turns and turns[0].role == "system":
            return [turns[0].replace(content=paragraphs(system, turns[0].content)), *turns[1:]]
        return [Turn("system", system), *turns]

    def _tools(self, elsewhere: list[Any]) -> tuple[dict[str, Any], ...]:
        tools: tuple[dict[str, Any], ...] = ()
        given = [("tools", value) for value in elsewhere if not is_blank(value)]
        for name, value in (*given, *self.take("tools", "functions", "input.tools")):
            # Beside a pair of plain strings, a column of words by this name is a label.
            if not self.is_bare or "{" in str(value):
                tools += tuple(tool for tool in read_tools(value, repr(name)) if tool not in tools)
        return tools

    def _variables(self) -> dict[str, Any]:
        variables = {
            name: value if as_truth(value) is None else as_truth(value) for name, value in self.take(*_VARIABLES)
        }
        for name, value in self.take("chat_template_kwargs"):
            if not isinstance(given := decode_cell(value), dict):
                raise RowError(f'{name!r} must be an object such as {{"enable_thinking": false}}. Fix or remove it.')
            variables |= {str(key): item for key, item in given.items() if not is_blank(item)}
        return variables


def is_pairs(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value)


def _repeats(text: str, others: Sequence[str]) -> bool:
    """Whether `others` already hold the text. A short one could occur by chance, so it must be a whole line."""
    text = text.strip()
    if len(text) >= _COPY_CHARACTERS or "\n" in text:
        return any(text in other for other in others)
    return any(text == line.strip() for other in others for line in other.splitlines())


def _passages(value: Any, column: str) -> list[str]:
    """Each item of a list is a passage. Data with a structure is shown to the model as JSON."""
    items = value if isinstance(value, list) else [value]
    return [as_json(item) if isinstance(item, dict | list) else as_text(item, repr(column)) for item in items]


def _strings(value: Any) -> list[str]:
    if isinstance(value, list | dict):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _strings(item)]
    return [str(value)]
