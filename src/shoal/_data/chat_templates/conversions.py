"""Other ways to write the same conversation, for templates that cannot express it as it stands.

A conversion keeps all of the content. Dropping a part does not, so that is done only when `--drop` asks for it.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from itertools import combinations

from shoal._base import ReasoningTags
from shoal._data.cell_values import as_json
from shoal._data.parsing import Conversation, Turn, call_id, paragraphs, split_reasoning


def variants(conversation: Conversation) -> Iterator[Conversation]:
    """The conversation itself, and then its conversions, those that change least first."""
    yield conversation
    useful = [convert for convert in _CONVERSIONS if convert(conversation) != conversation]
    for count in range(1, len(useful) + 1):
        for chosen in combinations(useful, count):
            converted = conversation
            for convert in chosen:
                converted = convert(converted)
            yield converted


def drop(conversation: Conversation, parts: Iterable[str], tags: ReasoningTags | None) -> Conversation:
    """The conversation without these kinds of part, by their names in `--drop`."""
    for part in parts:
        turns = conversation.turns
        if part in ("reasoning", "context-reasoning"):
            conversation = conversation.with_turns(
                turn if turn.is_trained and part != "reasoning" else split_reasoning(turn, tags).replace(reasoning="")
                for turn in turns
            )
        elif part == "call-text":
            conversation = conversation.with_turns(turn.replace(content="") if turn.calls else turn for turn in turns)
        elif part == "tools":
            kept = (turn.replace(calls=(), extra={}) for turn in turns if turn.role != "tool")
            conversation = Conversation(tuple(turn for turn in kept if not turn.is_empty), (), conversation.variables)
    return conversation


def _developer_as_system(conversation: Conversation) -> Conversation:
    return conversation.with_turns(
        turn.replace(role="system") if turn.role == "developer" else turn for turn in conversation.turns
    )


def _join_neighbours(conversation: Conversation) -> Conversation:
    """For templates that want one system turn, or users and assistants in alternation."""
    turns: list[Turn] = []
    for turn in conversation.turns:
        last = turns[-1] if turns else Turn("")
        instructions = {last.role, turn.role} <= {"system", "developer"}
        alike = last.role == turn.role != "tool" and not last.calls and last.is_trained == turn.is_trained
        if instructions or alike:
            content, reasoning = paragraphs(last.content, turn.content), paragraphs(last.reasoning, turn.reasoning)
            turns[-1] = turn.replace(role=last.role, content=content, reasoning=reasoning)
        else:
            turns.append(turn)
    return conversation.with_turns(turns)


def _instructions_into_questions(conversation: Conversation, start: int = 0) -> Conversation:
    """A system turn goes at the top of the user's next turn, as Gemma's own template puts it."""
    turns = list(conversation.turns[:start])
    is_open = False
    for turn in conversation.turns[start:]:
        is_instruction = turn.role in ("system", "developer")
        if (is_open and turn.role == "user") or (is_instruction and turns and turns[-1].role == "user"):
            turns[-1] = turns[-1].replace(content=paragraphs(turns[-1].content, turn.content))
        else:
            turns.append(turn.replace(role="user") if is_instruction else turn)
        is_open = is_instruction
    return conversation.with_turns(turns)


def _later_instructions_into_questions(conversation: Conversation) -> Conversation:
    roles = [turn.role for turn in conversation.turns]
    start = next((index for index, role in enumerate(roles) if role not in ("system", "developer")), len(roles))
    return _instructions_into_questions(conversation, start)


def _one_call_at_a_time(conversation: Conversation) -> Conversation:
    """Each of a turn's parallel calls becomes a turn, followed by its result."""
    turns: list[Turn] = []
    rest = list(conversation.turns)
    while rest:
        turn = rest.pop(0)
        results = rest[: len(turn.calls)]
        if len(turn.calls) < 2 or [result.role for result in results] != ["tool"] * len(turn.calls):
            turns.append(turn)
            continue
        for call in turn.calls:
            turns += [turn.replace(calls=(call,)), rest.pop(0)]
            turn = turn.replace(content="", reasoning="")
    return conversation.with_turns(turns)


def _renumber_calls(conversation: Conversation) -> Conversation:
    """An id only pairs a call with its result, and some templates accept one form of it."""
    calls = (call for turn in conversation.turns for call in turn.calls)
    ids = {call.id: call_id(number) for number, call in enumerate(calls)}
    turns = []
    for turn in conversation.turns:
        renumbered = tuple(dataclasses.replace(call, id=ids[call.id]) for call in turn.calls)
        extra = {key: ids.get(str(item), item) if key == "tool_call_id" else item for key, item in turn.extra.items()}
        turns.append(turn.replace(calls=renumbered, extra=extra))
    return conversation.with_turns(turns)


def _complete_tools(conversation: Conversation) -> Conversation:
    """Some templates read keys that a tool's definition may leave out."""
    blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
    tools = tuple({**tool, "function": {**blank, **tool["function"]}} for tool in conversation.tools)
    return dataclasses.replace(conversation, tools=tools)


def _tools_into_instructions(conversation: Conversation) -> Conversation:
    """DeepSeek's templates write calls and results, and leave it to the system turn to say which tools there are."""
    if not conversation.tools:
        return conversation
    listing, (first, *rest) = "\n".join(["Tools:", *map(as_json, conversation.tools)]), conversation.turns
    if first.role in ("system", "developer"):
        turns = (first.replace(content=paragraphs(first.content, listing)), *rest)
    else:
        turns = (Turn("system", listing), first, *rest)
    return Conversation(turns, (), conversation.variables)


_CONVERSIONS: tuple[Callable[[Conversation], Conversation], ...] = (
    _complete_tools,
    _renumber_calls,
    _developer_as_system,
    _join_neighbours,
    _later_instructions_into_questions,
    _one_call_at_a_time,
    _tools_into_instructions,
    _instructions_into_questions,
)
