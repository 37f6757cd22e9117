"""An episode as one sequence of tokens that only grows: a prompt, and then replies with the turns that answer them."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from shoal._base import decode_value
from shoal._data.cell_values import RowError, RowLeftOut
from shoal._data.chat_templates import CannotRenderError, ChatRenderer
from shoal._data.dialogues.continuation import continuation
from shoal._data.dialogues.reply_reader import TRIAL_TOOL, Reply, ReplyReader
from shoal._data.options import DataOptions
from shoal._data.parsing import BREAK, Conversation, ToolCall, Turn, call_id, unmarked
from shoal._data.segment_tokenizer import Segment, SegmentTokenizer
from shoal.errors import ConfigError, DataError

_PROMPTS_KEPT = 64
# What follows a reply can depend on earlier turns, but some templates take most of a second for hundreds of them.
_MESSAGES_RENDERED = 64
_CALL_ID = re.compile("[A-Za-z0-9]{9}")  # See `call_id`.
_UNPARSED = "error"  # Some templates name the tool in a result, also where the call gave no name.


class _Row(Protocol):
    """A `PromptRow` that was stored for a dialogue."""

    @property
    def dialogue(self) -> bytes: ...


class _Start(NamedTuple):
    """What the episodes of one prompt share."""

    tokens: list[int]
    history: Conversation  # The prompt in the form that the template takes, without any start of the reply.
    text: str  # Its text, through the generation prompt.
    begun: str  # The start of the reply, if the prompt has one.
    tools: Sequence[dict[str, Any]]


class ChatFormat:
    """How one model's episodes are written and read. `tools` are the JSON schemas of the functions that it may call."""

    def __init__(self, tokenizer: Any, options: DataOptions, tools: Sequence[dict[str, Any]]) -> None:
        self._tokenizer, self._tools = tokenizer, _plain(list(tools))
        self.renderer, self._segments = ChatRenderer(tokenizer, options), SegmentTokenizer(tokenizer)
        if tools:
            self.reader = check_tools(tokenizer, self.renderer)
        else:
            self.reader = ReplyReader(tokenizer, self.renderer.template, reads_calls=False)
        self._start = functools.lru_cache(_PROMPTS_KEPT)(self._find_start)

    def begin(self, row: _Row, addition: str) -> "Dialogue":
        """Starts an episode. `addition` is appended to the prompt's last message that is not the assistant's."""
        return Dialogue(self, self._start(row.dialogue, addition))

    def may_fit(self, texts: Sequence[str], limit: int) -> bool:
        """A test that needs no tokenizing, and that only texts of far more than `limit` tokens fail."""
        length = sum(len(text.strip()) for text in texts)
        return limit > 0 and (length <= limit or length <= limit * self._longest_token)

    def tokenize(self, text: str, after: str, limit: int) -> list[int] | None:
        """The tokens of `text` where it follows the text `after`, or None if there are more than `limit`."""
        if text.count(BREAK) > limit:
            return None
        ids, _, length, _ = self._segments.tokenize(self._segments.chunks([Segment(text, False)], after), limit)
        return ids if length <= limit else None

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))

    def _find_start(self, stored: bytes, addition: str) -> _Start:
        fields, tokens = decode_value(stored)
        conversation = Conversation.from_fields(fields)
        turns, ours = list(conversation.turns), {tool["function"]["name"] for tool in self._tools}
        tools = (*(tool for tool in conversation.tools if tool["function"]["name"] not in ours), *self._tools)
        if addition:
            last = max((index for index, turn in enumerate(turns) if turn.role != "assistant"), default=0)
            content = turns[last].content + self.renderer.as_text(_plain(addition))
            turns[last] = turns[last].replace(content=content, is_json=False)
        try:
            history, text = self.renderer.fit_prompt(Conversation(tuple(turns), tools, conversation.variables))
        except (RowError, RowLeftOut) as error:
            cause = error if isinstance(error, RowError) else "the model's chat template cannot express it."
            raise DataError(f"A prompt cannot be given the tools and the environment's text: {cause}") from None
        if tokens is None or addition or self._tools:
            tokens = self._segments.tokenize(self._segments.chunks([Segment(text, False)]), None).ids
        header = text
        if history.turns[-1].role == "assistant":
            history = history.with_turns(history.turns[:-1])
            header = self.renderer.template.render(history, prompt=True)
        return _Start(tokens, history, header, unmarked(text[len(header) :]), tools)


class Dialogue:
    """One episode. Each `add_reply` is followed by `add_user` or `add_results`, which gives the tokens to append.

    Attributes:
        prompt: The tokens from which the model writes its first reply.
        messages: The turns after the prompt, in OpenAI's layout.
    """

    def __init__(self, chat: ChatFormat, start: _Start) -> None:
        self.prompt = list(start.tokens)
        self.messages: list[dict[str, Any]] = []
        self._chat, self._tools = chat, start.tools
        self._history, self._rendered, self._begun = start.history, start.text, start.begun
        self._ids = {call.id for turn in start.history.turns for call in turn.calls}
        self._calls: Sequence[ToolCall] = ()
        self._last_tokens: list[int] = []

    def add_reply(self, tokens: list[int], text: str) -> Reply:
        """Reads the model's turn. `tokens` are as they were sampled, and `text` is theirs without special tokens."""
        reply = self._chat.reader.read(tokens, text, self._rendered, self._begun, self._tools)
        calls = [ToolCall(call.name, _plain(call.arguments), self._new_id(call.id)) for call in reply.calls]
        self._calls = [ToolCall(_UNPARSED, {}, self._new_id(None))] if reply.malformed else calls
        self._last_tokens, self._begun = tokens[-8:], ""
        turn = Turn("assistant", reply.content, reply.reasoning, tuple(calls))
        self.messages.append(_plain(turn.as_message(), long_ints_as_text=True))
        return dataclasses.replace(reply, calls=calls)

    def add_user(self, text: str, limit: int) -> list[int] | None:
        """Returns the tokens from the reply's end through the next generation prompt, or None if over `limit`."""
        self.messages.append({"role": "user", "content": (text := _plain(text))})
        return self._suffix((), [Turn("user", text)], limit)

    def add_results(self, results: list[str], limit: int) -> list[int] | None:
        """As `add_user`, with a result for each of the reply's calls, or with one error after a malformed call."""
        turns = []
        for call, result in zip(self._calls, map(_plain, results), strict=True):
            self.messages.append({"role": "tool", "name": call.name, "content": result})
            turns.append(Turn("tool", result, extra={"name": call.name, "tool_call_id": call.id}))
        return self._suffix(self._calls, turns, limit)

    def _suffix(self, calls: Sequence[ToolCall], turns: list[Turn], limit: int) -> list[int] | None:
        chat, template = self._chat, self._chat.renderer.template
        if not chat.may_fit([turn.content for turn in turns], limit):
            return None
        as_text = chat.renderer.as_text
        calls = [dataclasses.replace(call, name=as_text(call.name)) for call in calls]
        turns = [
            turn.replace(content=as_text(turn.content), extra={key: as_text(one) for key, one in turn.extra.items()})
            for turn in turns
        ]
        try:
            following = continuation(template, self._history, calls, turns)
        except CannotRenderError as error:
            raise DataError(f"The episode cannot go on, since the model's chat template {error}.") from None
        self._rendered = following.whole
        if len(self.messages) <= _MESSAGES_RENDERED:
            self._history = following.history
        written, last = (chat.reader.decode(self._last_tokens[start:]) for start in (0, -1))
        text = following.after(written, last.strip(), (template.stop, template.call_stop))
        return chat.tokenize(text, last or " ", limit)

    def _new_id(self, written: str | None) -> str:
        """The id that the model gave a call, if the template will take it, since a result may repeat the id."""
        id_, number = written, len(self._ids)
        while id_ is None or id_ in self._ids or not _CALL_ID.fullmatch(id_):
            id_, number = call_id(number), number + 1
        self._ids.add(id_)
        return id_


def check_tools(tokenizer: Any, renderer: ChatRenderer) -> ReplyReader:
    """Returns a reader of tool calls, or refuses a template with which a model cannot use tools."""
    try:
        reader = ReplyReader(tokenizer, renderer.template, reads_calls=True)
        try:
            history, _ = renderer.fit_prompt(Conversation((Turn("user", "Q"),), (TRIAL_TOOL,)))
        except (RowError, RowLeftOut):
            raise CannotRenderError("has no place for the definitions of tools") from None
        result = Turn("tool", "R", extra={"name": "trial", "tool_call_id": call_id(0)})
        continuation(renderer.template, history, [ToolCall("trial", {}, call_id(0))], [result])
    except CannotRenderError as error:
        raise ConfigError(
            f"The chat template of {tokenizer.name_or_path} {error}, so the model cannot be given tools. Use a model "
            "whose template has tools, or an --env with a `step` method, which works with any chat model."
        ) from None
    return reader


def _plain(value: Any, long_ints_as_text: bool = False) -> Any:
    """A copy in which U+FFFD replaces each lone surrogate. Those, and long integers, do not fit in msgpack."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {_plain(key): _plain(item, long_ints_as_text) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item, long_ints_as_text) for item in value]
    return str(value) if long_ints_as_text and isinstance(value, int) and not -(2**63) <= value < 2**64 else value
