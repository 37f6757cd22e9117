"""Keeps the columns that only an environment reads from being taken for parts of the prompt.

An environment may give its columns any names. Its `image` may be a container's, and its `history` a list of moves.
"""

import dataclasses
from typing import Any

from shoal._data.cell_values import RowError, decode_cell
from shoal._data.options import DataOptions
from shoal._data.parsing.extra_columns import (
    CHOICE_COLUMNS,
    CONTEXT_COLUMNS,
    HISTORY_COLUMNS,
    MEDIA_COLUMNS,
    SYSTEM_COLUMNS,
    is_pairs,
)
from shoal._data.parsing.messages import looks_like_messages, read_text, read_tools
from shoal._data.parsing.row_formats import NO_PROMPT, RowSchema
from shoal._data.parsing.untrained_marks import TRAINED_WHEN
from shoal._data.readers import RawRow, column_key

# Beside a prompt, these add to it or say that it is not to be trained.
_BESIDE_A_PROMPT = (*CONTEXT_COLUMNS, *HISTORY_COLUMNS, *TRAINED_WHEN, "instructions", "kto_tag")


def for_dialogue(raw: RawRow, schema: RowSchema, options: DataOptions) -> RawRow:
    """The row without the columns that a prompt would be refused for, and with an empty prompt if it has none."""
    named = {*schema.columns, *map(column_key, options.context_column)}
    unread = _BESIDE_A_PROMPT if schema.format == NO_PROMPT else ()
    fields = {
        name: value
        for name, value in raw.fields.items()
        if name in named or (name not in unread and _fits_a_prompt(name, value))
    }
    first = schema.columns[0]
    if schema.format == NO_PROMPT or (first in fields and fields[first] in (None, "", [])):
        fields[first] = [] if schema.is_conversation else ""
    return dataclasses.replace(raw, fields=fields)


def _fits_a_prompt(name: str, value: Any) -> bool:
    """Whether a column holds what its name means in a file of prompts."""
    if name in HISTORY_COLUMNS:
        turns = decode_cell(value)
        return looks_like_messages(turns) or (is_pairs(turns) and all(isinstance(pair[0], str) for pair in turns))
    try:
        if name in SYSTEM_COLUMNS:
            read_text(value, name)
        elif name in ("tools", "functions"):
            read_tools(value, name)
    except RowError:
        return False
    return name not in (*MEDIA_COLUMNS, *CHOICE_COLUMNS)
