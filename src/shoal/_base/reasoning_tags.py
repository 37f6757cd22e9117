"""The tags between which models write their reasoning."""

from typing import NamedTuple


class ReasoningTags(NamedTuple):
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


THINK = ReasoningTags("<think>\n", "\n</think>\n\n")
REASONING_TAGS = (
    THINK,
    ReasoningTags("[THINK]", "[/THINK]"),  # Mistral
    ReasoningTags("<|channel>thought\n", "\n<channel|>"),  # Gemma 4
    ReasoningTags("<thought>\n", "\n</thought>\n\n"),  # EXAONE
    ReasoningTags("<seed:think>", "</seed:think>"),  # Seed-OSS
)
