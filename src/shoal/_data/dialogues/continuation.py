"""Finds the text that follows a model's reply: the end of its turn, the next turns, and the generation prompt.

The reply is rendered as a placeholder, and only what comes after that is kept. So nothing that the model wrote can
change the result, and it does not matter how the template rewrites earlier turns.
"""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from shoal._data.chat_templates import CannotRenderError, ChatTemplate
from shoal._data.parsing import Conversation, ToolCall, Turn, tracer

_REPLY, _NEXT = tracer(2000), 2001


class Continuation(NamedTuple):
    """The text after a reply, in three parts. Any text that a data file or an environment gave has markers."""

    lead: str  # What the template writes between a reply's text and `end`, such as a line break.
    end: str  # The token that ends the turn. With some templates, it is the one that opens the next turn.
    rest: str
    whole: str  # The rendering from which these were taken.
    history: Conversation  # The conversation with placeholders for the reply and the new turns.

    def after(self, written: str, last_token: str, stops: Sequence[str]) -> str:
        """What is still to be added to a reply whose text is `written`."""
        # A last turn may end with a token of its own, which then stands in for the one that ends an earlier turn.
        if last_token == self.end or (last_token in stops and self.end not in stops):
            return self.rest
        return ("" if written.endswith(self.lead) else self.lead) + self.end + self.rest


def continuation(
    template: ChatTemplate, history: Conversation, calls: Sequence[ToolCall], turns: Sequence[Turn]
) -> Continuation:
    """Raises CannotRenderError if the template cannot follow a reply that makes `calls` with all of `turns`."""
    if len(calls) > 1:
        with contextlib.suppress(CannotRenderError):
            return _continuation(template, history, calls, turns)
    # Some templates allow a turn only one call, and still write each of the results that follow it.
    return _continuation(template, history, calls[-1:], turns)


def _continuation(
    template: ChatTemplate, history: Conversation, calls: Sequence[ToolCall], turns: Sequence[Turn]
) -> Continuation:
    def reply(text: str) -> Turn:
        if not calls or not template.writes_calls:
            return Turn("assistant", text)
        placeholders = (ToolCall(one.name, {"x": text if one is calls[-1] else "x"}, one.id) for one in calls)
        return Turn("assistant", calls=tuple(placeholders))

    def extended(text: str, new: Sequence[Turn]) -> Conversation:
        return history.with_turns([*history.turns, reply(text), *new])

    marks = [tracer(_NEXT + index) for index in range(len(turns))]
    traced = [turn.replace(content=mark) for turn, mark in zip(turns, marks, strict=True)]
    trial = template.render(extended(_REPLY, traced), prompt=True).partition(_REPLY)[2]
    if not all(mark in trial for mark in marks):
        raise CannotRenderError(f"leaves out {'the result of a tool call' if calls else 'a turn after a reply'}")
    between = trial[: min(map(trial.find, marks))]
    tokens = template.tokens_in(between)
    stops = [token for token in tokens if token in (template.stop, template.call_stop)]
    # With no stop token there, the turn ends with the first token that frames turns, and not with a tag of the call.
    end = next(iter(stops or [token for token in tokens if token in template.turn_tokens]), "")
    if calls and not end:
        raise CannotRenderError("writes no token between a tool call and its result")
    lead = between.partition(end)[0] if end else ""

    whole = template.render(extended(_REPLY, turns), prompt=True)
    _, found, rest = whole.partition(_REPLY + lead + end)
    if not found:
        raise CannotRenderError("leaves out an assistant's turn")
    later = extended("x", [turn.replace(content="x") for turn in turns])
    return Continuation("" if calls else lead, end, rest, whole, later)
