"""Strings that go through a chat template inside a message's text, and are taken out before it is tokenized.

A template may trim, move or quote a text, so a position in a message says nothing about the rendered text. A marker
moves with the text. Digits pass through every filter that templates use, and no file holds a random number by chance.
"""

import re
import secrets

_PREFIX = f"9{secrets.randbelow(10**18):018}"

BREAK = _PREFIX + "0"
"""No token spans it. Inside the spelling of a special token, it keeps that spelling ordinary text."""
MASK_START, MASK_END = _PREFIX + "1", _PREFIX + "2"
"""They enclose a part of a trained turn that is not trained."""
ANY_MARKER = re.compile(f"({_PREFIX}[012])")

_TRACER = re.compile(_PREFIX + r"9\d{7}")


def tracer(number: int) -> str:
    """A marker for a trial rendering, which shows whether a text got through and where it is."""
    return f"{_PREFIX}9{number:07}"


def tracers_in(text: str) -> list[str]:
    return _TRACER.findall(text)


def masked(text: str) -> str:
    """Marks a text as untrained. A final space stays outside, since tokenizers join it to the next word."""
    body = text.rstrip(" ")
    return MASK_START + body + MASK_END + text[len(body) :] if body else text


def unmarked(text: str) -> str:
    return ANY_MARKER.sub("", text)
