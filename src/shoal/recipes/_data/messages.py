"""Bring the ways that people write text and chat turns into the one form that chat templates take."""

import ast
import datetime
import decimal
import json
import math
import reprlib
import warnings
from typing import Any

from shoal._base.formats import is_too_deep
from shoal.recipes._data.record import TOO_DEEP, column_key

Message = dict[str, Any]

_ROLE_NAMES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "function_call"),
    "tool": ("tool", "function", "observation", "function_response", "ipython"),
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}


class RowError(Exception):
    """What is wrong with a row, raised by code that does not know where the row is."""


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return json.dumps(value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        raise RowError(f"{what} has no value. Fill it in or remove the row.")
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise RowError(f"{what} holds bytes that are not UTF-8 text. Fix or remove the row.") from None
    raise RowError(f"{what} must be text, but is {reprlib.repr(value)}. Write it as a string.")


def decode_cell(value: Any) -> Any:
    """The list or dict that a string spells in JSON, or in Python as pandas writes it; else the value."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(value.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value


def looks_like_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(column_key(str(key)) in ("role", "from") for key in first)


def as_messages(value: Any, what: str) -> list[Message]:
    value = _structure(value)
    if isinstance(value, dict) and looks_like_messages(value):
        value = [value]
    if not isinstance(value, list):
        raise RowError(
            f'{what} must be a list such as [{{"role": "user", "content": "..."}}], '
            f"but is {reprlib.repr(value)}. Fix or remove the row."
        )
    return [_as_message(item, f"message {number} of {what}") for number, item in enumerate(value, 1)]


def as_dicts(value: Any, what: str) -> list[dict[str, Any]]:
    value = _structure(value)
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise RowError(f"{what} must be a list of objects, but is {reprlib.repr(value)}. Fix or remove it.")
    return value


def _structure(cell: Any) -> Any:
    if is_too_deep(value := decode_cell(cell)):
        raise RowError(TOO_DEEP)
    return value


def _as_message(item: Any, what: str) -> Message:
    if not isinstance(item, dict):
        raise RowError(f"{what} must have a role and content, but is {reprlib.repr(item)}. Fix or remove it.")
    message = {column_key(str(key)): value for key, value in item.items() if value is not None}
    for theirs, ours in _SHAREGPT_KEYS.items():
        if theirs in message and ours not in message:
            message[ours] = message.pop(theirs)

    name = column_key(as_text(message.get("role"), f"the role in {what}"))
    if name not in _ROLES:
        raise RowError(f"{what} has the role {name!r}. Use one of: {', '.join(_ROLE_NAMES)}.")
    message["role"] = _ROLES[name]

    if name == "function_call":
        calls = decode_cell(message.pop("content", None))
        calls = as_dicts([calls] if isinstance(calls, dict) else calls, what)
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    # Many templates test for the key, and would take an empty list for a call.
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = as_dicts(calls, f"tool_calls in {what}")
        message.setdefault("content", "")
    message["content"] = _as_content(message.get("content"), f"the content of {what}")
    return message


def _as_content(value: Any, what: str) -> str:
    if not isinstance(value, list):
        return as_text(value, what)
    for part in value:
        if not (isinstance(part, dict) and part.get("type", "text") == "text" and "text" in part):
            raise RowError(f"{what} has a part that is not text: {reprlib.repr(part)}. Remove it.")
    return "".join(as_text(part["text"], what) for part in value)
