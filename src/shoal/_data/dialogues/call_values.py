"""Reads the values in a tool call. Models spell them as JSON, as Python, or as a mixture of the two."""

import json
import re
from collections.abc import Iterator
from typing import Any

from shoal._base import MAX_DEPTH, is_too_deep

_DEEPEST = MAX_DEPTH // 2  # The messages that hold the arguments add levels of their own.
_TOO_DEEP = f"its arguments are nested more than {_DEEPEST} deep"
_JSON = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s*+")
_KEY = re.compile(r"[\w.$@-]++")
_STRING = re.compile(r"""(?s)("{3}|'{3}|"|')((?:(?!\1)[^\\]|\\.)*+)\1""")
_ESCAPE = re.compile(r"(?s)\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.)")
_ESCAPED = dict(zip("ntrbf\\'\"/", "\n\t\r\b\f\\'\"/", strict=True))
_NUMBER = re.compile(r"[-+]?(?:\d++(\.\d*+)?|(\.\d++))([eE][-+]?\d++)?")
_WORD = re.compile(r"(?ai)true|false|null|none")
_BRACKETS = {"[": "]", "(": ")", "{": "}"}
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


class MalformedCallError(Exception):
    """What is wrong with a call that the model wrote, as a clause such as "it has no name"."""


class Cursor:
    """A place in a text, which moves past whatever is read."""

    def __init__(self, text: str, at: int = 0) -> None:
        self.text, self.at = text, at

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Moves past any whitespace and the pattern, if that comes next."""
        if found := pattern.match(self.text, self._after_space()):
            self.at = found.end()
        return found

    def skip(self, literal: str) -> bool:
        if is_next := self.text.startswith(literal, start := self._after_space()):
            self.at = start + len(literal)
        return is_next

    def until(self, end: re.Pattern[str]) -> str:
        """Returns the text up to `end`, and moves past that."""
        if not (found := end.search(self.text, self.at)):
            raise MalformedCallError("the value of an argument does not end as it should")
        value, self.at = self.text[self.at : found.start()], found.end()
        return value

    def json(self) -> Any:
        try:
            value, self.at = _JSON.raw_decode(self.text, self._after_space())
        except json.JSONDecodeError as error:
            raise MalformedCallError(f"it is not valid JSON ({error.msg.removesuffix(' at')})") from None
        except ValueError:
            raise MalformedCallError("a number has too many digits") from None
        except RecursionError:
            raise MalformedCallError(_TOO_DEEP) from None
        return value

    def literal(self, quote: str = "", depth: int = 0) -> Any:
        """Reads a value. `quote` is a token that encloses strings in which nothing is escaped, if there is one."""
        if depth > _DEEPEST:
            raise MalformedCallError(_TOO_DEEP)
        if quote and self.skip(quote):
            return self.until(re.compile(re.escape(quote)))
        if found := self.take(_STRING):
            return _ESCAPE.sub(_unescaped, found[2])
        if found := self.take(_WORD):
            return {"true": True, "false": False}.get(found[0].lower())
        if found := self.take(_NUMBER):
            try:
                return float(found[0]) if any(found.groups()) else int(found[0])
            except ValueError:
                raise MalformedCallError("a number has too many digits") from None
        if self.skip("{"):
            return {self.key(":", quote, depth): self.literal(quote, depth + 1) for _ in self.items("{")}
        if opening := next((bracket for bracket in "[(" if self.skip(bracket)), None):
            return [self.literal(quote, depth + 1) for _ in self.items(opening)]
        raise MalformedCallError("an argument is not a string, a number, a boolean, a list or an object")

    def key(self, sign: str, quote: str = "", depth: int = 0) -> str:
        """Reads a name, with or without quotes, and the sign between it and its value."""
        key = found[0] if (found := self.take(_KEY)) else self.literal(quote, depth + 1)
        if not isinstance(key, str) or not self.skip(sign):
            raise MalformedCallError(f"each value needs a name and {sign!r} before it")
        return key

    def items(self, opening: str) -> Iterator[None]:
        """Yields before each item that follows an opening bracket, for the caller to read it."""
        while not self.skip(closing := _BRACKETS[opening]):
            yield
            if not self.skip(",") and not self.text.startswith(closing, self._after_space()):
                raise MalformedCallError(f"a value is not followed by ',' or {closing!r}")

    def _after_space(self) -> int:
        return found.end() if (found := _SPACE.match(self.text, self.at)) else self.at


def typed(text: str, schema: Any) -> Any:
    """The value of an argument that was written with no quotes, so that only its schema says if it is a string."""
    cursor, types = Cursor(text), _types(schema)
    if types == {"string"}:
        return text
    try:
        value = cursor.literal()
    except MalformedCallError:
        return text
    kind = _TYPE_NAMES.get(type(value))
    is_allowed = "string" not in types or kind in types or (kind == "integer" and "number" in types)
    return value if kind and is_allowed and not text[cursor.at :].strip() else text


def checked_arguments(arguments: Any) -> dict[str, Any]:
    """Some models write the arguments as a string of JSON, as OpenAI's API does."""
    if isinstance(arguments, str):
        arguments = Cursor(arguments.strip() or "{}").json()
    if not isinstance(arguments, dict | None):
        raise MalformedCallError("its arguments are not an object")
    if is_too_deep(arguments, _DEEPEST):
        raise MalformedCallError(_TOO_DEEP)
    return arguments or {}


def _types(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    named = schema.get("type")
    types = {name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)}
    for choices in (schema.get("anyOf"), schema.get("oneOf")):
        types = types.union(*map(_types, choices if isinstance(choices, list) else ()))
    return types | {"null"} if schema.get("nullable") else types


def _unescaped(escape: re.Match[str]) -> str:
    return chr(int(escape[1][1:], 16)) if len(escape[1]) > 1 else _ESCAPED.get(escape[1], escape[0])
