"""The settings that decide how a file becomes tokens."""

import json
from dataclasses import dataclass
from typing import Any

from shoal._data.readers import column_key
from shoal.errors import ConfigError

ROW_FORMATS = ("auto", "messages", "sharegpt", "prompt-completion", "question-answer", "alpaca", "text")

_FORMATS_OF_COLUMN_FLAG = {
    "--messages-column": {"messages", "sharegpt"},
    "--prompt-column": {"prompt-completion", "question-answer", "alpaca"},
    "--completion-column": {"prompt-completion", "question-answer", "alpaca"},
    "--text-column": {"text"},
}


@dataclass(frozen=True)
class DataOptions:
    """The flags of the same names, and `context`, which is how many positions the model has."""

    format: str = "auto"
    prompt_column: str | None = None
    completion_column: str | None = None
    messages_column: str | None = None
    text_column: str | None = None
    context_column: tuple[str, ...] = ()
    ignore_column: tuple[str, ...] = ()
    template_variable: tuple[str, ...] = ()
    parse_special_tokens: bool = False
    drop: tuple[str, ...] = ()
    max_length: int | None = None
    split_text: bool = False
    chosen_column: str | None = None
    rejected_column: str | None = None
    context: int | None = None

    def __post_init__(self) -> None:
        if self.format not in ROW_FORMATS:
            raise ConfigError(f"--format is {self.format!r}. Use one of: {', '.join(ROW_FORMATS)}.")
        if not self.allowed_formats():
            flags = [*self._named_columns(), *([] if self.format == "auto" else [f"--format {self.format}"])]
            raise ConfigError(f"{' and '.join(flags)} describe different kinds of row. Keep one kind.")
        for flag, column in self._named_columns().items():
            if not column_key(column):
                raise ConfigError(f"{flag} is empty. Give a column's name, or leave the flag out.")
        if self.prompt_column and column_key(self.prompt_column) == column_key(self.completion_column or ""):
            raise ConfigError(
                f"--prompt-column and --completion-column are both {self.prompt_column!r}. "
                "To train on one column, use --text-column."
            )
        _ = self.variables  # This raises if one is malformed.

    @property
    def limit(self) -> int | None:
        """The most tokens that a row may have."""
        return self.max_length or self.context

    @property
    def variables(self) -> dict[str, Any]:
        """The values of `template_variable`. Each is JSON if it can be, and otherwise text."""
        variables = {}
        for setting in self.template_variable:
            name, equals, value = (part.strip() for part in setting.partition("="))
            if not equals or not name.isidentifier():
                raise ConfigError(f"--template-variable {setting} must be NAME=VALUE, as in enable_thinking=false.")
            try:
                variables[name] = json.loads(value.lower() if value in ("True", "False") else value)
            except (ValueError, RecursionError):
                variables[name] = value
        return variables

    def allowed_formats(self) -> set[str]:
        """The row formats that agree with every option given."""
        formats = set(ROW_FORMATS[1:]) if self.format == "auto" else {self.format}
        return formats.intersection(*(_FORMATS_OF_COLUMN_FLAG[flag] for flag in self._named_columns()))

    def _named_columns(self) -> dict[str, str]:
        columns = {flag: getattr(self, flag[2:].replace("-", "_")) for flag in _FORMATS_OF_COLUMN_FLAG}
        return {flag: column for flag, column in columns.items() if column is not None}
