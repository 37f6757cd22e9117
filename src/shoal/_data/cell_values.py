"""Read the value in one cell of a row as text, a list or a truth value."""

import ast
import datetime
import decimal
import json
import math
import re
import reprlib
import warnings
from typing import Any

from shoal._base import is_too_deep

# Parsing Python takes a kilobyte for each number in a list, so it is tried only on what opens with a string.
_PYTHON_LITERAL = re.compile(r"""[\s\[({]++['"]""")


class RowError(Exception):
    """What is wrong with a row, raised by code that does not know where the row is."""


class RowLeftOut(Exception):
    """The row is not used, and that is no error. Its argument is the kind of finding that the summary counts."""


def is_blank(value: Any) -> bool:
    """Whether a cell is empty, as JSON, CSV or pandas would write that."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    return value is None or value != value or value in ([], {})


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return json.dumps(value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        raise RowError(f"{what} has no value. Fill it in or remove the row.")
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise RowError(f"{what} holds bytes that are not UTF-8 text. Fix or remove the row.") from None
    raise RowError(f"{what} must be text, but is {reprlib.repr(value)}. Write it as a string.")


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def as_truth(value: Any) -> bool | None:
    """True or false as JSON or a spreadsheet writes it, and None for anything else."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def as_number(value: Any) -> float | None:
    try:
        return float(value if (truth := as_truth(value)) is None else truth)
    except (TypeError, ValueError, OverflowError):
        return None


def as_dicts(value: Any, what: str) -> list[dict[str, Any]]:
    """A list of objects. One object alone counts as a list of one."""
    value = decode_cell(value)
    items = [decode_cell(item) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise RowError(f"{what} must be a list of objects, but is {reprlib.repr(value)}. Fix or remove it.")
    return items


def decode_cell(value: Any) -> Any:
    """Parses a string that spells a list or a dict, in JSON or as pandas writes it. Other values stay as they are."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        decoded = json.loads(value, strict=False)
    except (ValueError, RecursionError):
        if not _PYTHON_LITERAL.match(value) or not value.rstrip().endswith(("]", "}")):
            return value
        try:
            with warnings.catch_warnings(action="ignore"):
                decoded = ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return value
    return value if is_too_deep(decoded) else decoded
