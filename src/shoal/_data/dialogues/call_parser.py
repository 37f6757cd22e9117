"""Parses tool calls in the format that a chat template writes them in, which is learnt from trial calls.

Every format is an opening, then calls with a separator between them, then a closing. A call has one of four shapes:

    {"name": "add", "arguments": {"a": 1}}      a JSON object
    add[ARGS]{"a": 1}                           a name, and then a JSON object
    add<key>a</key><value>1</value>             a name, and then tags around each argument
    add(a=1)                                    a name, and then arguments in brackets
"""

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Any

from shoal._data.cell_values import as_json
from shoal._data.chat_templates import CannotRenderError, ChatTemplate, trial_reply
from shoal._data.dialogues.call_values import Cursor, MalformedCallError, checked_arguments, typed
from shoal._data.parsing import Conversation, ToolCall, Turn, call_id, tracer

NAME = re.compile(r"[\w.-]{1,128}+")
Parameters = Mapping[str, Mapping[str, Any]]
"""The JSON schema of each parameter of each tool, by their names."""

UNKNOWN_FORMAT = "writes tool calls in a format that Shoal cannot parse"
_FUNCTION, _KEY, _VALUE, _LAST_KEY, _LAST_VALUE, _NEXT_FUNCTION = map(tracer, range(1000, 1006))
_CALL = ToolCall(_FUNCTION, {_KEY: _VALUE, _LAST_KEY: _LAST_VALUE}, call_id(0))
_TAG = re.compile(r"<[^<>]*>|\[\w+\]")
_BEFORE_JSON = re.compile(r"[^{]{0,100}+(?=\{)")
_EXAMPLE = re.compile(r'(<\w+>\s*)\{"name": [^{}]*"arguments": [^{}]*\}(\s*</\w+>)')


class CallParser:
    """Raises CannotRenderError if the template has no format for calls, or one of no known shape.

    Attributes:
        beginning: A regular expression for the text with which a model begins to call tools.
    """

    def __init__(self, template: ChatTemplate, text_token: str) -> None:
        """`text_token` is the token after which the text of a message starts, in templates that have one."""
        self._template = template
        text = write_calls(template, _CALL)
        name = text.rfind(_FUNCTION)
        self._read_call: Callable[[Cursor, Parameters], ToolCall]
        start, end = self._learn_json(text, name) or self._learn_keys(text, name)
        # Some formats first address the message to the tool, which says nothing that the call does not say.
        opening = text[:start].rpartition(_FUNCTION)[2].removeprefix(text_token).strip()
        closing, separator = _loose(text[end:]), "(?!)"
        with contextlib.suppress(CannotRenderError):
            both = write_calls(template, _CALL, ToolCall(_NEXT_FUNCTION, _CALL.arguments, call_id(1)))
            separator = _loose(both[end : both.rfind(_NEXT_FUNCTION) - (name - start)])
        self._first_tag = found[0] if (found := _TAG.match(opening)) else opening
        self.beginning = _loose(self._first_tag)
        if not opening:  # With nothing to mark it, a call must open the reply, and must not be just any JSON.
            self.beginning = r'\A\s*+(?:<\|\w+\|>\s*+)?(?=\{(?s:.*?)"(?:parameters|arguments)"\s*+:)'
            closing, separator = r"(?![\s;,]*+\{)", "[;,]?"
        elif not re.search(r"\w", opening):  # Nor is a bracket enough to mark one, as in [add(a=1)].
            self.beginning = rf"\A\s*+{self.beginning}(?=\s*+{NAME.pattern}[({{])"
        self._opening = re.compile(_loose(opening[len(self._first_tag) :]))
        self._closing, self._separator = re.compile(closing), re.compile(separator)
        self._opening_text, self._closing_text = " ".join(opening.split()), " ".join(text[end:].split())
        self._call_end = rf"\s*+(?:{closing}|{separator}\s*+{NAME.pattern}\s*+[^\w\s])"

    def read(self, cursor: Cursor, parameters: Parameters) -> list[ToolCall]:
        """Reads the calls that follow a match of `beginning`, or raises MalformedCallError."""
        if not cursor.take(self._opening):
            raise MalformedCallError(f"it must begin with {self._opening_text}")
        calls = [self._read_call(cursor, parameters)]
        while not cursor.take(self._closing):
            if not cursor.take(self._separator) or cursor.at == len(cursor.text):
                raise MalformedCallError(f"its arguments must be followed by {self._closing_text}")
            calls.append(self._read_call(cursor, parameters))
        return calls

    def _learn_json(self, text: str, name: int) -> tuple[int, int] | None:
        """Returns where the call starts and ends in `text`, if its arguments are JSON."""
        for start in (text.rfind("{", 0, name), text.find("{", name)):
            with contextlib.suppress(MalformedCallError):
                value = (cursor := Cursor(text, max(start, 0))).json()
                if value == _CALL.arguments:
                    self._read_call, self._has_id = self._name_and_json, call_id(0) in text[name:start]
                    return name, cursor.at
                if isinstance(value, dict) and _FUNCTION in value.values() and _CALL.arguments in value.values():
                    self._name_key = next(key for key in value if value[key] == _FUNCTION)
                    self._arguments_key = next(key for key in value if value[key] == _CALL.arguments)
                    self._read_call = self._json_object
                    return start, cursor.at
        return None

    def _learn_keys(self, text: str, name: int) -> tuple[int, int]:
        """Returns where the call starts and ends in `text`, in which each argument is a key and then a value."""
        layout = f"(?s){_FUNCTION}(.*){_KEY}(.+){_VALUE}(.+){_LAST_KEY}.+{_LAST_VALUE}"
        if not (found := re.compile(layout).match(text, name)):
            raise CannotRenderError(UNKNOWN_FORMAT)
        after_name, after_key, after_value = found.groups()
        if value_end := re.match(r"(\s*)(</[^<>]+>)", after_value):
            key_start = after_value[value_end.end() :].strip()
            number = write_calls(self._template, ToolCall(_FUNCTION, {_KEY: int(_VALUE)}, call_id(0)))
            after_number_key = number.partition(_KEY)[2].partition(_VALUE)[0]
            self._name_end = re.compile(_loose(after_name.strip().removesuffix(key_start)))
            self._key_start, self._value_end = re.compile(_loose(key_start)), value_end[2]
            self._key = re.compile(rf"([^<>\"\n]++)\s*+(?:({_loose(after_key)})|{_loose(after_number_key)})")
            self._marks_strings = after_key != after_number_key
            self._padding = after_key[len(after_key.rstrip()) :], value_end[1]
            self._read_call = self._tagged
            return name, found.end() + value_end.end()
        if after_name not in ("(", "{"):
            raise CannotRenderError(UNKNOWN_FORMAT)
        self._bracket, self._sign, self._quote = after_name, after_key[0], after_key[1:].strip()
        backslash = write_calls(self._template, ToolCall(_FUNCTION, {_KEY: _VALUE + "\\"}, call_id(0)))
        self._escapes = _VALUE + "\\\\" in backslash
        self._read_call = self._bracketed
        return name, found.end() + len(self._quote) + 1

    def _json_object(self, cursor: Cursor, parameters: Parameters) -> ToolCall:
        if not isinstance(call := cursor.json(), dict) or self._name_key not in call:
            raise MalformedCallError(f'it must be a JSON object with "{self._name_key}" and "{self._arguments_key}"')
        arguments = next((call[key] for key in (self._arguments_key, "arguments", "parameters") if key in call), None)
        return checked_call(call[self._name_key], arguments, call.get("id"))

    def _name_and_json(self, cursor: Cursor, parameters: Parameters) -> ToolCall:
        name = _name(cursor)
        # What comes between the two varies. For one, gpt-oss does not write it in the order that its template does.
        if not (between := cursor.take(_BEFORE_JSON)) or self._first_tag in between[0]:
            raise MalformedCallError("the tool's name must be followed by its arguments, as a JSON object")
        return checked_call(name, cursor.json(), _TAG.sub("", between[0]).strip() if self._has_id else None)

    def _tagged(self, cursor: Cursor, parameters: Parameters) -> ToolCall:
        name, arguments = _name(cursor), {}
        if not cursor.take(self._name_end):
            raise MalformedCallError("the tool's name does not end as it should")
        # A value may itself hold the tag that ends it, so what follows the tag must fit too.
        value_end = re.compile(rf"{re.escape(self._value_end)}(?=\s*+{self._key_start.pattern}|{self._call_end})")
        while cursor.take(self._key_start):
            if not (found := cursor.take(self._key)):
                raise MalformedCallError("the name of an argument does not end as it should")
            key = found[1].strip()
            if "CDATA" in self._template.source and cursor.skip("<![CDATA["):
                arguments[key] = cursor.until(re.compile(r"\]\]>\s*+" + value_end.pattern))
                continue
            text = cursor.until(value_end).removeprefix(self._padding[0]).removesuffix(self._padding[1])
            if self._value_end in text and self._first_tag in text.partition(self._value_end)[2]:
                raise MalformedCallError(f"its arguments must be followed by {self._closing_text}")
            if self._marks_strings:
                arguments[key] = text if found[2] else typed(text, None)
            else:
                arguments[key] = typed(text, parameters.get(name, {}).get(key))
        return checked_call(name, arguments)

    def _bracketed(self, cursor: Cursor, parameters: Parameters) -> ToolCall:
        name, arguments = _name(cursor), {}
        if not cursor.skip(self._bracket):
            raise MalformedCallError(f"the tool's name must be followed by {self._bracket!r}")
        token = self._quote if len(self._quote) > 1 else ""
        for _ in cursor.items(self._bracket):
            key = cursor.key(self._sign, token)
            if not token and not self._escapes and cursor.skip(self._quote):
                # The template escapes no quote in a string, so only what follows one shows that it is the last.
                follows = rf"\s*+(?:,\s*+\w++\s*+{re.escape(self._sign)}|,?\s*+[)}}]{self._call_end})"
                arguments[key] = cursor.until(re.compile(f"{re.escape(self._quote)}(?={follows})"))
            else:
                arguments[key] = cursor.literal(token)
        return checked_call(name, arguments)


def write_calls(template: ChatTemplate, *calls: ToolCall) -> str:
    """The text of a reply that makes these calls, without its reasoning and its stop token."""
    if template.writes_calls:
        return trial_reply(template, Turn("assistant", calls=calls)).rpartition(template.tags.closing)[2]
    # SmolLM3's template leaves calls to the content of a turn, and shows their format where it lists the tools.
    tool = {"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}
    with contextlib.suppress(CannotRenderError):
        if example := _EXAMPLE.search(template.render(Conversation((Turn("user", "Q"),), (tool,)), prompt=True)):
            objects = (as_json({"name": call.name, "arguments": call.arguments}) for call in calls)
            return "\n".join(example[1] + one + example[2] for one in objects)
    raise CannotRenderError("has no place for tool calls")


def checked_call(name: Any, arguments: Any, id_: Any = None) -> ToolCall:
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise MalformedCallError("it does not give a tool's name")
    return ToolCall(name, checked_arguments(arguments), id_ if isinstance(id_, str) else None)


def _name(cursor: Cursor) -> str:
    if not (found := cursor.take(NAME)):
        raise MalformedCallError("it does not give a tool's name")
    return found[0]


def _loose(text: str) -> str:
    """A regular expression for the text with any whitespace between its words and signs."""
    return r"\s*+".join(map(re.escape, re.findall(r"\w+|\S", text)))
