"""The one form that every layout of a conversation is read into."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from shoal._base import REASONING_TAGS, ReasoningTags
from shoal._data.parsing.text_markers import MASK_END, MASK_START, unmarked


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str | None = None


@dataclass(frozen=True)
class Turn:
    """One message."""

    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    trained: bool | None = None  # What the row says of an assistant's turn. If it says nothing, the turn is trained.
    is_json: bool = False  # Whether `content` is a tool's result that the row gave as an object.
    extra: Mapping[str, Any] = field(default_factory=dict)  # Its other keys, which reach the template as they are.

    @property
    def is_empty(self) -> bool:
        return not (self.content.strip() or self.reasoning.strip() or self.calls or self.extra.get("function_calls"))

    @property
    def is_trained(self) -> bool:
        return self.role == "assistant" and self.trained is not False and not self.is_empty

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def as_message(self) -> dict[str, Any]:
        """The turn in OpenAI's layout."""
        message = {"role": self.role, "content": self.content, **self.extra}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.calls
            ]
        return message


@dataclass(frozen=True)
class Conversation:
    """The turns, and all else that a chat template is given."""

    turns: tuple[Turn, ...]
    tools: tuple[dict[str, Any], ...] = ()  # The definitions of the functions that the assistant may call.
    variables: Mapping[str, Any] = field(default_factory=dict)  # For the template, such as `enable_thinking`.

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        turns = (Turn(**one | {"calls": tuple(ToolCall(**call) for call in one["calls"])}) for one in fields["turns"])
        return cls(tuple(turns), tuple(fields["tools"]), fields["variables"])

    def with_turns(self, turns: Iterable[Turn]) -> "Conversation":
        return Conversation(tuple(turns), self.tools, self.variables)

    @property
    def content(self) -> str:
        """A text that is the same for equal conversations, whatever layout and marks their rows have."""
        parts = (
            f"{turn.role}\0{turn.content.strip()}\0{turn.reasoning.strip()}"
            + "".join(f"\0{call.name}\0{sorted(call.arguments.items(), key=str)}" for call in turn.calls)
            for turn in self.turns
        )
        return unmarked("\1".join(parts))


def paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def call_id(number: int) -> str:
    """Nine letters and digits, which is the only form that Mistral's templates accept."""
    return f"call{number:05}"


def split_reasoning(turn: Turn, own: ReasoningTags | None) -> Turn:
    """Move the reasoning that opens an assistant's content to `Turn.reasoning`.

    A model whose generation prompt opens the block writes only its end, so the template's `own` tags need no opening.
    """
    for tags in REASONING_TAGS if turn.role == "assistant" else ():
        thought, closed, answer = turn.content.partition(tags.closing)
        opened = re.match(rf"\s*({MASK_START})?{re.escape(tags.opening)}", thought) if closed else None
        is_mentioned = tags.opening in thought or thought.endswith((" ", "`", '"', "'"))
        if opened or (closed and tags == own and not is_mentioned):
            thought = (opened[1] or "") + thought[opened.end() :].strip() if opened else thought.strip()
            if answer.startswith(MASK_END):
                thought, answer = thought + MASK_END, answer.removeprefix(MASK_END)
            return turn.replace(reasoning=paragraphs(turn.reasoning, thought), content=answer.lstrip("\n"))
    return turn
