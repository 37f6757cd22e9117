"""The built-in rewards. Each is 1 or 0, or None for a row with no answer to compare with."""

import re
from fractions import Fraction

_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
# A minus that follows a term is a subtraction or a range.
_NUMBER = re.compile(rf"((?<![\w)])-\$?)?({_DIGITS})(?:/(\d+))?")
_FRACTION = re.compile(r"(?:(?<![\d.])(\d{1,99}) ?)?\\[dt]?frac\{(-?\d{1,99})\}\{(\d{1,99})\}")
_LABEL = re.compile(r"[\s$*]*(?:(?:final )?answer[\s$*:]*)?", re.IGNORECASE)
_HEADING = re.compile(r"[.):][ *]+\w")
_ALGEBRA = re.compile(r"\^(?!\{?\\circ)|\\(?:sqrt|pi|[dt]?frac)")
_SPELLINGS = {"\N{MINUS SIGN}": "-", "{,}": ",", "\\,": "", "\\!": "", "\\$": "$"}


def exact(completion: str, answer: str | None) -> float | None:
    return None if answer is None else float(completion.strip() == answer)


def number(completion: str, answer: str | None) -> float | None:
    expected = None if answer is None else final_number(answer)
    return None if expected is None else float(final_number(completion) == expected)


def regex(completion: str, pattern: str) -> float:
    return float(re.search(pattern, completion) is not None)


def final_number(text: str) -> Fraction | None:
    """The number after the last `####` that has one, else the one in the last `\\boxed{}`, else the last of all."""
    for theirs, ours in _SPELLINGS.items():
        text = text.replace(theirs, ours)
    text = _FRACTION.sub(_with_a_slash, text)
    for part in reversed(text.split("####")[1:]):
        # A Markdown heading also begins with ####, and may be numbered.
        part = _LABEL.sub("", part, count=1)
        if (found := _NUMBER.match(part)) and not _HEADING.match(part, found.end()):
            return _value(found)
    if "\\boxed{" in text:
        result = _in_braces(text.rpartition("\\boxed{")[2]).rpartition("=")[2]
        numbers = list(_NUMBER.finditer(result))
        return _value(numbers[0]) if len(numbers) == 1 and not _ALGEBRA.search(result) else None
    last = [None, *_NUMBER.finditer(text)][-1]
    return None if last is None or text[: last.start()].rstrip("{").endswith(("^", "\\sqrt")) else _value(last)


def _with_a_slash(fraction: re.Match[str]) -> str:
    whole, over, under = (int(part or 0) for part in fraction.groups())
    return f"{whole * under + over}/{under}"


def _in_braces(text: str) -> str:
    depth = 1
    for place, character in enumerate(text):
        if not (depth := depth + (character == "{") - (character == "}")):
            return text[:place]
    return text


def _value(found: re.Match[str]) -> Fraction | None:
    sign, digits, denominator = found.groups()
    try:
        return Fraction(digits.replace(",", "")) / int(denominator or 1) * (-1 if sign else 1)
    except (ValueError, ZeroDivisionError):  # thousands of digits, or over 0
        return None
