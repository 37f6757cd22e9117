"""Counts what became of a file's rows, and words the warnings about them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from shoal._base import counted, join_first
from shoal._data.cell_values import RowError, RowLeftOut
from shoal._data.readers import Place

_LINES_KEPT = 5
_DROPPED = ("empty", "past_limit", "labelled_bad", "unfit", "tie", "tie_within_limit")
_FALLBACK_WARNING = (
    "The model has no chat template, so turns are written as 'User: ...' and 'Assistant: ...', "
    "and the end-of-sequence token ends each answer. The exported model carries this template."
)
_COMMON_WARNINGS = {
    "special_tokens": "The text of {} spells a special token of the model, and stays ordinary text. "
    "If those tokens are meant, give --parse-special-tokens.",
    "labelled_bad": "Dropped {} labelled as bad or as not to be trained. "
    "--ignore-column keeps a column from counting as a label.",
    "unfit": "Dropped {} that the model's chat template cannot express, as --drop rows asks.",
}


class FileCount(NamedTuple):
    """How many of the kept rows come from one file."""

    name: str
    line_unit: str
    rows: int


@dataclass
class Summary:
    """The counts that every kind of data has."""

    max_length: int | None = None  # The limit on a sequence's tokens, if there is one.
    fallback_template: bool = False  # Whether the model has no chat template, so that Shoal's own was used.
    line_unit: str = "line"  # What the line numbers count: "line", "row" in Parquet, or "index" in a list.
    rows: int = 0  # The sequences that are kept. A row of the file that was split gives several.
    tokens: int = 0  # The tokens in those.
    longest: int = 0  # The tokens in the longest row, before it was cut, split or left out.
    # For each thing to warn of, how many rows have it, and the lines of the first few. With several files, as text.
    findings: dict[str, tuple[int, list[int | str]]] = field(default_factory=dict)
    files: list[FileCount] = field(default_factory=list)

    def add(self, part: Self, file: str | None) -> None:
        """Count in the next rows. `file` names theirs, if there are several."""
        self.rows, self.tokens = self.rows + part.rows, self.tokens + part.tokens
        self.longest, self.line_unit = max(self.longest, part.longest), part.line_unit
        self.fallback_template |= part.fallback_template
        for kind, (count, lines) in part.findings.items():
            before, kept = self.findings.get(kind, (0, []))
            places = lines if file is None else [f"{file} {part.line_unit} {line}" for line in lines]
            self.findings[kind] = before + count, [*kept, *places][:_LINES_KEPT]

    def warnings(self) -> list[str]:
        """What the user should know before training, in sentences."""
        raise NotImplementedError

    def nothing_kept(self) -> str:
        """Completes the error for files of which no row is kept, after the word "has" or "have"."""
        raise NotImplementedError

    def note(self, kind: str, place: Place) -> None:
        count, lines = self.findings.get(kind, (0, []))
        self.findings[kind] = count + 1, [*lines, place.line][:_LINES_KEPT]

    @contextmanager
    def reading(self, place: Place) -> Iterator[None]:
        """A block that works on one row. It counts the row if that is left out, and adds its place to an error."""
        try:
            yield
        except RowLeftOut as reason:
            self.note(str(reason), place)
        except RowError as error:
            raise place.error(str(error)) from None

    def _describe(self, sentences: dict[str, str]) -> list[str]:
        """Returns a warning for each finding: its sentence, with the rows that have it in place of `{}`."""
        described = [_FALLBACK_WARNING] if self.fallback_template else []
        for kind, sentence in (_COMMON_WARNINGS | sentences).items():
            count, lines = self.findings.get(kind, (0, []))
            if count:
                described.append(sentence.replace("{}", rows_with_places(count, self.line_unit, lines)))
        if empty := [file.name for file in self.files if not file.rows]:
            described += [f"No row comes from {join_first(_LINES_KEPT, empty)}."] * (len(self.files) > 1)
        return described


@dataclass
class DataSummary(Summary):
    """The counts for training rows, or for preference pairs."""

    format: str = ""  # The row format, one of `ROW_FORMATS`. Of several files, the first one's.
    columns: tuple[str, ...] = ()  # The columns that it was read from.
    target_tokens: int = 0  # The tokens that are trained.
    lost_target_tokens: int = 0  # Those that would have been trained but for `--max-length`.
    truncated: int = 0  # Kept rows that lost targets.
    dropped: int = 0  # Rows that were left out, for any reason.
    stop_ids: tuple[int, ...] = ()  # The tokens that end whole replies or texts.
    unread_columns: list[str] = field(default_factory=list)  # Columns of prose that are not trained.

    def note(self, kind: str, place: Place) -> None:
        super().note(kind, place)
        self.truncated += kind == "truncated"
        self.dropped += kind in _DROPPED

    def add(self, part: Self, file: str | None) -> None:
        super().add(part, file)
        self.format, self.columns = self.format or part.format, self.columns or part.columns
        for name in ("target_tokens", "lost_target_tokens", "truncated", "dropped"):
            setattr(self, name, getattr(self, name) + getattr(part, name))
        self.stop_ids = tuple(sorted({*self.stop_ids, *part.stop_ids}))
        self.unread_columns = [*dict.fromkeys([*self.unread_columns, *part.unread_columns])]

    def nothing_kept(self) -> str:
        fix = "Raise --max-length" if self.lost_target_tokens else f"Check {' and '.join(self.columns)}"
        why = " ".join(warning for warning in self.warnings() if warning.startswith("Dropped"))
        return f"no row with anything to train. {why} {fix}."

    def warnings(self) -> list[str]:
        is_text, limit = self.format == "text", f"--max-length {self.max_length}"
        sentences = {
            "preference": "The 'chosen' answer is trained in {}. A rejected answer is not used.",
            "tie": "Dropped {} whose two answers are equal, as --drop ties asks.",
            "tie_within_limit": f"Dropped {{}} whose two answers differ only past {limit}.",
            "empty": f"Dropped {{}} with nothing to train: there is no {'text' if is_text else 'assistant answer'}.",
            "dropped": "Dropped {} with nothing to train.",  # Version 1 of the cache kept no reason.
            "past_limit": f"Dropped {{}} whose prompt fills {limit}.",
            "truncated": f"Truncated {{}} at {limit}, so their ends are not trained.",
            "split": f"Split {{}} into parts of up to {self.max_length} tokens, all of which are trained."
            if is_text
            else "Split {} into several sequences, since the model's chat template rewrites earlier turns. "
            "Each reply is trained once, after the prompt that it would have at inference.",
            "empty_prompt": "A prompt is empty in {}. Its answer is still trained.",
        }
        found = self._describe(sentences)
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


def rows_with_places(count: int, unit: str, lines: list[int | str]) -> str:
    """`lines` are those of the first rows: numbers, or texts that name a file too."""
    places = ", ".join([*map(str, lines[:_LINES_KEPT]), *["..."] * (count > len(lines[:_LINES_KEPT]))])
    if lines and isinstance(lines[0], int):
        places = f"{unit if count == 1 else 'indexes' if unit == 'index' else f'{unit}s'} {places}"
    return counted(count, "row") + (f" ({places})" if lines else "")
