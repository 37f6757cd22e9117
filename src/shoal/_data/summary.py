"""What became of a file's rows."""

from dataclasses import dataclass, field

from shoal._data.readers import Place

_LINES_KEPT = 5
_DROPPED = ("empty", "past_limit", "labelled_bad", "unfit")
FALLBACK_WARNING = (
    "The model has no chat template, so turns are written as 'User: ...' and 'Assistant: ...', "
    "and the end-of-sequence token ends each answer. The exported model carries this template."
)
SPECIAL_TOKENS_WARNING = (
    "The text of {} spells a special token of the model, and stays ordinary text. "
    "If those tokens are meant, give --parse-special-tokens."
)
LABELLED_BAD_WARNING = (
    "Dropped {} labelled as bad or as not to be trained. --ignore-column keeps a column from counting as a label."
)
UNFIT_WARNING = "Dropped {} that the model's chat template cannot express, as --drop rows asks."

Findings = dict[str, tuple[int, list[int]]]
"""By what was found: in how many rows, and the lines of the first few."""


def add_finding(findings: Findings, kind: str, place: Place) -> None:
    count, lines = findings.get(kind, (0, []))
    findings[kind] = count + 1, [*lines, place.line][:_LINES_KEPT]


def describe(findings: Findings, sentences: dict[str, str], unit: str) -> list[str]:
    """A sentence for each finding, with its rows in place of `{}`."""
    described = []
    for kind, sentence in sentences.items():
        count, lines = findings.get(kind, (0, []))
        if count:
            described.append(sentence.replace("{}", count_rows(count) + _list_places(unit, lines, count)))
    return described


@dataclass
class DataSummary:
    """Counts for one file.

    Attributes:
        format: The row format, one of `ROW_FORMATS`.
        columns: The columns that it was read from.
        max_length: The limit on a sequence's tokens, if there is one.
        fallback_template: Whether conversations were rendered with Shoal's template, for want of the model's.
        line_unit: What the line numbers count: "line", or "row" in Parquet.
        rows: The sequences that are trained. A row of the file that was split gives several.
        tokens: Tokens in those.
        target_tokens: The tokens among them that are trained.
        lost_target_tokens: Those that would have been trained but for `--max-length`.
        longest: Tokens in the longest row, before it was cut or split.
        truncated: Kept rows that lost targets.
        dropped: Rows that were left out, for any reason.
        stop_ids: The tokens that end whole replies or texts.
        unread_columns: Columns of prose that are not trained.
    """

    format: str = ""
    columns: tuple[str, ...] = ()
    max_length: int | None = None
    fallback_template: bool = False
    line_unit: str = "line"
    rows: int = 0
    tokens: int = 0
    target_tokens: int = 0
    lost_target_tokens: int = 0
    longest: int = 0
    truncated: int = 0
    dropped: int = 0
    stop_ids: tuple[int, ...] = ()
    unread_columns: list[str] = field(default_factory=list)
    findings: Findings = field(default_factory=dict)

    def note(self, kind: str, place: Place) -> None:
        add_finding(self.findings, kind, place)
        self.truncated += kind == "truncated"
        self.dropped += kind in _DROPPED

    def warnings(self) -> list[str]:
        """What the user should know before training, in sentences."""
        is_text, limit = self.format == "text", f"--max-length {self.max_length}"
        sentences = {
            "preference": "The 'chosen' answer is trained in {}. A rejected answer is not used.",
            "labelled_bad": LABELLED_BAD_WARNING,
            "empty": f"Dropped {{}} with nothing to train: there is no {'text' if is_text else 'assistant answer'}.",
            "unfit": UNFIT_WARNING,
            "dropped": "Dropped {} with nothing to train.",  # Version 1 of the cache kept no reason.
            "past_limit": f"Dropped {{}} whose prompt fills {limit}.",
            "truncated": f"Truncated {{}} at {limit}, so their ends are not trained.",
            "split": f"Split {{}} into parts of up to {self.max_length} tokens, all of which are trained."
            if is_text
            else "Split {} into several sequences, since the model's chat template rewrites earlier turns. "
            "Each reply is trained once, after the prompt that it would have at inference.",
            "special_tokens": SPECIAL_TOKENS_WARNING,
            "empty_prompt": "A prompt is empty in {}. Its answer is still trained.",
        }
        found = [FALLBACK_WARNING] * self.fallback_template + describe(self.findings, sentences, self.line_unit)
        if lost := self.lost_target_tokens:
            found.append(
                f"{limit} costs {lost:,} of the {lost + self.target_tokens:,} tokens that there are to train. "
                f"The longest row has {self.longest:,} tokens.{' --split-text would keep them all.' * is_text}"
            )
        context = "" if is_text else "--context-column {0} to add it to the prompt, or "
        unread = (
            f"The column {{0!r}} holds text that is not used. Give {context}--ignore-column {{0}} if that is meant."
        )
        return found + [unread.format(name) for name in self.unread_columns]


def _list_places(unit: str, lines: list[int], count: int) -> str:
    places = [*map(str, lines), *["..."] * (count > len(lines))]
    plural = "indexes" if unit == "index" else f"{unit}s"
    return f" ({plural if count > 1 else unit} {', '.join(places)})" if lines else ""


def count_rows(count: int) -> str:
    return f"{count:,} row{'' if count == 1 else 's'}"
