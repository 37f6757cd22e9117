"""Find the text that a model must write at inference to give one turn: its reply to the generation prompt."""

import re
from os.path import commonprefix

from shoal._data.chat_templates.omission_check import check_reply
from shoal._data.chat_templates.template import CannotRenderError, ChatTemplate
from shoal._data.parsing import Conversation, Turn, split_reasoning, tracer

_ANCHOR = tracer(0)
_UNFINISHED_TAG = re.compile(r"[<\[][^<>\[\]]*\Z")


def find_reply(template: ChatTemplate, before: Conversation, prompt: str, turn: Turn) -> str:
    """Returns the text of `turn` as it follows `prompt`, which is the rendering of the conversation `before` it."""
    tags, split = template.tags, split_reasoning(turn, template.own_tags)
    is_open = prompt.rstrip().endswith(tags.opening)
    if split.reasoning and prompt.rstrip().endswith(tags.closing):
        raise CannotRenderError("has thinking switched off, and a turn has reasoning")
    reply = _rendered_reply(template, before, prompt, turn)
    try:
        _check(template, before, turn, reply)
        if not is_open or tags.closing in reply:
            return reply
    except CannotRenderError:
        if split == turn and not turn.reasoning:
            raise

    # Many templates never show reasoning, since they are written for earlier turns. The model still writes it.
    plain = split.replace(reasoning="")
    answer = _rendered_reply(template, before, prompt, plain)
    _check(template, before, plain, answer)
    answer = re.sub(rf"\A\s*+({re.escape(tags.opening)})?\s*+{re.escape(tags.closing)}", "", answer).lstrip()
    if is_open:
        return split.reasoning.strip() + tags.after + answer
    return tags.around(split.reasoning) + answer if split.reasoning else answer


def trial_reply(template: ChatTemplate, turn: Turn) -> str:
    """The text of `turn` as the reply to a question, without its stop token."""
    before = Conversation((Turn("user", "Q"),), variables=template.thinking_on if turn.reasoning else {})
    reply = find_reply(template, before, template.render(before, prompt=True), turn)
    text, stop = template.close(reply, bool(turn.calls))
    return text.removesuffix(stop)


def _check(template: ChatTemplate, before: Conversation, turn: Turn, reply: str) -> None:
    if turn.calls or turn.reasoning or turn.extra:
        check_reply(template, before.with_turns([*before.turns, turn]))
    texts = [turn.content, turn.reasoning, *(call.name for call in turn.calls)]
    # The generation prompt may have written the opening tag already.
    if any(text.strip().removeprefix(template.tags.opening).strip() not in reply for text in texts):
        raise CannotRenderError("leaves out or changes a part of an assistant's turn")


def _rendered_reply(template: ChatTemplate, before: Conversation, prompt: str, turn: Turn) -> str:
    whole = template.render(before.with_turns([*before.turns, turn]))
    if whole.startswith(prompt):
        return whole[len(prompt) :]

    # Earlier turns may be rendered differently once a reply follows, so compare only from the last one's end.
    *earlier, last = before.turns
    anchored = [*earlier, last.replace(content=last.content.rstrip() + _ANCHOR, is_json=False)]
    _, in_prompt, header = template.render(before.with_turns(anchored), prompt=True).rpartition(_ANCHOR)
    _, in_whole, rest = template.render(before.with_turns([*anchored, turn])).rpartition(_ANCHOR)
    if in_prompt and in_whole and rest.startswith(header):
        return rest[len(header) :]

    # The generation prompt opens or skips the reasoning, and the turn as it is rendered does so in another way.
    opening, closing = map(re.escape, (template.tags.opening, template.tags.closing))
    shared = re.sub(rf"({opening})?\s*({closing})?\s*\Z", "", header, count=1)
    shared = _UNFINISHED_TAG.sub("", commonprefix([shared, rest]))  # noqa: RUF071
    if not in_prompt or not in_whole or template.stop in header[len(shared) :]:
        raise CannotRenderError("does not write an assistant's turn after its own generation prompt")
    reply = rest[len(shared) :].lstrip()
    if header.rstrip().endswith(template.tags.opening):
        return re.sub(rf"\A{opening}\s*", "", reply)
    return re.sub(rf"\A({opening})?\s*{closing}\s*", "", reply)
