"""The built-in rewards. Each is 1 or 0, or None for a row with no answer to compare with."""

import re
from fractions import Fraction

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A minus that follows a term is a subtraction or a range.
_NUMBER = re.compile(rf"((?<![\w)])-\$?)?({_DIGITS})(?:/(\d+))?")
_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_SPELLINGS = {"\N{MINUS SIGN}": "-", "{,}": ",", "\\,": "", "\\!": "", "\\$": "$"}


def exact(completion: str, answer: str | None) -> float | None:
    return None if answer is None else float(completion.strip() == answer)


def number(completion: str, answer: str | None) -> float | None:
    expected = None if answer is None else final_number(answer)
    return None if expected is None else float(final_number(completion) == expected)


def regex(completion: str, pattern: str) -> float:
    return float(re.search(pattern, completion) is not None)


def final_number(text: str) -> Fraction | None:
    """The first number after the last `####` that has one, else in the last `\\boxed{}`, else the last of all."""
    for theirs, ours in _SPELLINGS.items():
        text = text.replace(theirs, ours)
    text = _FRACTION.sub(r"\1/\2", text)
    # A Markdown heading also begins with ####, and has words after it.
    marked = [found for part in text.split("####")[1:] if (found := _NUMBER.match(part.lstrip(" \t\n$*")))]
    if marked:
        return _value(marked[-1])
    if "\\boxed{" in text:
        return _value(_NUMBER.search(_in_braces(text.rpartition("\\boxed{")[2])))
    return _value([None, *_NUMBER.finditer(text)][-1])


def _in_braces(text: str) -> str:
    depth = 1
    for place, character in enumerate(text):
        if not (depth := depth + (character == "{") - (character == "}")):
            return text[:place]
    return text


def _value(found: re.Match[str] | None) -> Fraction | None:
    if found is None:
        return None
    sign, digits, denominator = found.groups()
    try:
        return Fraction(digits.replace(",", "")) / int(denominator or 1) * (-1 if sign else 1)
    except (ValueError, ZeroDivisionError):  # thousands of digits, or over 0
        return None
