"""Check that a template writes every part of a conversation.

Looking for a part's text would be fooled by another part that repeats it, and by templates that quote it. So each
part gets a unique marker, called a tracer, in a trial rendering, and every tracer must appear in the result.
"""

from collections import Counter

from shoal._data.cell_values import as_json
from shoal._data.chat_templates.template import CannotRenderError, ChatTemplate
from shoal._data.parsing import Conversation, ToolCall, Turn, tracer, tracers_in

# Keys of a message that hold text, and that only some families' templates read.
_TEXT_KEYS = ("function_calls", "functions", "tool_plan")


def check_prompt(template: ChatTemplate, conversation: Conversation) -> None:
    """Check the tools, and each turn that is only context. A trained turn is checked as a reply."""
    trace = _Trace()
    turns = [turn if turn.is_trained else trace.turn(turn) for turn in conversation.turns]
    tools = [{**tool, "function": trace.tool(tool["function"])} for tool in conversation.tools]
    trace.check(template.render(Conversation(tuple(turns), tuple(tools), conversation.variables), prompt=True))


def check_reply(template: ChatTemplate, conversation: Conversation) -> None:
    """Check the last turn."""
    trace, (*before, reply) = _Trace(), conversation.turns
    trace.check(template.render(conversation.with_turns([*before, trace.turn(reply)])))


class _Trace:
    def __init__(self) -> None:
        self._parts: dict[str, str] = {}

    def turn(self, turn: Turn) -> Turn:
        what = {"tool": "a tool's result", "assistant": "the text of an assistant's turn"}.get(turn.role)
        content = self._text(turn.content, what or f"a {turn.role} turn")
        return turn.replace(
            content=as_json({"x": content}) if turn.is_json else content,
            reasoning=self._text(turn.reasoning, "the reasoning of an assistant's turn"),
            calls=tuple(
                ToolCall(call.name, {**call.arguments, "traced": self._text("x", "a tool call")}, call.id)
                for call in turn.calls
            ),
            extra={
                key: self._text(item, f"a turn's {key!r}") if key in _TEXT_KEYS and isinstance(item, str) else item
                for key, item in turn.extra.items()
            },
        )

    def tool(self, function: dict[str, object]) -> dict[str, object]:
        return {**function, "name": self._text(str(function["name"]), "the definition of a tool")}

    def check(self, rendered: str) -> None:
        found = Counter(tracers_in(rendered))
        for mark, what in self._parts.items():
            if found[mark] < 2:
                raise CannotRenderError(f"leaves out {what}")

    def _text(self, text: str, what: str) -> str:
        """One tracer goes at each end, since a template may keep only what follows a tag."""
        if not text.strip():
            return text
        self._parts[mark := tracer(len(self._parts))] = what
        return mark + text + mark
