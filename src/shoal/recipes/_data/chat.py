"""Render a conversation, and find the assistant's turns in the rendered text.

Searching for a message's text fails when templates trim it or another message repeats it. Comparing the
lengths of partial renderings fails when templates rewrite earlier turns. `{% generation %}` tags are rare,
and disagree about headers and trailing newlines. So the conversation is rendered again with a mark at the end
of each message's content, and the marks are trusted only if removing them restores the true rendering.

A turn starts where the generation prompt for the messages before it ends. It ends with the end-of-turn token
that follows its mark.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shoal.errors import ConfigError
from shoal.recipes._data.messages import Message, RowError
from shoal.recipes._data.rows import Conversation
from shoal.recipes._data.tokenizer import chat_template

# Digits pass through every filter that templates use, and no file holds these by chance.
_MARK_PREFIX = "907318264550192837"
_MARK = re.compile(_MARK_PREFIX + r"(\d{7})")
_PROMPT_ROLES = frozenset({"system", "developer", "user", "tool"})
# A template may look at how a content ends. If marks on all roles disturb it, marks on some may not.
_MARKED_ROLES = (_PROMPT_ROLES | {"assistant"}, {"assistant"}, _PROMPT_ROLES)
_UNFOUND = "Check the row against the model's chat template, or render it yourself and use --text-column."


class Span(NamedTuple):
    """The characters of one turn, and whether an end-of-turn token closes them."""

    start: int
    end: int
    closed: bool


@dataclass(frozen=True)
class Rendering:
    """A conversation's text, and by message index the position where each marked content ends."""

    text: str
    content_ends: dict[int, int]
    marked: Conversation


def is_trained(message: Message) -> bool:
    if message["role"] != "assistant" or message.get("weight") in (0, "0"):
        return False
    return bool(message["content"].strip() or message.get("tool_calls"))


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the common prefix."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


class ChatRenderer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._template = None if tokenizer.chat_template else chat_template(tokenizer)
        self._added_tokens = [token for token in tokenizer.get_added_vocab() if token.strip()]
        try:
            closers = self._learn_closers()
        except RowError as error:
            raise ConfigError(
                f"The chat template of {tokenizer.name_or_path} cannot render a plain conversation: {error}"
            ) from error
        self._closer = _any_of(closers, prefix=r"\s*")
        self._call_closer = _any_of(self._learn_call_closers(closers))

    def render(self, conversation: Conversation) -> Rendering:
        for roles in _MARKED_ROLES:
            text = self._apply(conversation)
            marked = _with_marks(conversation, roles)
            unmarked, content_ends = _without_marks(self._apply(marked))
            if unmarked == text:
                return Rendering(text, content_ends, marked)
        raise RowError(f"the assistant's turns cannot be found in the rendered text. {_UNFOUND}")

    def prompt(self, conversation: Conversation) -> str:
        """The text from which the model goes on to write the assistant's next turn."""
        return self._apply(conversation, add_generation_prompt=True)

    def spans(self, rendering: Rendering) -> Iterator[Span]:
        """The trained turns in order. Each costs a rendering, so they are found only on demand."""
        for index, message in enumerate(rendering.marked.messages):
            if is_trained(message):
                yield self._span(rendering, index, self._start(rendering, index))

    def _start(self, rendering: Rendering, index: int) -> int:
        before = Conversation(rendering.marked.messages[:index], rendering.marked.tools)
        prompt, ends = _without_marks(self._apply(before, add_generation_prompt=True))
        # Earlier turns may be rendered differently in the prompt, so compare only from its last mark on.
        anchor = max(ends.keys() & rendering.content_ends.keys(), key=ends.__getitem__, default=-1)
        lead, position = prompt[ends.get(anchor, 0) :], rendering.content_ends.get(anchor, 0)
        shared = shared_length(lead, rendering.text[position : position + len(lead)])
        if shared < len(lead):
            if self._closer.search(lead, shared):
                raise RowError(f"message {index + 1} cannot be found in the rendered text. {_UNFOUND}")
            # The prompt opens a block, such as <think>, that this turn lacks. Give back any "<" they share.
            for token in self._added_tokens:
                opened = lead.find(token, max(0, shared - len(token) + 1), shared + len(token) - 1)
                if 0 <= opened < shared:
                    return position + opened
        return position + shared

    def _span(self, rendering: Rendering, index: int, start: int) -> Span:
        text, message = rendering.text, rendering.marked.messages[index]
        if index in rendering.content_ends:
            end = rendering.content_ends[index]
            closer = self._closer.match(text, end)
            return Span(start, closer.end() if closer else end, closed=closer is not None)

        later_ends = (end for later, end in rendering.content_ends.items() if later > index)
        limit = min(later_ends, default=len(text))
        pattern = self._call_closer if "tool_calls" in message else self._closer
        closer = pattern.search(text, start, limit)
        turn = text[start : closer.end() if closer else limit]
        if not all(_called_name(call) in turn for call in message.get("tool_calls", ())):
            raise RowError(
                f"the model's chat template leaves out the tool calls of message {index + 1}. "
                "Use a model whose template has tools, or write the calls in the message's content."
            )
        if closer is None or _MARK.search(message["content"]):
            raise RowError(f"the end of message {index + 1} cannot be found in the rendered text. {_UNFOUND}")
        return Span(start, closer.end(), closed=True)

    def _apply(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                conversation.messages,
                tools=conversation.tools,
                chat_template=self._template,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise RowError(
                f"the model's chat template refuses the conversation ({error}). Fix or remove the row."
            ) from error
        return text

    def _learn_closers(self) -> set[str]:
        """What follows an answer, through its end-of-turn token: in the last turn, and in an earlier one."""
        question, answer = {"role": "user", "content": "Q"}, {"role": "assistant", "content": _mark(0)}
        last, earlier = (
            self._apply(Conversation(messages)).partition(_mark(0))[2].partition(_mark(1))[0]
            for messages in ([question, answer], [question, answer, {"role": "user", "content": _mark(1)}])
        )
        # An EOS in both closes every turn. One that follows only the last closes the document, as in Phi-3.
        shared, eos = last[: shared_length(last, earlier)], self._tokenizer.eos_token
        if eos and eos in shared:
            return {shared[: shared.index(eos) + len(eos)].lstrip()}
        return {self._through_first_token(after).lstrip() for after in (last, earlier)} - {""}

    def _learn_call_closers(self, closers: set[str]) -> set[str]:
        """Some templates end a tool call with a token of its own, and use the usual one inside that turn."""
        call = {"id": "call00001", "type": "function", "function": {"name": _mark(0), "arguments": {}}}
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        try:
            text = self._apply(Conversation([{"role": "user", "content": "Q"}, turn]))
        except RowError:
            return closers
        after = text.partition(_mark(0))[2].rstrip()
        if any(closer in after for closer in closers):
            return closers
        return {token for token in self._added_tokens if after.endswith(token)} or closers

    def _through_first_token(self, text: str) -> str:
        ends = [text.index(token) + len(token) for token in self._added_tokens if token in text]
        return text[: min(ends, default=0)]


def _any_of(strings: set[str], prefix: str = "") -> re.Pattern[str]:
    choices = "|".join(re.escape(string) for string in sorted(strings, key=len, reverse=True))
    return re.compile(f"{prefix}(?:{choices})" if strings else "(?!)")


def _called_name(call: dict[str, Any]) -> str:
    function = call.get("function", call)
    return str(function.get("name", "")) if isinstance(function, dict) else ""


def _mark(index: int) -> str:
    return f"{_MARK_PREFIX}{index:07}"


def _with_marks(conversation: Conversation, roles: Collection[str]) -> Conversation:
    messages = []
    for index, message in enumerate(conversation.messages):
        # The mark goes before trailing whitespace, which templates may trim. A call goes on past its content.
        body = message["content"].rstrip()
        is_empty_answer = message["role"] == "assistant" and not body
        if message["role"] in roles and "tool_calls" not in message and not is_empty_answer:
            message = {**message, "content": body + _mark(index) + message["content"][len(body) :]}
        messages.append(message)
    return Conversation(messages, conversation.tools)


def _without_marks(marked: str) -> tuple[str, dict[int, int]]:
    pieces = _MARK.split(marked)
    texts, indices = pieces[::2], pieces[1::2]
    ends, position = {}, 0
    for text, index in zip(texts, indices, strict=False):
        position += len(text)
        ends[int(index)] = position
    return "".join(texts), ends
