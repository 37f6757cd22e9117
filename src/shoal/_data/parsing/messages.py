"""Reads messages and tools in the layouts that people use: OpenAI's, Anthropic's, ShareGPT's and similar ones."""

import dataclasses
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from shoal._data.cell_values import RowError, as_dicts, as_json, as_number, as_text, decode_cell, is_blank
from shoal._data.parsing.conversation import ToolCall, Turn, call_id, paragraphs, split_reasoning
from shoal._data.parsing.text_markers import unmarked
from shoal._data.parsing.untrained_marks import TRAINED_WHEN, Part, join_parts, parts_by_offsets, read_marks
from shoal._data.readers import column_key

_CALL_ROLES = ("function_call", "tool_call")
_ROLE_NAMES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", *_CALL_ROLES),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "ipython", "environment"),
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}
_CONTENT_KEYS = ("content", "value", "parts", "text", "refusal")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_MEDIA_KEYS = ("images", "image", "audio", "video")


def looks_like_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    fields = {column_key(str(key)): item for key, item in first.items()} if isinstance(first, dict) else {}
    role = fields.get("role") or fields.get("from")
    return role is not None and (column_key(str(role)) in _ROLES or "content" in fields or "value" in fields)


def read_turns(value: Any, what: str, drop_weights: bool) -> list[Turn]:
    value = decode_cell(value)
    if isinstance(value, dict) and looks_like_messages(value):
        value = [value]
    if not isinstance(value, list):
        raise RowError(
            f'{what} must be a list such as [{{"role": "user", "content": "..."}}], '
            f"but is {reprlib.repr(value)}. Fix or remove the row."
        )
    turns: list[Turn] = []
    for number, item in enumerate(value, 1):
        _read_message(decode_cell(item), f"message {number} of {what}", drop_weights, turns)
    return turns


def read_text(value: Any, what: str) -> str:
    """A string, or a list of text parts."""
    content = _Content(what, drop_weights=True)
    content.add(value)
    if content.reasoning or content.calls or content.results:
        raise RowError(f"{what} has a part that is not text. Remove it.")
    return "".join(text for text, _ in content.text)


def read_tools(value: Any, what: str) -> tuple[dict[str, Any], ...]:
    """Each definition as {"type": "function", "function": {...}}, which is what chat templates take."""
    tools = []
    for tool in as_dicts(value, what):
        function = decode_cell(tool.get("function")) or {key: item for key, item in tool.items() if key != "type"}
        if isinstance(function, dict) and tool.get("type") not in (None, "function"):  # such as a code interpreter
            function = {"name": tool["type"], **function}
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RowError(f"{what} has a tool with no name: {reprlib.repr(tool)}. Fix or remove it.")
        function = {"parameters" if key == "input_schema" else key: item for key, item in function.items()}
        if "parameters" in function:
            function["parameters"] = decode_cell(function["parameters"])
        tools.append({**(tool if "function" in tool else {"type": "function"}), "function": function})
    return tuple(tools)


def link_results(turns: Sequence[Turn]) -> list[Turn]:
    """Give each call an id, and each result the id and name of its call, in the order of the calls.

    Some templates pair them by id, some by name and some by position.
    """
    linked: list[Turn] = []
    waiting: list[ToolCall] = []
    order: dict[Any, int] = {}
    for turn in turns:
        if turn.calls:
            waiting = [
                dataclasses.replace(call, id=call.id or call_id(len(order) + index))
                for index, call in enumerate(turn.calls)
            ]
            order |= {call.id: len(order) + index for index, call in enumerate(waiting)}
            linked.append(turn.replace(calls=tuple(waiting)))
        elif turn.role == "tool" and waiting:
            by_id = (call for call in waiting if call.id == turn.extra.get("tool_call_id"))
            by_name = (call for call in waiting if call.name == turn.extra.get("name"))
            waiting.remove(call := next(by_id, None) or next(by_name, waiting[0]))
            place = len(linked)
            while order.get(str(linked[place - 1].extra.get("tool_call_id")), -1) > order[call.id]:
                place -= 1
            linked.insert(place, turn.replace(extra={"name": call.name, **turn.extra, "tool_call_id": call.id}))
        else:
            linked.append(turn)
    return linked


def _read_message(item: Any, what: str, drop_weights: bool, turns: list[Turn]) -> None:
    """Append the turns of one message. Tool results that it holds become turns of their own."""
    if not isinstance(item, dict):
        raise RowError(f"{what} must have a role and content, but is {reprlib.repr(item)}. Fix or remove it.")
    fields = {column_key(str(key)): value for key, value in item.items() if value is not None}
    name = column_key(as_text(fields.pop("role" if "role" in fields else "from", None), f"the role in {what}"))
    if (role := _ROLES.get(name)) is None:
        raise RowError(f"{what} has the role {name!r}. Use one of: {', '.join(_ROLE_NAMES)}.")
    if media := next((key for key in _MEDIA_KEYS if not is_blank(fields.get(key))), None):
        raise RowError(f"{what} has {media!r}, and Shoal trains on text alone. Remove it, or the row.")

    trained = read_marks(fields, what, drop_weights)
    if role != "assistant" and not drop_weights and any(as_number(fields.get(key)) for key in ("train", "training")):
        raise RowError(
            f"{what} is marked as trained, and Shoal trains only the assistant's turns. "
            "Remove the mark, or give --drop weights to ignore it."
        )
    content = _Content(f"the content of {what}", drop_weights)
    content.take(fields, role, is_call=name in _CALL_ROLES)
    if role != "assistant" and (content.reasoning or content.calls):
        raise RowError(f"{what} has reasoning or a tool call, and is not the assistant's. Fix its role.")

    turn = content.turn(role, trained, {key: value for key, value in fields.items() if key not in TRAINED_WHEN})
    # Layouts with a role for calls give each call a message of its own, though all belong to one reply.
    if name in _CALL_ROLES and turns and turns[-1].role == role and turns[-1].trained == turn.trained:
        last = turns.pop()
        turn = last.replace(calls=last.calls + turn.calls, reasoning=paragraphs(last.reasoning, turn.reasoning))
    if role == "assistant":
        turns += [turn, *content.results]
    else:
        turns += content.results if content.results and turn.is_empty else [*content.results, turn]


@dataclass
class _Content:
    """Collects what one message holds, whether it comes in keys or in typed parts."""

    what: str
    drop_weights: bool
    text: list[Part] = field(default_factory=list)
    reasoning: list[Part] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    masked_calls: set[int] = field(default_factory=set)
    results: list[Turn] = field(default_factory=list)
    is_json: bool = False

    def take(self, fields: dict[str, Any], role: str, is_call: bool) -> None:
        """Remove from a message's `fields` those that are its content."""
        thoughts = [fields.pop(key) for key in _REASONING_KEYS if key in fields]
        for index, thought in enumerate(thoughts):
            if thought not in thoughts[:index]:  # servers return it under two names
                self._add_reasoning(thought, None)
        if not is_blank(details := fields.pop("reasoning_details", None)) and not self.reasoning:
            details = as_dicts(details, self.what)
            self.reasoning = [(one.get("text") or one.get("summary") or "", None) for one in details]
        for key in ("tool_calls", "function_call"):
            if not is_blank(calls := fields.pop(key, None)):
                self.calls += _read_calls(calls, self.what)
        if not is_blank(responses := fields.pop("tool_responses", None)):
            for response in as_dicts(responses, self.what):
                self._add_result(response.get("response"), {"name": response.get("name")})

        values = [fields.pop(key) for key in _CONTENT_KEYS if key in fields]
        value = next((value for value in values if value != ""), values[0] if values else None)
        if is_call:
            if isinstance(value, str):  # LLaMA-Factory lets reasoning come before the call.
                split = split_reasoning(Turn("assistant", value), None)
                value, self.reasoning = split.content, [*self.reasoning, (split.reasoning, None)]
            self.calls += _read_calls(value, self.what)
        elif role == "tool" and _is_object(value):
            self.text, self.is_json = [(as_json(value), None)], True
        elif value is not None or not (self.calls or self.reasoning or self.results or "function_calls" in fields):
            self.add(value)
        for key in ("train_detail", "training_detail"):
            if not is_blank(details := fields.pop(key, None)):
                self.text = parts_by_offsets("".join(text for text, _ in self.text), details, self.what)
            if not is_blank(details := fields.pop(f"reasoning_{key}", None)):
                self.reasoning = parts_by_offsets("".join(text for text, _ in self.reasoning), details, self.what)

    def add(self, value: Any) -> None:
        for part in value if isinstance(value, list) else [value]:
            if isinstance(part, dict):
                self._add_part(part)
            else:
                self.text.append((as_text(part, self.what), None))

    def turn(self, role: str, trained: bool | None, extra: dict[str, Any]) -> Turn:
        content, reasoning = join_parts(self.text), join_parts(self.reasoning)
        if role != "assistant":
            return Turn(role, unmarked(content), is_json=self.is_json, extra=extra)
        marks = [mark for text, mark in self.text + self.reasoning if text.strip()]
        marks += [False if index in self.masked_calls else None for index in range(len(self.calls))]
        if self.masked_calls and set(marks) != {False}:
            raise RowError(
                f"{self.what} marks a tool call as untrained, and other parts as trained. "
                "Put the call in a turn of its own."
            )
        if set(marks) <= {False}:
            content, reasoning, trained = unmarked(content), unmarked(reasoning), False
        return Turn(role, content, reasoning if reasoning.strip() else "", tuple(self.calls), trained, extra=extra)

    def _add_part(self, part: dict[str, Any]) -> None:
        kind, trained = part.get("type", "text"), read_marks(part, f"a part of {self.what}", self.drop_weights)
        value = next((part[key] for key in (*_CONTENT_KEYS, *_REASONING_KEYS) if part.get(key) is not None), None)
        if kind in _TEXT_TYPES and value is not None:
            parts = self.reasoning if part.get("thought") is True else self.text
            parts.append((read_text(value, self.what), trained))
        elif kind in _REASONING_KEYS and value is not None:
            self._add_reasoning(value, trained)
        elif kind in ("tool_use", *_CALL_ROLES):
            first = len(self.calls)
            self.calls += _read_calls(part.get(kind) or value or part, self.what)
            self.masked_calls.update(range(first, len(self.calls)) if trained is False else ())
        elif kind == "tool_result":
            self._add_result(part.get("content", ""), {"tool_call_id": part.get("tool_use_id")})
        else:
            raise RowError(f"{self.what} has a part that is not text: {reprlib.repr(part)}. Remove it.")

    def _add_reasoning(self, value: Any, trained: bool | None) -> None:
        inner = _Content(self.what, self.drop_weights)
        inner.add(value)
        self.reasoning += [(text, mark if trained is None else trained) for text, mark in inner.text + inner.reasoning]

    def _add_result(self, value: Any, extra: dict[str, Any]) -> None:
        text = as_json(value) if _is_object(value) else read_text(value, f"a tool result in {self.what}")
        known = {key: item for key, item in extra.items() if item is not None}
        self.results.append(Turn("tool", text, is_json=_is_object(value), extra=known))


def _is_object(value: Any) -> bool:
    """Whether a tool's result is data, and not a text or a list of parts."""
    if not isinstance(value, list) or not value:
        return isinstance(value, dict | list)
    kinds = (*_TEXT_TYPES, "tool_result", "image", "image_url")
    return not all(isinstance(part, dict) and part.get("type") in kinds for part in value)


def _read_calls(value: Any, what: str) -> Iterator[ToolCall]:
    what = what.removeprefix("the content of ")
    for call in as_dicts(value, f"the tool calls of {what}"):
        function = decode_cell(call.get("function", call))
        if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name:
            raise RowError(f"a tool call of {what} has no name: {reprlib.repr(call)}. Fix or remove the row.")
        given = next((function[key] for key in ("arguments", "input", "args", "parameters") if key in function), None)
        if not isinstance(arguments := {} if is_blank(given) else decode_cell(given), dict):
            raise RowError(
                f"the arguments of {name!r} in {what} are not a JSON object: {reprlib.repr(given)}. "
                "Fix or remove the row."
            )
        yield ToolCall(name, arguments, None if is_blank(call.get("id")) else str(call["id"]))
