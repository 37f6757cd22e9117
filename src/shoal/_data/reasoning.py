"""The tags between which models write their reasoning."""

import re
from typing import NamedTuple

from shoal._data.conversation import Turn, paragraphs
from shoal._data.markers import MASK_END, MASK_START


class Tags(NamedTuple):
    """The text before and after the reasoning, with the whitespace that models put there."""

    before: str
    after: str

    @property
    def opening(self) -> str:
        return self.before.strip()

    @property
    def closing(self) -> str:
        return self.after.strip()

    def around(self, reasoning: str) -> str:
        return self.before + reasoning.strip() + self.after


THINK = Tags("<think>\n", "\n</think>\n\n")
_KNOWN = (
    THINK,
    Tags("[THINK]", "[/THINK]"),  # Mistral
    Tags("<|channel>thought\n", "\n<channel|>"),  # Gemma 4
    Tags("<thought>\n", "\n</thought>\n\n"),  # EXAONE
    Tags("<seed:think>", "</seed:think>"),  # Seed-OSS
)


def tags_in(template: str) -> Tags | None:
    return next((tags for tags in _KNOWN if tags.closing in template or tags.opening in template), None)


def split_reasoning(turn: Turn, own: Tags | None) -> Turn:
    """Move the reasoning that opens an assistant's content to `Turn.reasoning`.

    A model whose generation prompt opens the block writes only its end, so the template's `own` tags need no opening.
    """
    for tags in _KNOWN if turn.role == "assistant" else ():
        thought, closed, answer = turn.content.partition(tags.closing)
        opened = re.match(rf"\s*({MASK_START})?{re.escape(tags.opening)}", thought) if closed else None
        is_mentioned = tags.opening in thought or thought.endswith((" ", "`", '"', "'"))
        if opened or (closed and tags == own and not is_mentioned):
            thought = (opened[1] or "") + thought[opened.end() :].strip() if opened else thought.strip()
            if answer.startswith(MASK_END):
                thought, answer = thought + MASK_END, answer.removeprefix(MASK_END)
            return turn.but(reasoning=paragraphs(turn.reasoning, thought), content=answer.lstrip("\n"))
    return turn
