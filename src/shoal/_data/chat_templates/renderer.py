"""Turn a conversation into the sequences that teach a model to write its replies.

Each trained turn is rendered as inference would see it: the generation prompt for the turns before it, and then the
reply through its stop token. Where the next prompt goes on from that text, the two share a sequence. Where the template
rewrites earlier turns, as those do that remove old reasoning, the next turn starts a sequence of its own.
"""

import dataclasses
import re
from collections.abc import Callable, Iterable
from itertools import combinations
from typing import Any, TypeVar

from shoal._base import THINK
from shoal._data.cell_values import RowError, RowLeftOut
from shoal._data.chat_templates.conversions import drop, variants
from shoal._data.chat_templates.omission_check import check_prompt
from shoal._data.chat_templates.replies import find_reply
from shoal._data.chat_templates.template import CannotRenderError, ChatTemplate, any_of
from shoal._data.options import DataOptions
from shoal._data.parsing import BREAK, Conversation, ToolCall, Turn, split_reasoning, tracer
from shoal._data.segment_tokenizer import Segment
from shoal.errors import ConfigError

_DROPPABLE_PARTS = {
    "context-reasoning": "the reasoning of turns that are not trained",
    "call-text": "the text beside tool calls",
    "reasoning": "reasoning",
    "tools": "tools, their calls and their results",
}
_Result = TypeVar("_Result")
Rendering = tuple[list[list[Segment]], set[str]]
"""A conversation's sequences, and the tokens that end its replies."""


class ChatRenderer:
    def __init__(self, tokenizer: Any, options: DataOptions) -> None:
        self.template = template = ChatTemplate(tokenizer)
        self._options, self._variables = options, options.variables
        if unknown := [name for name in self._variables if not template.knows(name)]:
            raise ConfigError(
                f"The chat template in use has no variable {unknown[0]!r}. "
                "Check its spelling in --template-variable, or leave it out."
            )
        self._own_end = re.compile(rf"(?:{any_of({template.stop, tokenizer.eos_token} - {None}).pattern})\s*\Z")
        self.as_text = _escaper(template.control_tokens)
        """Keeps a text from becoming control tokens, whatever --parse-special-tokens says of the data file."""
        # The assistant may write tokens of its own, such as <think>, but none that opens or ends a turn.
        self._escape = _escaper(()) if options.parse_special_tokens else self.as_text
        self._escape_reply = _escaper(() if options.parse_special_tokens else template.turn_tokens)
        self._escape_tags = _escaper([template.tags.opening, template.tags.closing])

    def without_dropped(self, conversation: Conversation) -> Conversation:
        return drop(conversation, self._options.drop, self.template.own_tags)

    def render(self, conversation: Conversation) -> Rendering:
        """A row that the template cannot express, even after conversions, is refused, or left out by `--drop rows`."""
        return self._render_or_explain(conversation, self._sequences)

    def prompt(self, conversation: Conversation) -> str:
        """The text from which the model writes. If the last turn is the assistant's, the model goes on from its end."""
        return self._render_or_explain(conversation, self._prompt)

    def fit_prompt(self, conversation: Conversation) -> tuple[Conversation, str]:
        """The conversation, escaped and converted as the template needs it, and the text that `prompt` gives."""
        return self._render_or_explain(conversation, lambda fitted: (fitted, self._prompt(fitted)))

    def _render_or_explain(self, conversation: Conversation, render: Callable[[Conversation], _Result]) -> _Result:
        try:
            return self._first_that_fits(conversation, render)
        except CannotRenderError as error:
            if "rows" in self._options.drop:
                raise RowLeftOut("unfit") from None
            problem = f"the model's chat template {error}."
        tags = self.template.own_tags
        present = [part for part in _DROPPABLE_PARTS if drop(conversation, [part], tags) != conversation]
        for parts in (chosen for count in (1, 2, 3) for chosen in combinations(present, count)):
            try:
                self._first_that_fits(drop(conversation, parts, tags), render)
            except CannotRenderError:
                continue
            flags = " ".join(f"--drop {part}" for part in parts)
            raise CannotRenderError(
                f"{problem} Use a model whose template can express the row, or give {flags} to train without "
                f"{' and '.join(_DROPPABLE_PARTS[part] for part in parts)}, or --drop rows to leave such rows out."
            )
        raise CannotRenderError(f"{problem} Fix the row, or give --drop rows to leave such rows out.")

    def _first_that_fits(self, conversation: Conversation, render: Callable[[Conversation], _Result]) -> _Result:
        for variant in variants(self._prepare(conversation)):
            try:
                return render(variant)
            except CannotRenderError as error:
                problem = error
        raise problem

    def _prepare(self, conversation: Conversation) -> Conversation:
        template = self.template
        for name, value in conversation.variables.items():
            if not template.knows(name) and name != "reasoning_effort" and not isinstance(value, bool):
                raise RowError(
                    f"'chat_template_kwargs' sets {name!r}, and the model's chat template has no such variable. "
                    "Remove it, or give --ignore-column chat_template_kwargs."
                )
        turns = [self._prepare_turn(turn) for turn in conversation.turns]
        reasons = any(turn.is_trained and split_reasoning(turn, template.own_tags).reasoning for turn in turns)
        given = {name: value for name, value in conversation.variables.items() if template.knows(name)}
        variables = {**self._variables, **_map_strings(self._escape, given)}
        if reasons and not template.thinking_on.keys() & variables.keys():
            variables |= template.thinking_on
        return Conversation(tuple(turns), tuple(_map_strings(self._escape, conversation.tools)), variables)

    def _prepare_turn(self, turn: Turn) -> Turn:
        template = self.template
        if turn.role != "assistant":
            role = "system" if turn.role == "developer" and not template.knows("developer") else turn.role
            content = turn.content
            if role == "tool" and "<tool_response>" in template.source:  # which would wrap it a second time
                wrapped = re.fullmatch(r"(?s)<tool_response>(.*)</tool_response>", content.strip())
                content = wrapped[1].strip() if wrapped else content
            return turn.replace(role=role, content=self._escape(content), extra=_map_strings(self._escape, turn.extra))
        split = split_reasoning(turn, template.own_tags)
        if template.own_tags and template.tags.closing in split.content:  # The answer only speaks of the tags.
            turn = split.replace(content=self._escape_tags(split.content))
        elif template.takes_reasoning or template.tags != THINK:
            turn = split
        return turn.replace(
            content=self._escape_reply(self._own_end.sub("", turn.content)),
            reasoning=self._escape_reply(turn.reasoning),
            calls=tuple(ToolCall(*_map_strings(self._escape, dataclasses.astuple(call))) for call in turn.calls),
            extra=_map_strings(self._escape, turn.extra),
        )

    def _sequences(self, conversation: Conversation) -> Rendering:
        sequences, stops, text, before = list[list[Segment]](), set[str](), "", None
        for index, turn in enumerate(conversation.turns):
            if not turn.is_trained:
                continue
            before = conversation.with_turns(conversation.turns[:index])
            prompt = self.template.render(before, prompt=True)
            reply, stop = self.template.close(find_reply(self.template, before, prompt, turn), bool(turn.calls))
            if not text or not prompt.startswith(text):
                sequences.append([])
                text = ""
            sequences[-1] += [Segment(prompt[len(text) :], False), Segment(reply, True)]
            stops.add(stop)
            text = prompt + reply
        if before is None:
            raise CannotRenderError("leaves nothing to train")
        check_prompt(self.template, before)
        return sequences, stops

    def _prompt(self, conversation: Conversation) -> str:
        turns, template = conversation.turns, self.template
        begun = turns[-1] if turns[-1].role == "assistant" else None
        before = conversation.with_turns(turns[:-1]) if begun else conversation
        prompt = template.render(before, prompt=True)
        check_prompt(template, before)
        if begun is None or begun.is_empty:
            return prompt
        if begun.calls:
            raise CannotRenderError("cannot go on from a tool call that has no result")
        opening = template.tags.opening
        if begun.content.lstrip().startswith(opening) and template.tags.closing not in begun.content:
            is_open = prompt.rstrip().endswith(opening)
            return prompt + (begun.content.partition(opening)[2].lstrip() if is_open else begun.content)
        end = tracer(9_999_999)
        reply = find_reply(template, before, prompt, begun.replace(content=begun.content + end))
        return prompt + reply.partition(end)[0]


def _escaper(tokens: Iterable[str]) -> Callable[[str], str]:
    """A function that keeps the spellings of these tokens from becoming the tokens."""
    pattern = any_of(token for token in tokens if len(token) > 1)
    first_character = re.compile(f"(?s)(?=(?:{pattern.pattern})).")
    return lambda text: first_character.sub(rf"\g<0>{BREAK}", text) if pattern.search(text) else text


def _map_strings(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {_map_strings(change, key): _map_strings(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(change, item) for item in value]
    return change(value) if isinstance(value, str) else value
