"""The one form that every layout of a conversation is read into."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str | None = None


@dataclass(frozen=True)
class Turn:
    """One message.

    Attributes:
        trained: What the row says of an assistant's turn. If it says nothing, the turn is trained.
        is_json: Whether `content` is a tool's result that the row gave as an object.
        extra: The message's other keys, which reach the template as they are.
    """

    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    trained: bool | None = None
    is_json: bool = False
    extra: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        return not (self.content.strip() or self.reasoning.strip() or self.calls or self.extra.get("function_calls"))

    @property
    def is_trained(self) -> bool:
        return self.role == "assistant" and self.trained is not False and not self.is_empty

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True)
class Conversation:
    """
    Attributes:
        tools: The definitions of the functions that the assistant may call.
        variables: What the chat template is told besides the turns, such as `enable_thinking`.
    """

    turns: tuple[Turn, ...]
    tools: tuple[dict[str, Any], ...] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)

    def with_turns(self, turns: Iterable[Turn]) -> "Conversation":
        return Conversation(tuple(turns), self.tools, self.variables)


def paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)
