"""Splits what a model sampled into its reasoning, its content and its tool calls."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shoal._data.chat_templates import CannotRenderError, ChatTemplate, any_of, trial_reply
from shoal._data.dialogues.call_parser import UNKNOWN_FORMAT, CallParser, Parameters, checked_call, write_calls
from shoal._data.dialogues.call_values import Cursor, MalformedCallError
from shoal._data.parsing import Conversation, ToolCall, Turn, call_id, paragraphs, tracer

_MOST_CALLS = 128
_LONG_SPACE = re.compile(r"(?<!\s)\s{256}")
_ANSWER, _THOUGHT = tracer(1000), tracer(1001)
_TRIAL_TYPES = {"a": "string", "b": "string", "c": "integer", "d": "boolean", "e": "array"}
TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": "trial",
        "description": "A trial.",
        "parameters": {
            "type": "object",
            "properties": {name: {"type": kind, "description": "A trial."} for name, kind in _TRIAL_TYPES.items()},
        },
    },
}
_TRIAL_CALL = ToolCall("trial", {"a": 'a "b"\n<c> & d', "b": "1", "c": 2, "d": True, "e": [{"f": "g"}]}, call_id(0))


@dataclass(frozen=True)
class Reply:
    """One turn of the model's. If any of its calls cannot be parsed, it has no calls and `malformed` says why."""

    content: str
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()
    malformed: str | None = None


class ReplyReader:
    """With `reads_calls`, it raises CannotRenderError unless it can parse a trial call that the template wrote."""

    def __init__(self, tokenizer: Any, template: ChatTemplate, reads_calls: bool) -> None:
        self._tokenizer, self._template, self._size = tokenizer, template, len(tokenizer)
        self._special = {id_: one.content for id_, one in tokenizer.added_tokens_decoder.items() if one.special}
        self._learn_channels()
        self._parser: CallParser | None = None
        self._uses_response_template = reads_calls and self._response_template_works()
        try:
            if reads_calls:
                self._learn_calls()
        except CannotRenderError:
            if not self._uses_response_template:
                raise
            self._parser = None

    def decode(self, tokens: Sequence[int]) -> str:
        """The text with its special tokens. A model may have more outputs than its tokenizer has tokens."""
        known = [id_ for id_ in tokens if id_ < self._size]
        return str(self._tokenizer.decode(known, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def read(self, tokens: Sequence[int], text: str, prompt: str, begun: str, tools: Sequence[dict[str, Any]]) -> Reply:
        """`prompt` is the text through the generation prompt, and `begun` is any start that the reply was given."""
        written = self.decode(tokens)
        opening = self._opening if prompt.rstrip().endswith(self._opening) else ""
        body = written.removesuffix(self._template.stop).removesuffix(self._template.call_stop)
        reply = self._split(opening + begun + body, _parameters(tools))
        # Response templates make up arguments for a call that is cut short, and some are slow on long whitespace.
        if self._uses_response_template and not reply.malformed and not (self._parser and _LONG_SPACE.search(body)):
            reply = self._by_response_template(begun + written, prompt, tools, reply)
        if len(reply.calls) > _MOST_CALLS:
            reply = Reply(text, malformed=f"A turn may make at most {_MOST_CALLS} tool calls.")
        if not reply.calls and reply.content == begun + body:
            return Reply(text, malformed=reply.malformed)
        special = any_of(self._special[id_] for id_ in self._special.keys() & tokens)
        # A line break takes a token's place, so that the texts on its two sides do not run together.
        content, reasoning = (special.sub("\n", one).strip() for one in (reply.content, reply.reasoning))
        return Reply(content.removeprefix(begun.strip()).lstrip(), reasoning, reply.calls, reply.malformed)

    def _learn_channels(self) -> None:
        """Some templates, such as gpt-oss's, have no reasoning tags and write a reply as several messages."""
        template = self._template
        self._opening, self._closing, self._text_token = template.tags.opening, template.tags.closing, ""
        with contextlib.suppress(CannotRenderError):
            header = trial_reply(template, Turn("assistant", _ANSWER)).partition(_ANSWER)[0]
            if template.own_tags or not (tokens := template.tokens_in(header)):
                return
            self._text_token = tokens[-1]
            before, _, after = trial_reply(template, Turn("assistant", _ANSWER, _THOUGHT)).partition(_THOUGHT)
            if template.takes_reasoning and before.strip() and (tokens := template.tokens_in(after)):
                self._opening, self._closing = before.strip(), tokens[0]

    def _learn_calls(self) -> None:
        self._parser = CallParser(self._template, self._text_token)
        if not _is_trial_call(self._split(write_calls(self._template, _TRIAL_CALL), _parameters([TRIAL_TOOL]))):
            raise CannotRenderError(UNKNOWN_FORMAT)

    def _response_template_works(self) -> bool:
        if not getattr(self._tokenizer, "response_template", None):
            return False
        template = self._template
        prompt = template.render(Conversation((Turn("user", "Q"),)), prompt=True)
        closing = self._closing if prompt.rstrip().endswith(self._opening) else ""
        written = closing + write_calls(template, _TRIAL_CALL) + template.call_stop
        return _is_trial_call(self._by_response_template(written, prompt, [TRIAL_TOOL], Reply("")))

    def _split(self, text: str, parameters: Parameters) -> Reply:
        """Reads from left to right, so that neither a call in reasoning nor a reasoning tag in a call counts."""
        thoughts, others, malformed = [], [], None
        calls: list[ToolCall] = []
        if text.lstrip().startswith(self._opening):  # This block need not be closed, since a limit may have cut it.
            thought, _, text = text.partition(self._opening)[2].partition(self._closing)
            thoughts.append(thought.strip())
        cursor, last_closing = Cursor(text), text.rfind(self._closing)
        next_part = re.compile(f"({re.escape(self._opening)})|{self._parser.beginning if self._parser else '(?!)'}")
        while found := next_part.search(text, cursor.at):
            others.append(text[cursor.at : found.start()])
            cursor.at = found.end()
            if found[1] and cursor.at <= last_closing:
                thoughts.append(cursor.until(any_of([self._closing])).strip())
            elif found[1] or not self._parser:
                others.append(found[0])
            else:
                try:
                    calls += self._parser.read(cursor, parameters)
                except MalformedCallError as error:
                    calls, malformed, cursor.at = [], _sentence(error), found.start()
                    break
        content = "".join([*others, text[cursor.at :]])
        if self._text_token and (calls or thoughts or self._text_token in content):
            next_token = any_of(self._template.control_tokens)
            content = paragraphs(*(next_token.split(one, 1)[0] for one in content.split(self._text_token)[1:]))
        return Reply(content, paragraphs(*thoughts), calls, malformed)

    def _by_response_template(self, text: str, prompt: str, tools: Sequence[dict[str, Any]], learnt: Reply) -> Reply:
        """Where the response template fails or finds no call, the `learnt` reading of the reply stands."""
        try:
            message = self._tokenizer.parse_response(text, prefix=prompt, tools=list(tools))
            functions = [(call.get("function", call), call.get("id")) for call in message.get("tool_calls") or ()]
            calls = [checked_call(one.get("name"), one.get("arguments"), id_) for one, id_ in functions]
        except Exception as error:  # A response template is a program, and can raise anything.
            if self._parser:
                return learnt
            problem = error if isinstance(error, MalformedCallError) else "it does not have the format of a call"
            return Reply(learnt.content, learnt.reasoning, malformed=_sentence(problem))
        if not calls:
            return learnt
        reasoning = message.get("reasoning_content") or message.get("thinking") or message.get("reasoning")
        return Reply(str(message.get("content") or ""), str(reasoning or ""), calls)


def _parameters(tools: Sequence[dict[str, Any]]) -> Parameters:
    """A row's own tools may have any value where a schema should be."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    properties = {name: schema.get("properties") for name, schema in schemas.items() if isinstance(schema, dict)}
    return {name: one for name, one in properties.items() if isinstance(one, dict)}


def _is_trial_call(reply: Reply) -> bool:
    return [(call.name, call.arguments) for call in reply.calls] == [(_TRIAL_CALL.name, _TRIAL_CALL.arguments)]


def _sentence(problem: object) -> str:
    return f"The tool call cannot be parsed: {problem}."
