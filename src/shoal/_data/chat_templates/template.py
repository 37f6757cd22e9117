"""A model's chat template, and the form in which it wants each part of a conversation.

A template does not declare what it supports, so all of this is learnt by rendering small trial conversations.
"""

import contextlib
import json
import re
from collections.abc import Iterable
from os.path import commonprefix
from typing import Any

from shoal._base import REASONING_TAGS, THINK
from shoal._data.cell_values import RowError, as_json
from shoal._data.parsing import Conversation, ToolCall, Turn, call_id, tracer, tracers_in
from shoal.errors import ConfigError

# These are arguments of `apply_chat_template`, and would not reach the template as variables.
_RESERVED = frozenset(
    {"messages", "conversation", "tools", "chat_template", "add_generation_prompt", "continue_final_message"}
    | {"tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict", "tokenizer_kwargs"}
    | {"return_assistant_tokens_mask", "sanitize_control_tokens"}
)
_FIRST, _SECOND = tracer(0), tracer(1)
_QUESTION, _ANSWER = Turn("user", "Q"), Turn("assistant", _FIRST)
_CALL = Turn("assistant", calls=(ToolCall("f", {"x": _FIRST}, call_id(0)),))
_RESULT = Turn("tool", _SECOND, extra={"name": "f", "tool_call_id": call_id(0)})


class CannotRenderError(RowError):
    """The template cannot express a conversation. The message completes a sentence that begins "the template"."""


class ChatTemplate:
    """A tokenizer's chat template, with what has been learnt about it.

    Attributes:
        own_tags: The reasoning tags that the template knows, if any.
        takes_reasoning: Whether it has a place for reasoning. If not, that is written into the content.
        writes_calls: Whether it has a place for tool calls.
        thinking_on: The variables that make the model reason before it answers.
        stop: The token that ends a reply.
        call_stop: The token that ends a reply which calls a tool.
        turn_tokens: The tokens that frame turns.
        control_tokens: Those, the tokenizer's special tokens, and the others that the template writes.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, template = tokenizer, tokenizer.chat_template
        self.source = "\n".join(template.values()) if isinstance(template, dict) else str(template)
        self._words = frozenset(re.findall(r"\w+", self.source))
        added = tokenizer.added_tokens_decoder.values()
        self._added = [one.content for one in added if one.special or re.search(r"[^\w\s]", one.content)]
        known = (tags for tags in REASONING_TAGS if tags.closing in self.source or tags.opening in self.source)
        self.own_tags = next(known, None)
        self.tags = self.own_tags or THINK
        self.thinking_on = {"enable_thinking": True} if self.knows("enable_thinking") else {}
        if re.search(r"(?<![\w.])thinking is (not )?defined", self.source):  # DeepSeek's name for it
            self.thinking_on["thinking"] = True

        self._takes_parts = self._takes_json_text = self._takes_objects = False
        self.takes_reasoning = True
        self._learn_forms()
        self._learn_stops()
        framing = self._try(_QUESTION, _ANSWER, _QUESTION, prompt=True) + self._try(Turn("system", "S"), _QUESTION)
        named = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, self.stop, self.call_stop}
        reasoning = self.tags.opening + self.tags.closing
        self.turn_tokens = {one for one in self._added if (one in framing or one in named) and one not in reasoning}
        special = {one.content for one in added if one.special}
        self.control_tokens = self.turn_tokens | special | {one for one in self._added if one in self.source}

    def knows(self, word: str) -> bool:
        """Whether the template mentions this variable or role."""
        return word in self._words and word not in _RESERVED

    def id_of(self, token: str) -> int:
        return int(self._tokenizer.convert_tokens_to_ids(token))

    def render(self, conversation: Conversation, prompt: bool = False) -> str:
        """With `prompt`, it ends with the generation prompt: the text from which the model writes its reply."""
        try:
            text: str = self._tokenizer.apply_chat_template(
                [self._message(turn) for turn in conversation.turns],
                tools=list(conversation.tools) or None,
                add_generation_prompt=prompt,
                tokenize=False,
                **conversation.variables,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise CannotRenderError(_refusal(conversation, error)) from None
        return text

    def close(self, reply: str, is_call: bool) -> tuple[str, str]:
        """A last turn's text through the token at which sampling must stop, and that token."""
        stop = self.call_stop if is_call else self.stop
        for token in (stop, self.stop):
            if (end := reply.rfind(token)) >= 0 and reply[end + len(token) :].strip() in self._trailers:
                return reply[: end + len(token)], token
        return reply + stop, stop

    def _message(self, turn: Turn) -> dict[str, Any]:
        if turn.reasoning and not self.takes_reasoning:
            turn = turn.replace(reasoning="", content=self.tags.around(turn.reasoning) + turn.content)
        message = turn.as_message()
        if turn.reasoning:
            message["reasoning"] = message["thinking"] = turn.reasoning
        for call in message["tool_calls"] if turn.calls and self._takes_json_text else ():
            call["function"]["arguments"] = as_json(call["function"]["arguments"])
        if turn.is_json and self._takes_objects:
            message["content"] = json.loads(turn.content)
        elif self._takes_parts:
            message["content"] = [{"type": "text", "text": turn.content}]
        return message

    def _try(self, *turns: Turn, prompt: bool = False, thinking: bool = False) -> str:
        with contextlib.suppress(CannotRenderError):
            return self.render(Conversation(turns, variables=self.thinking_on if thinking else {}), prompt)
        return ""

    def _learn_forms(self) -> None:
        for self._takes_parts in (False, True):
            if {_FIRST, _SECOND} <= set(tracers_in(self._try(Turn("user", _SECOND), _ANSWER))):
                break
        else:
            raise ConfigError(
                f"The chat template of {self._tokenizer.name_or_path} cannot render a question and its answer. "
                "Repair its chat_template.jinja, or use another copy of the model."
            )
        thinkers = (turn.replace(reasoning=_SECOND) for turn in (_ANSWER, _CALL))
        self.takes_reasoning = any(_SECOND in self._try(_QUESTION, turn, thinking=True) for turn in thinkers)
        self._takes_json_text = not _writes_as_data(self._try(_QUESTION, _CALL), _FIRST)
        self.writes_calls = _FIRST in self._try(_QUESTION, _CALL)
        self._takes_objects = True
        result = _RESULT.replace(content=as_json({"x": _SECOND}), is_json=True)
        self._takes_objects = _writes_as_data(self._try(_QUESTION, _CALL, result, prompt=True), _SECOND)

    def _learn_stops(self) -> None:
        """Compare what follows a reply when it is the last turn, and when the conversation goes on."""
        eos = self._tokenizer.eos_token
        last = self._try(_QUESTION, _ANSWER).partition(_FIRST)[2]
        earlier = self._try(_QUESTION, _ANSWER, Turn("user", _SECOND)).partition(_FIRST)[2].partition(_SECOND)[0]
        in_both = commonprefix([last, earlier])  # noqa: RUF071
        shared = self.tokens_in(in_both)
        always_prompts = self._try(_QUESTION, _ANSWER, prompt=True).endswith(_FIRST + last)
        is_unclosed = not self.tokens_in(last)
        if eos and eos in in_both:
            stop = eos
        elif shared:  # Some templates close a reply with two tokens. Others write the next header unasked.
            stop = shared[0 if always_prompts else -1]
        elif not is_unclosed:
            stop = self.tokens_in(last)[0]
        else:  # GLM's models stop by writing the next turn's role.
            stop = self._token_opening(earlier.removeprefix(last)) or eos
        if not stop:
            raise ConfigError(
                f"The chat template of {self._tokenizer.name_or_path} ends a reply with no token, and the tokenizer "
                "has no end-of-sequence token, so nothing could end an answer. Give it one."
            )
        self.stop: str = stop
        self._trailers = {"", last.partition(stop)[2].strip()}

        call = self._try(_QUESTION, _CALL).rpartition(_FIRST)[2]
        answered = self._try(_QUESTION, _CALL, _RESULT).rpartition(_FIRST)[2]
        two_calls = self._try(_QUESTION, _CALL.replace(calls=_CALL.calls * 2))
        own = next((token for token in self.tokens_in(call)[-1:] if call.rstrip().endswith(token)), None)
        if is_unclosed:
            self.call_stop: str = self._token_opening(answered.removeprefix(call)) or stop
        elif own and stop not in call and two_calls.count(own) <= 1:  # and not a tag that closes each call
            self.call_stop = own
        else:
            self.call_stop = stop

    def tokens_in(self, text: str) -> list[str]:
        """The special tokens and tags that the text spells, in order."""
        return any_of(token for token in self._added if token in text).findall(text)

    def _token_opening(self, text: str) -> str | None:
        return next((token for token in self.tokens_in(text)[:1] if text.lstrip().startswith(token)), None)


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)")


def _writes_as_data(text: str, value: str) -> bool:
    """Whether an object got into the text, and not in Python's spelling."""
    return value in text and repr({"x": value}) not in text


def _refusal(conversation: Conversation, error: Exception) -> str:
    from jinja2 import TemplateError

    roles = [turn.role for turn in conversation.turns]
    shown = ", ".join(roles if len(roles) <= 8 else [*roles[:4], "...", *roles[-3:]])
    # Only what the template raises on purpose is written for its users. The rest is about its own code.
    rule = f' (its rule: "{" ".join(str(error).split())[:200]}")' if type(error) is TemplateError else ""
    return f"does not accept the turns {shown}{rule}"
