"""What became of a file's rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.recipes._data.encode import EncodedRow

LINES_KEPT = 5
FALLBACK_WARNING = (
    "The model has no chat template, so turns are written as 'User: ...' and 'Assistant: ...', "
    "and the end-of-sequence token ends each answer. The exported model carries this template."
)


@dataclass(frozen=True)
class DataSummary:
    """Counts for one file.

    Attributes:
        format: The row format, one of `ROW_FORMATS`.
        columns: The columns that it was read from.
        max_length: The limit on a row's tokens.
        fallback_template: Whether conversations were rendered with Shoal's template, for want of the model's.
        line_unit: What the line numbers count: "line", or "row" in Parquet.
        rows: Rows kept.
        tokens: Tokens in those rows.
        target_tokens: The tokens among them that are trained.
        longest: Tokens in the longest row before truncation, kept or not.
        truncated: Kept rows that lost targets to `max_length`.
        dropped: Rows with nothing to train.
        dropped_by_length: Those among them whose targets all lie past `max_length`.
        dropped_lines: Where the first few dropped rows are.
        unclosed: Kept rows with an answer that no end-of-turn token follows.
        special_token_rows: Kept conversations whose own text spells a special token.
        special_token_lines: Where the first few of those are.
        empty_prompts: Kept conversations with an empty user turn.
        empty_prompt_lines: Where the first few of those are.
        stop_ids: The tokens that end trained turns or texts.
    """

    format: str
    columns: tuple[str, ...]
    max_length: int
    fallback_template: bool
    line_unit: str
    rows: int
    tokens: int
    target_tokens: int
    longest: int
    truncated: int
    dropped: int
    dropped_by_length: int
    dropped_lines: tuple[int, ...]
    unclosed: int
    special_token_rows: int
    special_token_lines: tuple[int, ...]
    empty_prompts: int
    empty_prompt_lines: tuple[int, ...]
    stop_ids: tuple[int, ...]

    def warnings(self) -> list[str]:
        """What the user should know before training, in sentences."""
        found = []
        if self.fallback_template:
            found.append(FALLBACK_WARNING)
        if self.dropped:
            found.append(
                f"Dropped {count_rows(self.dropped)} with nothing to train "
                f"({list_places(self.line_unit, self.dropped_lines, self.dropped)}): {self.why_dropped()}."
            )
        if self.truncated:
            found.append(
                f"Truncated {count_rows(self.truncated)} at --max-length {self.max_length}, so their ends are not "
                f"trained. The longest row has {self.longest:,} tokens."
            )
        if self.unclosed:
            found.append(
                f"In {count_rows(self.unclosed)} no end-of-turn token follows an answer, so the model does not "
                "learn to stop there. Check the model's chat template."
            )
        if self.special_token_rows:
            found.append(
                f"The text of {count_rows(self.special_token_rows)} spells a special token of the model "
                f"({list_places(self.line_unit, self.special_token_lines, self.special_token_rows)}), and is "
                "trained with that token in it. Remove any that the chat template already adds."
            )
        if self.empty_prompts:
            found.append(
                f"A prompt is empty in {count_rows(self.empty_prompts)} "
                f"({list_places(self.line_unit, self.empty_prompt_lines, self.empty_prompts)}). "
                "Its answer is still trained."
            )
        return found

    def why_dropped(self) -> str:
        causes = []
        if empty := self.dropped - self.dropped_by_length:
            causes.append(f"{empty:,} with no {'text' if self.format == 'text' else 'assistant answer'}")
        if self.dropped_by_length:
            causes.append(
                f"{self.dropped_by_length:,} whose prompt fills --max-length {self.max_length} "
                f"(the longest row has {self.longest:,} tokens)"
            )
        return " and ".join(causes)


@dataclass
class Tally:
    """Counts rows as they stream past, in constant memory."""

    rows: int = 0
    tokens: int = 0
    target_tokens: int = 0
    longest: int = 0
    truncated: int = 0
    dropped: int = 0
    dropped_by_length: int = 0
    dropped_lines: tuple[int, ...] = ()
    unclosed: int = 0
    special_token_rows: int = 0
    special_token_lines: tuple[int, ...] = ()
    empty_prompts: int = 0
    empty_prompt_lines: tuple[int, ...] = ()
    stop_ids: tuple[int, ...] = ()

    def add(self, row: EncodedRow) -> None:
        self.longest = max(self.longest, row.full_length)
        if row.example is None:
            self.dropped += 1
            self.dropped_by_length += row.truncated
            self.dropped_lines = (*self.dropped_lines, row.place.line)[:LINES_KEPT]
            return
        self.rows += 1
        self.tokens += len(row.example.input_ids)
        self.target_tokens += int(row.example.targets.sum())
        self.truncated += row.truncated
        self.unclosed += row.unclosed
        self.stop_ids = tuple(sorted(row.stop_ids.union(self.stop_ids)))
        if row.empty_prompt:
            self.empty_prompts += 1
            self.empty_prompt_lines = (*self.empty_prompt_lines, row.place.line)[:LINES_KEPT]
        if row.spells_special_token:
            self.special_token_rows += 1
            self.special_token_lines = (*self.special_token_lines, row.place.line)[:LINES_KEPT]


def list_places(unit: str, lines: Sequence[int], count: int) -> str:
    more = ", ..." if count > len(lines) else ""
    return f"{unit}{'s' if count > 1 else ''} {', '.join(map(str, lines))}{more}"


def count_rows(count: int) -> str:
    return f"{count:,} row{'' if count == 1 else 's'}"
